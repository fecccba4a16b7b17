"""Clauses on what runs really took."""

from collections.abc import Sequence
from dataclasses import dataclass

from tapgate.gates import pins
from tapgate.gates.placement.measure import MeasuredRun
from tapgate.gates.verdict import Clause, Failure
from tapgate.model.memory.buffers import ITEMS
from tapgate.model.memory.placement import GRAPH_BYTES
from tapgate.model.memory.units import exact_size, format_size

CACHE_KEEPS_BITS = "expert_cache_keeps_bits"


@dataclass(frozen=True)
class PlanItem:
    """One line of a run's plan beside its measurement."""

    name: str
    run: str
    planned: int
    measured: int
    rounding: int  # what padding and the graphs' allowance can explain

    def missing(self, allowed: int) -> Failure | None:
        if self.measured <= self.planned + allowed:
            return None
        return self._failure("leaves out", self.measured - self.planned, allowed)

    def excess(self) -> Failure | None:
        allowed = int(pins.PLAN_EXCESS * self.measured) + self.rounding
        if self.planned <= self.measured + allowed:
            return None
        return self._failure("overstates", self.planned - self.measured, allowed)

    def _failure(self, verb: str, error: int, allowed: int) -> Failure:
        message = (
            f"the plan {verb} {format_size(error)} of {self.name} for {self.run}: "
            f"planned {exact_size(self.planned)}, measured {exact_size(self.measured)}"
        )
        return Failure(message, error=error, band=allowed or None)


def total(run: MeasuredRun) -> PlanItem:
    return PlanItem("the peak", run.title, run.placed.plan.gpu_bytes + GRAPH_BYTES, run.peak.requested, run.padding())


def items(run: MeasuredRun) -> list[PlanItem]:
    """Scratch, with the graphs, is measured as what the other items leave of the peak."""
    gpu, host = run.placed.plan.items(), run.placed.plan.items(host=True)
    gpu["scratch"] += GRAPH_BYTES
    held = run.held.items.copy()
    held["scratch", False] = run.peak.requested - sum(size for (_, on_host), size in held.items() if not on_host)
    return [
        PlanItem(item + " on the host" * on_host, run.title, planned[item], held[item, on_host], run.padding(item))
        for on_host, planned in ((False, gpu), (True, host))
        for item in ITEMS
        if planned[item] or held[item, on_host]
    ]


def _worst(failures: Sequence[Failure | None]) -> Failure | None:
    return max(filter(None, failures), key=lambda failure: failure.error or 0, default=None)


def plan_covers_peak(runs: Sequence[MeasuredRun], stopped: Sequence[str] = ()) -> Clause:
    """`stopped` holds the errors of runs that outgrew their plan on a GPU."""
    totals = [total(run) for run in runs]
    detail = "; ".join(f"{format_size(item.measured)} of {format_size(item.planned)}" for item in totals)
    failure = Failure(stopped[0]) if stopped else _worst([item.missing(0) for item in totals])
    return Clause.judged("plan_covers_peak", len(totals), detail, failure)


def plan_is_tight(runs: Sequence[MeasuredRun]) -> Clause:
    totals = [total(run) for run in runs]
    excess = max((item.planned / max(item.measured, 1) - 1 for item in totals), default=0)
    detail = f"the plan is at most {excess:.2%} over the peak; {pins.PLAN_EXCESS:.0%} is allowed"
    return Clause.judged("plan_is_tight", len(totals), detail, _worst([item.excess() for item in totals]))


def plan_matches_each_item(runs: Sequence[MeasuredRun]) -> Clause:
    """A wrong item throws scratch, the remainder, off as well, so the other items are named first."""
    found = [item for run in runs for item in items(run)]
    failures = {item: item.missing(item.rounding) or item.excess() for item in found}
    named = _worst([failure for item, failure in failures.items() if item.name != "scratch"])
    detail = f"{len(found)} items in {len(runs)} runs"
    return Clause.judged("plan_matches_each_item", len(found), detail, named or _worst(list(failures.values())))


def expert_cache_keeps_bits(cached: MeasuredRun, base: MeasuredRun) -> Clause:
    """The cache starts cold, and holds one block's experts."""
    trial, entries = cached.cache, cached.placed.config.cached_experts
    assert trial is not None
    counts = f"{trial.hits:,} hits, {trial.misses:,} misses and {trial.evictions:,} evictions in {entries:,} entries"
    failure = None
    if trial.wrong:
        failure = Failure(f"the cache gave {trial.wrong:,} experts that differ from the host's, after {counts}")
    elif trial.hits < entries or not trial.evictions:
        failure = Failure(f"the cache had {counts}, though the gate reuses every entry and then needs others")
    elif cached.outputs != base.outputs:
        failure = Failure(f"the logits of {cached.title} differ from those of {base.title}")
    detail = f"{len(base.outputs)} rows of logits from a cold cache; then every word, through {counts}"
    return Clause.judged(CACHE_KEEPS_BITS, len(base.outputs), detail, failure)


def offload_keeps_bits(runs: Sequence[MeasuredRun]) -> Clause:
    runs = [run for run in runs if not run.placed.config.cached_experts]
    name, counts = "offload_keeps_bits", sorted({run.placed.config.n_cpu_moe for run in runs})
    if len(counts) < 2:
        return Clause.not_run(name, "this machine ran fewer than two placements of the experts", needs_gpu=True)
    base = min(runs, key=lambda run: run.placed.config.n_cpu_moe)
    differing = next((run for run in runs if run.outputs != base.outputs), None)
    failure = Failure(f"the logits of {differing.title} differ from those of {base.title}") if differing else None
    detail = f"{len(base.outputs)} rows of logits, with --n-cpu-moe {', '.join(map(str, counts))}"
    return Clause.judged(name, len(base.outputs), detail, failure)
