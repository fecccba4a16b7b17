"""The gate's runs: which ones this machine can hold, and whether each stayed within its budget."""

from contextlib import suppress
from dataclasses import replace

from tapgate.gates.placement.floors import Interval, judged
from tapgate.gates.placement.measure import MeasuredRun, measured_run
from tapgate.gates.request import Request
from tapgate.gates.verdict import Clause
from tapgate.model.engine.config import EngineConfig, choose_depth
from tapgate.model.errors import BadInput
from tapgate.model.memory import placement
from tapgate.model.memory.available import CannotPin, OutOfMemory
from tapgate.model.memory.placement import LEAST_CHUNK, MemoryBudget, Placement, UnderFloor
from tapgate.model.memory.units import exact_size, format_size

GPU_CONFIG, INTERPRETER_CONFIG = EngineConfig(depth=2, chunk=LEAST_CHUNK), EngineConfig(ctx=32, depth=1, chunk=4)


def run_config(request: Request) -> EngineConfig:
    """One slot, and a chunk that placement never shortens, so that all runs cut the prompt alike."""
    config = GPU_CONFIG if request.device.is_gpu else INTERPRETER_CONFIG
    depth, _ = choose_depth(request.model, request.depth, config.depth)
    return replace(config, ctx=request.ctx or config.ctx, depth=depth)


class RunCache:
    """Runs by placement. Each is held to its plan's own need, so it stands for every budget that gives it.

    The first has the user's own placement. By default it has two slots, if they fit.
    """

    def __init__(self, request: Request) -> None:
        self.request, self.config = request, run_config(request)
        self.budget = replace(MemoryBudget.of(request), expert_cache=False)  # floors count no cache
        self.done: dict[EngineConfig, MeasuredRun] = {}
        self.out_of_memory: dict[EngineConfig, str] = {}
        try:
            self._run(self._own_placement(request.parallel or 2))
        except (UnderFloor, CannotPin):
            if request.parallel:
                raise
            self._run(self._own_placement(1))

    def with_slots(self, slots: int) -> MeasuredRun | None:
        """Any run of that many slots. None if this machine holds none."""
        if run := next((run for config, run in self.done.items() if config.slots == slots), None):
            return run
        with suppress(BadInput):
            return self._run(self._own_placement(slots))
        return None

    def one_slot_runs(self, name: str, interval: Interval, size: int) -> Clause:
        """One slot loads and decodes within `size` on the interval's side."""
        request, budget = self.request, interval.budget(size, slots=1)
        if interval.side == "host" and not interval.low:
            return Clause.not_run(name, "with one block of experts, no budget makes one slot offload less than two")
        try:
            placed = placement.fit(request.model, interval.config, budget)
        except UnderFloor as refusal:
            return judged(name, 1, "refused", [str(refusal)])
        try:
            own = replace(self.budget, n_cpu_moe=placed.config.n_cpu_moe)
            placement.place(request.model, placed.config, own, request.device)
        except BadInput as refusal:
            return too_little_memory(name, refusal)
        try:
            run = self._run(placed)
        except CannotPin as refusal:
            return too_little_memory(name, refusal)
        detail = f"{format_size(size)}, with --n-cpu-moe {placed.config.n_cpu_moe}"
        if interval.side == "host":
            detail += f" at a GPU budget of {format_size(interval.gpu_budgets[1])}"
        return judged(name, 1, detail, _outside(run, budget) if run else [self.out_of_memory[placed.config]])

    def with_least_cache(self) -> MeasuredRun | None:
        """One slot, with a cache of one block's experts for two blocks or more. None if it outgrew its plan."""
        model = self.request.model
        config = replace(self.config, n_cpu_moe=2, cached_experts=model.spec.experts)
        return self._run(placement.place(model, config, replace(self.budget, n_cpu_moe=None), self.request.device))

    def _own_placement(self, slots: int) -> Placement:
        return placement.place(self.request.model, replace(self.config, slots=slots), self.budget, self.request.device)

    def _run(self, placed: Placement) -> MeasuredRun | None:
        """None if it outgrew its plan."""
        if placed.config not in self.done and placed.config not in self.out_of_memory:
            try:
                self.done[placed.config] = measured_run(self.request, placed)
            except OutOfMemory as error:
                self.out_of_memory[placed.config] = str(error)
        return self.done.get(placed.config)


def too_little_memory(name: str, refusal: BadInput) -> Clause:
    """A floor's remedies are left out, because the gate chose this run's flags."""
    cause = str(refusal)
    if isinstance(refusal, UnderFloor):
        cause = f"the run's {refusal.side} floor is {format_size(refusal.floor)}"
    return Clause.not_run(name, f"this machine has too little memory: {cause}", needs_gpu=True)


def _outside(run: MeasuredRun, budget: MemoryBudget) -> list[str]:
    """How a run failed its budget. A host budget tests nothing unless experts were really on the host."""
    faults = [
        f"{run.title} took {exact_size(used)} of a {side} budget of {exact_size(limit)}"
        for side, used, limit in (("GPU", run.peak.reserved, budget.gpu), ("host", run.held.host, budget.host))
        if limit is not None and used > limit
    ]
    if budget.host is not None and not run.held.host:
        faults.append(f"{run.title} kept no experts on the host")
    return faults
