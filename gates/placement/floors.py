"""The clauses on floors. Their budgets come from the floors, and never from the machine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Literal

from tapgate.gates import pins
from tapgate.gates.placement.measure import MeasuredRun
from tapgate.gates.verdict import Clause, Failure
from tapgate.model.engine.config import MAX_DEPTH, EngineConfig
from tapgate.model.file import ModelFile
from tapgate.model.memory import placement
from tapgate.model.memory.placement import ROUNDING_BYTES, MemoryBudget, UnderFloor, describe
from tapgate.model.memory.plan import expert_blocks
from tapgate.model.memory.units import exact_size, format_size

Side = Literal["GPU", "host"]


@dataclass(frozen=True)
class Interval:
    """The budgets in which one slot runs and two do not: from the one-slot floor to the two-slot floor."""

    side: Side
    config: EngineConfig  # with one slot
    low: int
    high: int
    gpu_budgets: Mapping[int, int] = field(default_factory=dict)  # at which host floors are taken, by slots

    @property
    def midpoint(self) -> int:
        return (self.low + self.high) // 2

    @property
    def title(self) -> str:
        return f"{self.side}, context {self.config.ctx:,}"

    @property
    def prefix(self) -> str:
        """The side, as the names of clauses spell it."""
        return "card" if self.side == "GPU" else "host"

    def floor(self, slots: int) -> int:
        return self.low if slots == 1 else self.high

    def budget(self, size: int, slots: int) -> MemoryBudget:
        """The flags that give this side `size`."""
        return MemoryBudget(size) if self.side == "GPU" else MemoryBudget(self.gpu_budgets[slots], size)


def gpu_interval(model: ModelFile, config: EngineConfig) -> Interval:
    one, two = replace(config, slots=1), replace(config, slots=2)
    return Interval("GPU", one, placement.gpu_floor(model, one), placement.gpu_floor(model, two))


def host_interval(model: ModelFile, config: EngineConfig) -> Interval:
    """Two slots get the least GPU budget in which they run, and in which one slot keeps some experts on the GPU.

    One slot gets the same, or less if that is what makes it offload: a small model's slot outweighs all its experts.
    """
    one, two = replace(config, slots=1), replace(config, slots=2)
    all_but_one = expert_blocks(model, config) - 1
    for_two = max(placement.gpu_floor(model, one, all_but_one), placement.gpu_floor(model, two))
    for_one = min(for_two, placement.gpu_floor(model, one, min(all_but_one, 1)))
    low, high = placement.host_floor(model, one, for_one), placement.host_floor(model, two, for_two)
    return Interval("host", one, low, high, {1: for_one, 2: for_two})


@dataclass(frozen=True)
class MeasuredFloor:
    """Where a floor must lie, going by what a run took and not by the planner."""

    least: int
    most: int


def measured_floor(run: MeasuredRun, interval: Interval) -> MeasuredFloor:
    """Any placement will do: moving a block's experts moves their measured bytes, and changes nothing else."""
    experts = run.held.experts
    resident = run.peak.requested + run.held.host + ROUNDING_BYTES
    least = resident - sum(experts)
    slack = int(pins.PLAN_EXCESS * (least - ROUNDING_BYTES)) + run.padding()
    if interval.side == "GPU":
        return MeasuredFloor(least, least + slack)

    def offloaded(excess: int) -> int:
        return next((size for size in accumulate(experts, initial=0) if size >= excess), sum(experts))

    excess = resident - interval.gpu_budgets[run.placed.config.slots]
    return MeasuredFloor(offloaded(excess), offloaded(excess + slack))


def judged(name: str, compared: int, detail: str, faults: Sequence[str]) -> Clause:
    return Clause.judged(name, compared, detail, Failure(f"{name}: {faults[0]}") if faults else None)


def interval_is_not_empty(intervals: Sequence[Interval]) -> Clause:
    faults = [
        f"at context {each.config.ctx:,}, one slot needs {exact_size(each.low)} and two need {exact_size(each.high)}"
        for each in intervals
        if each.high <= each.low
    ]
    widths = ", ".join(f"{format_size(each.high - each.low)} at context {each.config.ctx:,}" for each in intervals)
    return judged(f"{intervals[0].prefix}_band_is_not_empty", len(intervals), f"the floors differ by {widths}", faults)


def byte_under_floor_is_refused(
    model: ModelFile, intervals: Sequence[Interval], tried: Interval, measured: Mapping[int, MeasuredFloor]
) -> Clause:
    """And rightly so: at the context that was run, each floor is what a run of that many slots took."""
    name = f"byte_under_{tried.prefix}_floor_is_refused"
    edges = [(each, slots) for each in intervals for slots in (1, 2) if each.floor(slots)]
    faults = [fault for each, slots in edges for fault in _not_refused(model, each, slots, each.floor(slots) - 1)]
    faults += [
        f"the {tried.side} floor for {describe(replace(tried.config, slots=slots))} is "
        f"{exact_size(tried.floor(slots))}, but by a run's measure it is from {found.least} to {found.most} bytes"
        for slots, found in measured.items()
        if not found.least <= tried.floor(slots) <= found.most
    ]
    if not faults and not measured:
        return Clause.not_run(name, "no run was measured to hold the floors to", needs_gpu=True)
    return judged(name, len(edges), f"{len(edges)} floors, {len(measured)} of them held to a measured run", faults)


def midpoint_refuses_two_slots(
    model: ModelFile, intervals: Sequence[Interval], tried: Interval, measured: Mapping[int, MeasuredFloor]
) -> Clause:
    """And rightly so: two slots took more than the midpoint, and are refused at the midpoint of what runs took too."""
    name = f"{tried.prefix}_midpoint_refuses_two_slots"
    faults = [fault for each in intervals for fault in _not_refused(model, each, 2, each.midpoint)]
    if 1 in measured and 2 in measured:
        one, two = measured[1], measured[2]
        if two.most <= tried.midpoint:
            faults.append(f"two slots are refused in {exact_size(tried.midpoint)}, but need at most {two.most} bytes")
        if one.least < two.least:
            faults += _not_refused(model, tried, 2, (one.least + two.least) // 2)
    elif not faults:
        return Clause.not_run(name, "this machine cannot run two slots, to measure them", needs_gpu=True)
    detail = f"--parallel 2 is refused by the {tried.side} floor at {len(intervals)} contexts, and a run needs more"
    return judged(name, len(intervals), detail, faults)


def _not_refused(model: ModelFile, interval: Interval, slots: int, size: int) -> list[str]:
    """What is wrong, unless `slots` are refused in `size` by this side's floor, with both figures in the message."""
    config, floor = replace(interval.config, slots=slots), interval.floor(slots)
    where = f"{describe(config)} in a {interval.side} budget of {exact_size(size)}"
    try:
        placed = placement.fit(model, config, interval.budget(size, slots))
    except UnderFloor as refusal:
        named = exact_size(floor) in str(refusal) and exact_size(size) in str(refusal)
        if named and (refusal.side, refusal.floor) == (interval.side, floor):
            return []
        return [f"{where} was not refused by the floor of {exact_size(floor)}, but with: {refusal}"]
    return [f"{where} was let through, as {describe(placed.config)}; the floor is {exact_size(floor)}"]


def floors_never_fall(model: ModelFile, config: EngineConfig, gpu_budget: int) -> Clause:
    """Along each of context, slots and depth. The host floor is taken at `gpu_budget`."""
    contexts = sorted({1, 2, config.chunk, config.chunk + 1, EngineConfig.ctx, model.spec.context})
    depths = (0, 1, 2, MAX_DEPTH) if model.spec.has_draft else ()
    paths = (
        [replace(config, ctx=ctx) for ctx in contexts],
        [replace(config, slots=slots) for slots in (1, 2, 3, 16)],
        [replace(config, depth=depth) for depth in depths],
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
