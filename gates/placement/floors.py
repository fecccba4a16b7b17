"""The clauses on floors that need only the header. Their budgets come from the floors, never from the machine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

from tapgate.gates.verdict import Clause, Failure
from tapgate.model.engine.config import MAX_DEPTH, EngineConfig
from tapgate.model.file import ModelFile
from tapgate.model.memory import placement
from tapgate.model.memory.placement import MemoryBudget, UnderFloor, describe
from tapgate.model.memory.units import exact_size, format_size

CLAUSE_PREFIX = {"GPU": "card", "host": "host"}  # clause names are part of the JSON report


@dataclass(frozen=True)
class Interval:
    """From the one-slot floor to the two-slot floor, both at `setup`'s context."""

    side: Literal["GPU", "host"]
    setup: EngineConfig  # with one slot
    low: int
    high: int
    gpu_budget: int | None = None  # fixed, for a host interval

    @property
    def midpoint(self) -> int:
        return (self.low + self.high) // 2

    @property
    def title(self) -> str:
        return f"{self.side}, context {self.setup.ctx:,}"

    def budget(self, size: int) -> MemoryBudget:
        """The flags that give this side `size`."""
        return MemoryBudget(size) if self.side == "GPU" else MemoryBudget(self.gpu_budget, size)


def gpu_interval(model: ModelFile, setup: EngineConfig) -> Interval:
    one, two = replace(setup, slots=1), replace(setup, slots=2)
    return Interval("GPU", one, placement.gpu_floor(model, one), placement.gpu_floor(model, two))


def host_interval(model: ModelFile, setup: EngineConfig) -> Interval:
    """Taken at the least GPU budget in which two slots run, and one slot keeps a block's experts on the GPU."""
    one, two = replace(setup, slots=1), replace(setup, slots=2)
    all_but_one = placement.expert_blocks(model, setup) - 1
    size = max(placement.gpu_floor(model, one, all_but_one), placement.gpu_floor(model, two))
    return Interval("host", one, placement.host_floor(model, one, size), placement.host_floor(model, two, size), size)


def judged(name: str, compared: int, detail: str, faults: Sequence[str]) -> Clause:
    return Clause.judged(name, compared, detail, Failure(f"{name}: {faults[0]}") if faults else None)


def interval_is_not_empty(side: str, intervals: Sequence[Interval]) -> Clause:
    faults = [
        f"at context {interval.setup.ctx:,}, one slot needs {exact_size(interval.low)} "
        f"and two need {exact_size(interval.high)}"
        for interval in intervals
        if interval.high <= interval.low
    ]
    widths = ", ".join(
        f"{format_size(interval.high - interval.low)} at context {interval.setup.ctx:,}" for interval in intervals
    )
    return judged(f"{CLAUSE_PREFIX[side]}_band_is_not_empty", len(intervals), f"a second slot adds {widths}", faults)


def _not_refused(model: ModelFile, interval: Interval, slots: int, size: int, floor: int) -> list[str]:
    """What is wrong, unless `slots` are refused in `size` by this side's floor, with both figures in the message."""
    setup = replace(interval.setup, slots=slots)
    where = f"{describe(setup)} in a {interval.side} budget of {exact_size(size)}"
    try:
        placed = placement.fit(model, setup, interval.budget(size))
    except UnderFloor as refusal:
        named = exact_size(floor) in str(refusal) and exact_size(size) in str(refusal)
        if named and (refusal.side, refusal.floor) == (interval.side, floor):
            return []
        return [f"{where} was not refused by the floor of {exact_size(floor)}, but with: {refusal}"]
    return [f"{where} was let through, as {describe(placed.setup)}; the floor is {exact_size(floor)}"]


def midpoint_refuses_two_slots(model: ModelFile, side: str, intervals: Sequence[Interval]) -> Clause:
    faults = [
        fault for interval in intervals for fault in _not_refused(model, interval, 2, interval.midpoint, interval.high)
    ]
    detail = f"--parallel 2 is refused by the {side} floor at the midpoint of {len(intervals)} intervals"
    return judged(f"{CLAUSE_PREFIX[side]}_midpoint_refuses_two_slots", len(intervals), detail, faults)


def byte_under_floor_is_refused(model: ModelFile, side: str, intervals: Sequence[Interval]) -> Clause:
    edges = [
        (interval, slots, floor)
        for interval in intervals
        for slots, floor in ((1, interval.low), (2, interval.high))
        if floor
    ]
    faults = [
        fault for interval, slots, floor in edges for fault in _not_refused(model, interval, slots, floor - 1, floor)
    ]
    return judged(f"byte_under_{CLAUSE_PREFIX[side]}_floor_is_refused", len(edges), f"{len(edges)} floors", faults)


def floors_never_fall(model: ModelFile, setup: EngineConfig, gpu_budget: int) -> Clause:
    """Along each of context, slots and depth. The host floor is taken at `gpu_budget`."""
    contexts = sorted({1, 2, setup.chunk, setup.chunk + 1, EngineConfig.ctx, model.spec.context})
    depths = (0, 1, 2, MAX_DEPTH) if model.spec.has_draft else ()
    paths = (
        [replace(setup, ctx=ctx) for ctx in contexts],
        [replace(setup, slots=slots) for slots in (1, 2, 3, 16)],
        [replace(setup, depth=depth) for depth in depths],
    )
    faults, steps = [], 0
    for path in paths:
        floors = [(s, placement.gpu_floor(model, s), placement.host_floor(model, s, gpu_budget)) for s in path]
        for (small, *before), (large, *after) in pairwise(floors):
            steps += 1
            faults += [
                f"the {side} floor falls from {old} bytes for {describe(small)} to {new} for {describe(large)}"
                for side, old, new in zip(("GPU", "host"), before, after, strict=True)
                if new < old
            ]
    return judged("floors_never_fall", steps, f"GPU and host, over {steps} steps of context, slots and depth", faults)
