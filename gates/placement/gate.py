"""`tapgate gate placement`."""

from collections.abc import Callable
from dataclasses import replace

from tapgate.gates.placement import floors, memory
from tapgate.gates.placement.floors import Interval, gpu_interval, host_interval
from tapgate.gates.placement.measure import MeasuredRun, measured_run
from tapgate.gates.request import Request
from tapgate.gates.verdict import Clause, GateResult
from tapgate.model.engine.config import EngineConfig, choose_depth
from tapgate.model.errors import BadInput
from tapgate.model.memory import placement
from tapgate.model.memory.available import OutOfMemory
from tapgate.model.memory.placement import LEAST_CHUNK, MemoryBudget, Placement, UnderFloor
from tapgate.model.memory.units import format_size

GPU_SETUP, INTERPRETER_SETUP = EngineConfig(depth=2, chunk=LEAST_CHUNK), EngineConfig(ctx=32, depth=1, chunk=4)
INTERVALS: dict[str, Callable[..., Interval]] = {"GPU": gpu_interval, "host": host_interval}


def run(request: Request) -> GateResult:
    model, device, setup = request.model, request.device, run_setup(request)
    runs = RunCache(request)
    runs.of(_on_this_machine(request, setup))
    clauses, drawn = [], []
    for side, interval_of in INTERVALS.items():
        if side == "host" and not model.spec.experts:
            clauses.append(Clause.not_run("host_band_is_not_empty", "a dense model has no experts to offload"))
            continue
        intervals = [
            interval_of(model, replace(setup, ctx=ctx)) for ctx in sorted({1, setup.ctx, 4096, model.spec.context})
        ]
        tried = next(interval for interval in intervals if interval.setup.ctx == setup.ctx)
        clauses += [
            floors.interval_is_not_empty(side, intervals),
            runs.one_slot_runs(f"{floors.CLAUSE_PREFIX[side]}_floor_runs", tried, tried.low),
            floors.byte_under_floor_is_refused(model, side, intervals),
            midpoint := runs.one_slot_runs(
                f"{floors.CLAUSE_PREFIX[side]}_midpoint_runs_one_slot", tried, tried.midpoint
            ),
            floors.midpoint_refuses_two_slots(model, side, intervals),
        ]
        ran = tried if midpoint.verdict != "not_run" else None
        drawn += [
            {"title": b.title, "low": b.low, "high": b.high, "midpoint": b.midpoint if b is ran else None}
            for b in intervals
        ]
    done = list(runs.done.values())
    clauses.append(memory.plan_covers_peak(done, device, list(runs.failed.values())))
    clauses += [memory.plan_is_tight(done, device), memory.plan_matches_each_item(done, device)]
    if model.spec.experts:
        clauses.append(memory.offload_keeps_bits(done))
    clauses.append(floors.floors_never_fall(model, setup, placement.gpu_floor(model, setup, 0)))

    items = [item for run in done[:1] for item in memory.items(run, device)]
    data = {"bands": drawn, "items": [{"item": i.name, "planned": i.planned, "measured": i.measured} for i in items]}
    on_cpu = "on the CPU the peak is that of torch's CPU allocator, for the GPU's share and the host's together"
    return GateResult("placement", clauses, [] if device.is_gpu else [on_cpu], data)


def run_setup(request: Request) -> EngineConfig:
    """One slot, and a chunk that placement never shortens, so that all runs cut the prompt alike."""
    setup = GPU_SETUP if request.device.is_gpu else INTERPRETER_SETUP
    return replace(
        setup, ctx=request.ctx or setup.ctx, depth=choose_depth(request.model, request.depth, setup.depth)[0]
    )


def _on_this_machine(request: Request, setup: EngineConfig) -> Placement:
    """The user's own placement. By default it has two slots, if they fit, to show what each one is charged."""
    budget = MemoryBudget.of(request)
    try:
        return placement.place(request.model, replace(setup, slots=request.parallel or 2), budget, request.device)
    except UnderFloor:
        if request.parallel:
            raise
        return placement.place(request.model, setup, budget, request.device)


class RunCache:
    """Runs by placement. Each is held to its plan's own need, so it stands for every budget that gives it."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.done: dict[EngineConfig, MeasuredRun] = {}
        self.failed: dict[EngineConfig, str] = {}

    def of(self, placed: Placement) -> MeasuredRun | None:
        if placed.setup not in self.done and placed.setup not in self.failed:
            try:
                self.done[placed.setup] = measured_run(self.request, placed)
            except OutOfMemory as error:
                self.failed[placed.setup] = str(error)
        return self.done.get(placed.setup)

    def one_slot_runs(self, name: str, interval: Interval, size: int) -> Clause:
        """One slot loads and decodes within `size` on the interval's side."""
        request, budget = self.request, interval.budget(size)
        try:
            placed = placement.fit(request.model, interval.setup, budget)
        except UnderFloor as refusal:
            return floors.judged(name, 1, "refused", [str(refusal)])
        try:
            own = MemoryBudget(request.gpu_memory, request.host_memory, placed.setup.n_cpu_moe)
            placement.place(request.model, placed.setup, own, request.device)
        except BadInput as refusal:
            reason = f"this machine has too little memory: {str(refusal).partition('. What')[0]}"
            return Clause.not_run(name, reason, needs_card=True)
        run = self.of(placed)
        assert budget.gpu is not None
        fault = memory.outgrown(run, budget.gpu, budget.host, request.device) if run else self.failed[placed.setup]
        detail = f"{format_size(size)}, with --n-cpu-moe {placed.setup.n_cpu_moe}"
        at_budget = f" at a GPU budget of {format_size(budget.gpu)}" if interval.side == "host" else ""
        return floors.judged(name, 1, detail + at_budget, [fault] if fault else [])
