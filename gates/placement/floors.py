"""Clauses that need only the header. They take their rooms from the floors, never from the machine."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from tapgate.gates.placement.bands import Band
from tapgate.gates.verdict import Clause, Failure
from tapgate.model.engine.config import MAX_DEPTH, EngineConfig
from tapgate.model.file import ModelFile
from tapgate.model.memory import placement
from tapgate.model.memory.placement import UnderFloor, describe
from tapgate.model.memory.units import exact_size, format_size


def judged(name: str, compared: int, detail: str, faults: Sequence[str]) -> Clause:
    return Clause.judged(name, compared, detail, Failure(f"{name}: {faults[0]}") if faults else None)


def band_is_not_empty(side: str, bands: Sequence[Band]) -> Clause:
    faults = [
        f"at context {band.setup.ctx:,}, one slot needs {exact_size(band.low)} and two need {exact_size(band.high)}"
        for band in bands
        if band.high <= band.low
    ]
    widths = ", ".join(f"{format_size(band.high - band.low)} at context {band.setup.ctx:,}" for band in bands)
    return judged(f"{side}_band_is_not_empty", len(bands), f"a second slot adds {widths}", faults)


def _not_refused(model: ModelFile, band: Band, slots: int, room: int, floor: int) -> list[str]:
    """What is wrong, unless `slots` are refused in `room` by this side's floor, with both figures in the message."""
    setup = replace(band.setup, slots=slots)
    where = f"{describe(setup)} in a {band.side} room of {exact_size(room)}"
    try:
        placed = placement.fit(model, setup, band.limits(room))
    except UnderFloor as refusal:
        named = exact_size(floor) in str(refusal) and exact_size(room) in str(refusal)
        if named and (refusal.side, refusal.floor) == (band.side, floor):
            return []
        return [f"{where} was not refused by the floor of {exact_size(floor)}, but with: {refusal}"]
    return [f"{where} was let through, as {describe(placed.setup)}; the floor is {exact_size(floor)}"]


def midpoint_refuses_two_slots(model: ModelFile, side: str, bands: Sequence[Band]) -> Clause:
    faults = [fault for band in bands for fault in _not_refused(model, band, 2, band.midpoint, band.high)]
    detail = f"--parallel 2 is refused by the {side} floor at the midpoint of {len(bands)} bands"
    return judged(f"{side}_midpoint_refuses_two_slots", len(bands), detail, faults)


def byte_under_floor_is_refused(model: ModelFile, side: str, bands: Sequence[Band]) -> Clause:
    edges = [(band, slots, floor) for band in bands for slots, floor in ((1, band.low), (2, band.high)) if floor]
    faults = [fault for band, slots, floor in edges for fault in _not_refused(model, band, slots, floor - 1, floor)]
    return judged(f"byte_under_{side}_floor_is_refused", len(edges), f"{len(edges)} floors", faults)


def floors_never_fall(model: ModelFile, setup: EngineConfig, card_room: int) -> Clause:
    """Along each of context, slots and depth. The host floor is taken at `card_room`."""
    contexts = sorted({1, 2, setup.chunk, setup.chunk + 1, EngineConfig.ctx, model.spec.context})
    depths = (0, 1, 2, MAX_DEPTH) if model.spec.has_draft else ()
    paths = (
        [replace(setup, ctx=ctx) for ctx in contexts],
        [replace(setup, slots=slots) for slots in (1, 2, 3, 16)],
        [replace(setup, depth=depth) for depth in depths],
    )
    faults, steps = [], 0
    for path in paths:
        floors = [(s, placement.card_floor(model, s), placement.host_floor(model, s, card_room)) for s in path]
        for (small, *before), (large, *after) in pairwise(floors):
            steps += 1
            faults += [
                f"the {side} floor falls from {old} bytes for {describe(small)} to {new} for {describe(large)}"
                for side, old, new in zip(("card", "host"), before, after, strict=True)
                if new < old
            ]
    return judged("floors_never_fall", steps, f"card and host, over {steps} steps of context, slots and depth", faults)
