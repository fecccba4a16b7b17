"""A whole run: which engines are loaded, and what each measures."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from tapgate.model.device import Device
from tapgate.model.engine.config import EngineConfig
from tapgate.model.errors import BadInput
from tapgate.model.file import ModelFile
from tapgate.model.memory.placement import MemoryBudget, Placement, place
from tapgate.tools.bench.engine import loaded
from tapgate.tools.bench.llama_cpp import Offload
from tapgate.tools.bench.results import Results
from tapgate.tools.bench.workload import Workload

LLAMA_CPU_SHARE = 0.5


def place_engines(model: ModelFile, work: Workload, budget: MemoryBudget, device: Device) -> dict[str, Placement]:
    """Every engine of the run, so that one that does not fit is refused before any is loaded.

    Plain decode gets an engine without the draft, as `generate --mtp 0` does. Several slots share that engine unless
    they would change its placement.
    """
    plain = EngineConfig(ctx=work.ctx)
    engines = {"plain": place(model, plain, budget, device)}
    if work.slots > 1 and 0 in work.contexts:
        short = replace(work, contexts=(0,), prefill=0, depths=())
        engines["slots"] = place(model, EngineConfig(ctx=short.ctx, slots=work.slots), budget, device)
        with suppress(BadInput):
            shared = place(model, replace(plain, slots=work.slots), budget, device)
            if replace(shared.config, slots=1) == engines["plain"].config:
                engines = {"plain": shared}
    if work.depths:
        engines["drafted"] = place(model, replace(plain, depth=work.depths[-1]), budget, device)
    return engines


def llama_offloads(model: ModelFile, work: Workload, budget: MemoryBudget, device: Device) -> list[Offload]:
    """What gives llama.cpp our GPU memory: no expert cache and, if we have one, its own in two ways."""
    budgets = (replace(budget, expert_cache=False), budget)
    placements = (place(model, EngineConfig(ctx=work.ctx), each, device) for each in budgets)
    plain, cached = (Offload(p.config.n_cpu_moe, p.plan.items()["expert_cache"]) for p in placements)
    return [plain, cached, replace(cached, cpu_share=LLAMA_CPU_SHARE)] if cached.cache_bytes else [plain]


def measure(
    model: ModelFile,
    engines: dict[str, Placement],
    device: Device,
    work: Workload,
    results: Results,
    progress: Callable[[str], None],
) -> None:
    """Profiles come last, on engines loaded anew, because a process that has run torch.profiler times slower."""
    depths = {"plain": (0,), "drafted": work.depths}
    for role, placed in engines.items():
        own = replace(work, contexts=(0,), prefill=0) if role == "slots" else work
        with loaded(model, placed, device, own, results, progress) as (bench, load):
            results.loads.append(load)
            if role in depths:
                bench.one_slot(depths[role])
            if placed.config.slots > 1:
                bench.many_slots()
    for role, placed in engines.items():
        if work.profile and role in depths:
            with loaded(model, placed, device, work, results, progress) as (bench, _):
                bench.profiles(depths[role])
