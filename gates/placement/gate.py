"""`tapgate gate placement`."""

from dataclasses import replace
from typing import Any

from tapgate.gates.placement import floors, memory
from tapgate.gates.placement.floors import Interval, Side
from tapgate.gates.placement.runs import RunCache, too_little_memory
from tapgate.gates.request import Request
from tapgate.gates.verdict import Clause, GateResult
from tapgate.model.engine.config import EngineConfig
from tapgate.model.errors import BadInput
from tapgate.model.memory import placement
from tapgate.model.memory.plan import expert_blocks

ON_THE_CPU = (
    "on the CPU the GPU's share is the peak of torch's CPU allocator, less the allocation for offloaded experts"
)


def run(request: Request) -> GateResult:
    runs = RunCache(request)
    clauses = [*gpu_floor_clauses(runs), *host_floor_clauses(runs), expert_cache_clause(runs)]
    clauses += plan_clauses(runs)
    ran = {clause.name for clause in clauses if clause.verdict != "not_run"}
    sides: tuple[Side, ...] = ("GPU", "host") if request.model.spec.experts else ("GPU",)
    items = [item for first in list(runs.done.values())[:1] for item in memory.items(first)]
    data = {
        "bands": [_drawn(each, runs, ran) for side in sides for each in _intervals(runs, side).values()],
        "items": [{"item": item.name, "planned": item.planned, "measured": item.measured} for item in items],
    }
    return GateResult("placement", clauses, [] if request.device.is_gpu else [ON_THE_CPU], data)


def gpu_floor_clauses(runs: RunCache) -> list[Clause]:
    return _floor_clauses(runs, "GPU")


def host_floor_clauses(runs: RunCache) -> list[Clause]:
    if not runs.request.model.spec.experts:
        return [Clause.not_run("host_band_is_not_empty", "a dense model has no experts to offload")]
    return _floor_clauses(runs, "host")


def expert_cache_clause(runs: RunCache) -> Clause:
    name = memory.CACHE_KEEPS_BITS
    if expert_blocks(runs.request.model, runs.config) < 2:
        return Clause.not_run(name, "nothing is evicted unless two blocks have routed experts")
    try:
        cached = runs.with_least_cache()
    except BadInput as refusal:
        return too_little_memory(name, refusal)
    if cached is None:
        return floors.judged(name, 1, "stopped", list(runs.out_of_memory.values())[-1:])
    return memory.expert_cache_keeps_bits(cached, base=next(iter(runs.done.values())))


def plan_clauses(runs: RunCache) -> list[Clause]:
    """These judge every run that was made before them."""
    model, done = runs.request.model, list(runs.done.values())
    clauses = [
        memory.plan_covers_peak(done, list(runs.out_of_memory.values())),
        memory.plan_is_tight(done),
        memory.plan_matches_each_item(done),
    ]
    if model.spec.experts:
        clauses.append(memory.offload_keeps_bits(done))
    return [*clauses, floors.floors_never_fall(model, runs.config, placement.gpu_floor(model, runs.config, 0))]


def _floor_clauses(runs: RunCache, side: Side) -> list[Clause]:
    model, by_context = runs.request.model, _intervals(runs, side)
    intervals, tried = list(by_context.values()), by_context[runs.config.ctx]
    at_floor = runs.one_slot_runs(f"{tried.prefix}_floor_runs", tried, tried.low)
    at_midpoint = runs.one_slot_runs(f"{tried.prefix}_midpoint_runs_one_slot", tried, tried.midpoint)
    measured = {slots: floors.measured_floor(run, tried) for slots in (1, 2) if (run := runs.with_slots(slots))}
    return [
        floors.interval_is_not_empty(intervals),
        at_floor,
        floors.byte_under_floor_is_refused(model, intervals, tried, measured),
        at_midpoint,
        floors.midpoint_refuses_two_slots(model, intervals, tried, measured),
    ]


def _intervals(runs: RunCache, side: Side) -> dict[int, Interval]:
    """By context: one position, the run's own, the default, and the model's limit."""
    model, interval_of = runs.request.model, floors.gpu_interval if side == "GPU" else floors.host_interval
    contexts = sorted({1, runs.config.ctx, EngineConfig.ctx, model.spec.context})
    return {ctx: interval_of(model, replace(runs.config, ctx=ctx)) for ctx in contexts}


def _drawn(interval: Interval, runs: RunCache, ran: set[str]) -> dict[str, Any]:
    was_run = interval.config == runs.config and f"{interval.prefix}_midpoint_runs_one_slot" in ran
    midpoint = interval.midpoint if was_run else None
    return {"title": interval.title, "low": interval.low, "high": interval.high, "midpoint": midpoint}
