"""Faults of the memory plan."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from tapgate.gates.mutants.mutant import Mutant, Plant, wrapping
from tapgate.gates.placement import floors, memory
from tapgate.gates.placement.floors import gpu_interval
from tapgate.gates.placement.gate import run_setup
from tapgate.gates.placement.measure import measured_run
from tapgate.gates.request import Request
from tapgate.gates.verdict import Clause
from tapgate.model.engine.config import EngineConfig
from tapgate.model.file import ModelFile
from tapgate.model.memory import placement, plan
from tapgate.model.memory.buffers import Buffer
from tapgate.model.memory.placement import MemoryBudget, Placement, UnderFloor
from tapgate.model.memory.plan import Plan
from tapgate.model.spec import Spec


def _measured(request: Request) -> list[Clause]:
    runs = [measured_run(request, placement.fit(request.model, run_setup(request), MemoryBudget()))]
    checks = (memory.plan_covers_peak, memory.plan_is_tight, memory.plan_matches_each_item)
    return [check(runs, request.device) for check in checks]


def _from_header(request: Request) -> list[Clause]:
    model, setup = request.model, run_setup(request)
    intervals = [gpu_interval(model, replace(setup, ctx=ctx)) for ctx in (1, 4096)]
    return [
        floors.interval_is_not_empty("GPU", intervals),
        floors.byte_under_floor_is_refused(model, "GPU", intervals),
        floors.midpoint_refuses_two_slots(model, "GPU", intervals),
        floors.floors_never_fall(model, setup, intervals[0].high),
    ]


def _leaving_out(item: str) -> Plant:
    def items(original: Callable[..., dict[str, int]], self: Plan, host: bool = False) -> dict[str, int]:
        return original(self, host) | {item: 0}

    return wrapping(Plan, "items", items)


def _cache_for_every_layer(
    original: Callable[..., Iterator[Buffer]], spec: Spec, setup: EngineConfig
) -> Iterator[Buffer]:
    yield from original(spec, setup)
    shape = (sum(spec.recurrent), 2, setup.slots, spec.kv_heads, setup.ctx, spec.head_dim)
    yield Buffer("kv.recurrent", "kv_cache", "float16", shape)


def _one_slot_at_model_limit(original: Callable[..., int], model: ModelFile, setup: EngineConfig, *rest: Any) -> int:
    return original(model, replace(setup, ctx=max(model.spec.context, 16384)) if setup.slots == 1 else setup, *rest)


def _dropping_slots(original: Callable[..., Placement], model: ModelFile, setup: EngineConfig, *rest: Any) -> Placement:
    try:
        return original(model, setup, *rest)
    except UnderFloor:
        return original(model, replace(setup, slots=1), *rest)


MUTANTS = (
    Mutant(
        "plan_omits_draft",
        "The plan leaves out the draft",
        "plan_covers_peak",
        _leaving_out("draft"),
        _measured,
        report="ggml-org/llama.cpp#23472",
    ),
    Mutant(
        "plan_omits_rollback",
        "The plan leaves out rollback snapshots",
        "plan_covers_peak",
        _leaving_out("rollback"),
        _measured,
        report="ikawrakow/ik_llama.cpp#1768",
    ),
    Mutant(
        "kv_charged_to_every_layer",
        "KV cache charged to every layer",
        "plan_matches_each_item",
        wrapping(plan, "cache_buffers", _cache_for_every_layer),
        _measured,
        report="gpustack/gguf-parser-go#28",
    ),
    Mutant(
        "band_edges_at_two_contexts",
        "The one-slot floor is taken at a longer context than the two-slot floor",
        "card_band_is_not_empty",
        wrapping(placement, "gpu_floor", _one_slot_at_model_limit),
        _from_header,
    ),
    Mutant(
        "slots_lowered_silently",
        "--parallel 2 quietly becomes one slot when two do not fit",
        "card_midpoint_refuses_two_slots",
        wrapping(placement, "fit", _dropping_slots),
        _from_header,
    ),
)
