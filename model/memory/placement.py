"""Floors, and where a configuration goes within a memory budget. All byte counts come from `make_plan`."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from tapgate.model.device import Device
from tapgate.model.engine.config import EngineConfig
from tapgate.model.errors import BadInput
from tapgate.model.file import ModelFile
from tapgate.model.memory import available
from tapgate.model.memory.plan import Plan, expert_blocks, make_plan
from tapgate.model.memory.units import exact_size, format_size

# What torch's allocator holds on a GPU besides the plan's buffers.
GRAPH_BYTES = 64 << 10  # generator state, which it saves for captured graphs
ROUNDING_BYTES = 44 << 20  # each of two arenas may leave most of a 20 MiB segment idle, and small tensors take 4 MiB

LEAST_CHUNK = 256
OFFLOAD_CHUNK = 1024  # every chunk reads the offloaded experts again, so a chunk this long is worth more offload

# With an expert cache.
OFFLOAD_GROWTH = 3  # this many times the least offload: a cache makes better use of memory than whole blocks do
HOST_SHARE = 3 / 4  # of the host's budget, which that growth may pin
CACHE_SHARE = 5 / 6  # of its entries, which the cache keeps when the prefill chunk grows


class UnderFloor(BadInput):
    """A memory budget is smaller than the configuration's floor."""

    def __init__(self, message: str, side: str, floor: int) -> None:
        super().__init__(message)
        self.side = side  # "GPU" or "host"
        self.floor = floor


@dataclass(frozen=True)
class MemoryBudget:
    """The user's flags. `place` reads a missing size from the machine; `fit` takes it as unlimited."""

    gpu: int | None = None  # bytes
    host: int | None = None
    n_cpu_moe: int | None = None
    expert_cache: bool = False

    @staticmethod
    def of(flags: Any) -> "MemoryBudget":
        return MemoryBudget(flags.gpu_memory, flags.host_memory, flags.n_cpu_moe, flags.expert_cache)


@dataclass(frozen=True)
class Placement:
    """A config that fits, and its plan."""

    config: EngineConfig
    plan: Plan
    notice: str | None  # what was done to make it fit


def place(model: ModelFile, config: EngineConfig, budget: MemoryBudget, device: Device, reserve: int = 0) -> Placement:
    """Fit `config` to this machine, keeping `reserve` bytes of the GPU free, or refuse before any allocation."""
    gpu_budget, free_host = budget.gpu, available.free_host_memory()
    if device.is_gpu:
        free = available.free_gpu_memory(device)
        gpu_budget = free if gpu_budget is None else min(gpu_budget, free)
    host_budget = free_host if budget.host is None else budget.host
    placed = fit(model, config, replace(budget, gpu=gpu_budget, host=host_budget), reserve)
    if device.unified or not device.is_gpu:
        check_one_pool(placed, free_host, "with unified memory" if device.unified else "on the CPU")
    return placed


def check_one_pool(placed: Placement, free: int | None, where: str) -> None:
    """Where the GPU's share is in host memory too, offload frees nothing, and both shares must fit together."""
    both = placed.plan.gpu_bytes + placed.plan.host_bytes
    if free is not None and both > free:
        raise BadInput(
            f"{where} the GPU's share is in host memory too: {describe(placed.config)} needs "
            f"{format_size(both)}, and {format_size(free)} is available"
        )


def fit(model: ModelFile, config: EngineConfig, budget: MemoryBudget, reserve: int = 0) -> Placement:
    """Choose the offload and the prefill chunk for the given budget. Context, slots and depth are never changed."""
    if shortfall := _shortfall(model, config, budget, reserve):
        side, floor, given = shortfall
        at_budget = f" at a GPU budget of {format_size(budget.gpu)}" if side == "host" and budget.gpu else ""
        reserved = f", {format_size(reserve)} of it for the gate's own buffers" if side == "GPU" and reserve else ""
        remedies = "; ".join(_remedies(model, config, budget, reserve))
        raise UnderFloor(
            f"the {side} floor for {describe(config)}{at_budget} is {exact_size(floor)}{reserved}, "
            f"and the {side} budget is {exact_size(given)}. What would fit: {remedies}",
            side,
            floor,
        )
    left = replace(budget, gpu=None if budget.gpu is None else budget.gpu - reserve)
    chosen = _choose(model, config, left)
    if budget.expert_cache and chosen.n_cpu_moe:
        chosen = _with_cache(model, chosen, config.chunk, left) or chosen
    plan = make_plan(model, chosen)
    return Placement(chosen, plan, _notice(config, chosen, plan, budget.expert_cache))


def gpu_need(plan: Plan) -> int:
    """The GPU memory that a plan takes. The CUDA context is not counted."""
    return plan.gpu_bytes + GRAPH_BYTES + ROUNDING_BYTES


def gpu_floor(model: ModelFile, config: EngineConfig, n_cpu_moe: int | None = None) -> int:
    """The least GPU budget for `config`: the shortest chunk and, unless set by hand, all experts offloaded."""
    offloads = _offloads(model, config, n_cpu_moe)
    return min(_need(model, _chunked(config, LEAST_CHUNK, n)) for n in {offloads[0], offloads[-1]})


def host_floor(model: ModelFile, config: EngineConfig, gpu_budget: int | None, n_cpu_moe: int | None = None) -> int:
    """The least host budget at a GPU budget. Under the GPU floor, it is that of the GPU floor."""
    least = _least_offload(model, config, LEAST_CHUNK, gpu_budget, n_cpu_moe)
    most = _chunked(config, LEAST_CHUNK, _offloads(model, config, n_cpu_moe)[-1])
    return make_plan(model, least or most).host_bytes


def describe(config: EngineConfig) -> str:
    """A config as the flags that ask for it."""
    return f"-c {config.ctx} --parallel {config.slots} --mtp {config.depth}"


def _need(model: ModelFile, config: EngineConfig) -> int:
    return gpu_need(make_plan(model, config))


def _chunked(config: EngineConfig, chunk: int, n_cpu_moe: int) -> EngineConfig:
    return replace(config, chunk=min(config.chunk, chunk), n_cpu_moe=n_cpu_moe)


def _offloads(model: ModelFile, config: EngineConfig, n_cpu_moe: int | None) -> range:
    """The counts of offloaded blocks to choose from. As in llama.cpp, a count past the last block means all."""
    blocks = expert_blocks(model, config)
    if n_cpu_moe is None:
        return range(min(config.n_cpu_moe, blocks), blocks + 1)
    if n_cpu_moe < 0:
        raise BadInput(f"--n-cpu-moe must be 0 or more, not {n_cpu_moe}")
    return range(min(n_cpu_moe, blocks), min(n_cpu_moe, blocks) + 1)


def _least_offload(
    model: ModelFile, config: EngineConfig, chunk: int, gpu_budget: int | None, n_cpu_moe: int | None
) -> EngineConfig | None:
    def fits(n: int) -> bool:
        return gpu_budget is None or _need(model, _chunked(config, chunk, n)) <= gpu_budget

    offloads = _offloads(model, config, n_cpu_moe)
    index = 0 if fits(offloads[0]) else bisect_left(offloads, True, lo=1, key=fits)
    return _chunked(config, chunk, offloads[index]) if index < len(offloads) else None


def _choose(model: ModelFile, config: EngineConfig, budget: MemoryBudget) -> EngineConfig:
    """The least offload, a little more if that buys a useful chunk, then the longest chunk in what is left."""

    def fits(candidate: EngineConfig) -> bool:
        plan = make_plan(model, candidate)
        return _within(gpu_need(plan), budget.gpu) and _within(plan.host_bytes, budget.host)

    chosen = _least_offload(model, config, LEAST_CHUNK, budget.gpu, budget.n_cpu_moe)
    assert chosen is not None  # the budget is at the floor or above
    if chosen.n_cpu_moe:
        longer = _least_offload(model, config, OFFLOAD_CHUNK, budget.gpu, budget.n_cpu_moe)
        chosen = longer if longer and fits(longer) else chosen
    return _lengthened(chosen, config.chunk, fits)


def _lengthened(config: EngineConfig, chunk: int, fits: Callable[[EngineConfig], bool]) -> EngineConfig:
    """With this chunk, or else the greatest power of two that fits; never with a shorter one than it has."""
    while chunk > config.chunk and not fits(replace(config, chunk=chunk)):
        chunk = 1 << (chunk - 1).bit_length() - 1
    return replace(config, chunk=max(chunk, config.chunk))


def _with_cache(model: ModelFile, config: EngineConfig, asked_chunk: int, budget: MemoryBudget) -> EngineConfig | None:
    """Offload more than `config`, and give the GPU's spare memory to a cache. None if no block's experts fit it."""
    experts, pinnable = model.spec.experts, budget.host and int(HOST_SHARE * budget.host)

    def entries(candidate: EngineConfig) -> int:
        sizes = range(experts, candidate.n_cpu_moe * experts + 1)
        return _largest(sizes, lambda n: _within(_need(model, replace(candidate, cached_experts=n)), budget.gpu)) or 0

    offloads = _offloads(model, config, budget.n_cpu_moe)[: (OFFLOAD_GROWTH - 1) * config.n_cpu_moe + 1]
    offload = _largest(offloads, lambda n: _within(make_plan(model, replace(config, n_cpu_moe=n)).host_bytes, pinnable))
    chosen = _chunked(config, OFFLOAD_CHUNK, offload or config.n_cpu_moe)
    if not (most := entries(chosen)):
        return None
    chosen = _lengthened(chosen, asked_chunk, lambda longer: entries(longer) >= CACHE_SHARE * most)
    return replace(chosen, cached_experts=entries(chosen))


def _within(size: int, limit: int | None) -> bool:
    return limit is None or size <= limit


def _shortfall(
    model: ModelFile, config: EngineConfig, budget: MemoryBudget, reserve: int
) -> tuple[str, int, int] | None:
    """The side, floor and budget of the first side that is too small."""
    gpu_budget = budget.gpu
    if gpu_budget is not None and gpu_budget < (floor := gpu_floor(model, config, budget.n_cpu_moe) + reserve):
        return "GPU", floor, gpu_budget
    floor = host_floor(model, config, None if gpu_budget is None else gpu_budget - reserve, budget.n_cpu_moe)
    if budget.host is not None and budget.host < floor:
        return "host", floor, budget.host
    return None


def _remedies(model: ModelFile, config: EngineConfig, budget: MemoryBudget, reserve: int) -> list[str]:
    """Flags, each of which alone makes the run fit."""

    def fits(candidate: EngineConfig, within: MemoryBudget = budget) -> bool:
        return _shortfall(model, candidate, within, reserve) is None

    found = []
    if budget.n_cpu_moe is not None and fits(config, free := replace(budget, n_cpu_moe=None)):
        found.append(f"--n-cpu-moe {fit(model, config, free, reserve).config.n_cpu_moe}")
    if slots := _largest(range(1, config.slots), lambda n: fits(replace(config, slots=n))):
        found.append(f"--parallel {slots}")
    if ctx := _largest(range(1, config.ctx), lambda n: fits(replace(config, ctx=n))):
        found.append(f"-c {ctx}")
    if (depth := _largest(range(config.depth), lambda n: fits(replace(config, depth=n)))) is not None:
        found.append(f"--mtp {depth}")
    least = replace(config, slots=1, depth=0, ctx=1)
    if not found and (ctx := _largest(range(1, config.ctx + 1), lambda n: fits(replace(least, ctx=n)))):
        found.append(describe(replace(least, ctx=ctx)))
    gpu_budget = max(budget.gpu or 0, gpu_floor(model, config, budget.n_cpu_moe) + reserve)
    host = host_floor(model, config, None if budget.gpu is None else gpu_budget - reserve, budget.n_cpu_moe)
    sizes = (("--gpu-memory", gpu_budget, budget.gpu), ("--host-memory", host, budget.host))
    return [*found, " ".join(f"{flag} {size}" for flag, size, given in sizes if not _within(size, given))]


def _largest(values: range, fits: Callable[[int], bool]) -> int | None:
    index = bisect_left(values, True, key=lambda value: not fits(value))
    return values[index - 1] if index else None


def _notice(asked: EngineConfig, chosen: EngineConfig, plan: Plan, cache_wanted: bool) -> str | None:
    changes = []
    if chosen.n_cpu_moe:
        changes.append(
            f"the routed experts of {chosen.n_cpu_moe} layer{'s' * (chosen.n_cpu_moe > 1)} stay on the host "
            f"({format_size(plan.host_bytes)})"
        )
    if chosen.cached_experts:
        changes.append(
            f"the GPU caches {chosen.cached_experts:,} experts ({format_size(plan.items()['expert_cache'])})"
        )
    elif cache_wanted and chosen.n_cpu_moe:
        changes.append("there is no expert cache, as the GPU's spare memory would not hold one layer's experts")
    elif cache_wanted:
        changes.append("there is no expert cache, as no experts are offloaded (--n-cpu-moe offloads some)")
    if chosen.prefill_rows < asked.prefill_rows:
        changes.append(f"prefill takes {chosen.chunk} rows at a time")
    return f"placement: {', and '.join(changes)}" if changes else None
