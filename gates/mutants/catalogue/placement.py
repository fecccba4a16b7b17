"""Faults of the memory plan and of placement: at least one for each clause of the placement gate."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from tapgate.gates.mutants.inject import Injection, Original, wrap_method
from tapgate.gates.mutants.kernel_edit import edit_kernel
from tapgate.gates.mutants.mutant import Mutant
from tapgate.gates.placement import gate
from tapgate.gates.placement.runs import RunCache
from tapgate.gates.request import Request
from tapgate.gates.verdict import Clause
from tapgate.model.device import Device
from tapgate.model.engine.config import MAX_DEPTH, EngineConfig
from tapgate.model.engine.engine import Engine
from tapgate.model.file import ModelFile
from tapgate.model.generate.speculative import Decoder
from tapgate.model.memory import placement, plan
from tapgate.model.memory.buffers import Buffer
from tapgate.model.memory.placement import MemoryBudget, Placement, UnderFloor
from tapgate.model.memory.plan import Plan
from tapgate.model.spec import Spec


def _gpu_floors(request: Request) -> list[Clause]:
    return gate.gpu_floor_clauses(RunCache(request))


def _host_floors(request: Request) -> list[Clause]:
    return gate.host_floor_clauses(RunCache(request))


def _plan(request: Request) -> list[Clause]:
    return gate.plan_clauses(RunCache(request))


def _expert_cache(request: Request) -> list[Clause]:
    return [gate.expert_cache_clause(RunCache(replace(request, parallel=1)))]


def _whole_gate(request: Request) -> list[Clause]:
    return gate.run(request).clauses


def _scaling(item: str, factor: float, on_host: bool = False) -> Injection:
    """The planner gets an item wrong, consistently. The engine still allocates what it needs."""

    def items(original: Original, self: Plan, host: bool = False) -> dict[str, int]:
        sizes = original(self, host)
        return sizes | {item: int(sizes[item] * factor)} if host == on_host else sizes

    return wrap_method(Plan, "items", items)


def _cache_for_every_layer(original: Original, spec: Spec, config: EngineConfig) -> Iterator[Buffer]:
    yield from original(spec, config)
    shape = (sum(spec.recurrent), 2, config.slots, spec.kv_heads, config.ctx, spec.head_dim)
    yield Buffer("kv.recurrent", "kv_cache", "float16", shape)


def _one_slot_at_model_limit(original: Original, model: ModelFile, config: EngineConfig, *rest: Any) -> int:
    return original(model, replace(config, ctx=max(model.spec.context, 16384)) if config.slots == 1 else config, *rest)


def _with_resident_experts(original: Original, model: ModelFile, config: EngineConfig, *rest: Any) -> int:
    return original(model, config, 0)


def _slots_cubed(original: Original, model: ModelFile, config: EngineConfig, *rest: Any) -> int:
    return original(model, replace(config, slots=config.slots**3), *rest)


def _deepest_draft_as_none(original: Original, model: ModelFile, config: EngineConfig, *rest: Any) -> int:
    return original(model, replace(config, depth=config.depth % MAX_DEPTH), *rest)


def _at_the_gpu_floor(original: Original, model: ModelFile, config: EngineConfig, gpu: int | None, *rest: Any) -> int:
    return original(model, config, gpu and 1, *rest)


def _doubled(original: Original, *args: Any) -> int:
    return 2 * original(*args)


def _dropping_slots(original: Original, model: ModelFile, config: EngineConfig, *rest: Any) -> Placement:
    try:
        return original(model, config, *rest)
    except UnderFloor:
        return original(model, replace(config, slots=1), *rest)


def _for_two_slots(original: Original, model: ModelFile, config: EngineConfig, *rest: Any) -> Placement:
    original(model, replace(config, slots=2), *rest)
    return original(model, config, *rest)


def _unlimited_host(
    original: Original, model: ModelFile, config: EngineConfig, budget: MemoryBudget, *rest: Any
) -> Any:
    return original(model, config, replace(budget, host=None), *rest)


def _all_or_none(original: Original, model: ModelFile, config: EngineConfig, budget: MemoryBudget) -> EngineConfig:
    chosen = original(model, config, budget)
    return replace(chosen, n_cpu_moe=plan.expert_blocks(model, config)) if chosen.n_cpu_moe else chosen


def _with_a_temporary(original: Original, self: Decoder, *args: Any, **kwargs: Any) -> Any:
    torch.empty(100 << 20, dtype=torch.uint8, device=self.engine.device.name)
    return original(self, *args, **kwargs)


def _flipping_host_bits(
    original: Original, self: Engine, model: ModelFile, config: EngineConfig, device: Device
) -> None:
    original(self, model, config, device)
    for buffer in self.plan.loaded:
        if buffer.host:
            self.buffers[buffer.name][..., 0] ^= 1


MUTANTS = (
    Mutant(
        "plan_omits_draft",
        "The plan leaves out the draft",
        "plan_covers_peak",
        _scaling("draft", 0),
        _plan,
        report="ggml-org/llama.cpp#23472",
    ),
    Mutant(
        "plan_omits_rollback",
        "The plan leaves out rollback snapshots",
        "plan_covers_peak",
        _scaling("rollback", 0),
        _plan,
        report="ikawrakow/ik_llama.cpp#1768",
    ),
    Mutant("plan_doubles_weights", "The plan counts the weights twice", "plan_is_tight", _scaling("weights", 2), _plan),
    Mutant(
        "kv_charged_to_every_layer",
        "KV cache charged to every layer",
        "plan_matches_each_item",
        wrap_method(plan, "cache_buffers", _cache_for_every_layer),
        _plan,
        report="gpustack/gguf-parser-go#28",
    ),
    Mutant(
        "deepest_draft_planned_as_none",
        "The floor for the greatest draft depth is that of no draft",
        "floors_never_fall",
        wrap_method(placement, "gpu_floor", _deepest_draft_as_none),
        _plan,
    ),
    Mutant(
        "offloaded_experts_differ",
        "Experts on the host are loaded with one bit wrong in each row",
        "offload_keeps_bits",
        wrap_method(Engine, "__init__", _flipping_host_bits),
        _whole_gate,
    ),
    Mutant(
        "evicted_expert_is_a_hit",
        "An expert is read from its old cache entry after another has taken it",
        "expert_cache_keeps_bits",
        edit_kernel("assign_entries_kernel", "== number + 1", "> 0"),
        _expert_cache,
    ),
    Mutant(
        "cache_evicts_what_it_needs",
        "A miss may take the entry of an expert that the same pass uses",
        "expert_cache_keeps_bits",
        edit_kernel("assign_entries_kernel", "ages + place, -1,", "ages + place, 1000,"),
        _expert_cache,
    ),
    Mutant(
        "cache_copies_part_of_an_expert",
        "The end of an expert is not copied into the cache",
        "expert_cache_keeps_bits",
        edit_kernel("copy_missing_kernel", "piece, mask=word < WORDS[i]", "piece, mask=word < WORDS[i] - 4"),
        _expert_cache,
    ),
    Mutant(
        "down_reads_another_entry",
        "The down projection reads the wrong entry of the cache",
        "expert_cache_keeps_bits",
        edit_kernel("experts_down_kernel", "tl.load(entry_of + mine)", "(tl.load(entry_of + mine) == 0).to(tl.int32)"),
        _expert_cache,
    ),
    Mutant(
        "cache_never_hits",
        "The cache copies every expert again, though it holds it",
        "expert_cache_keeps_bits",
        edit_kernel("assign_entries_kernel", "== number + 1", "< 0"),
        _expert_cache,
    ),
    Mutant(
        "pass_allocates",
        "Each decode pass allocates a temporary that no plan lists",
        "card_floor_runs",
        wrap_method(Decoder, "step", _with_a_temporary),
        _whole_gate,
    ),
    Mutant(
        "band_edges_at_two_contexts",
        "The one-slot floor is taken at a longer context than the two-slot floor",
        "card_band_is_not_empty",
        wrap_method(placement, "gpu_floor", _one_slot_at_model_limit),
        _gpu_floors,
    ),
    Mutant(
        "gpu_floor_keeps_experts",
        "The GPU floor counts experts that could be offloaded",
        "byte_under_card_floor_is_refused",
        wrap_method(placement, "gpu_floor", _with_resident_experts),
        _gpu_floors,
    ),
    Mutant(
        "one_slot_needs_two",
        "One slot is refused unless two would fit",
        "card_midpoint_runs_one_slot",
        wrap_method(placement, "fit", _for_two_slots),
        _gpu_floors,
    ),
    Mutant(
        "slots_lowered_silently",
        "--parallel 2 quietly becomes one slot when two do not fit",
        "card_midpoint_refuses_two_slots",
        wrap_method(placement, "fit", _dropping_slots),
        _gpu_floors,
    ),
    Mutant(
        "slots_overcharged",
        "The GPU floor grows with the cube of the slots",
        "card_midpoint_refuses_two_slots",
        wrap_method(placement, "gpu_floor", _slots_cubed),
        _gpu_floors,
    ),
    Mutant(
        "host_floor_ignores_gpu_budget",
        "The host floor counts every expert, however much GPU memory there is",
        "host_band_is_not_empty",
        wrap_method(placement, "host_floor", _at_the_gpu_floor),
        _host_floors,
    ),
    Mutant(
        "host_plan_omits_a_matrix",
        "The plan counts two thirds of the offloaded experts",
        "host_floor_runs",
        _scaling("weights", 2 / 3, on_host=True),
        _host_floors,
    ),
    Mutant(
        "host_floor_counts_mapped_copy",
        "The host floor counts offloaded experts twice, as pinned and as mapped",
        "byte_under_host_floor_is_refused",
        wrap_method(placement, "host_floor", _doubled),
        _host_floors,
    ),
    Mutant(
        "offload_is_all_or_none",
        "Every block is offloaded as soon as one must be",
        "host_midpoint_runs_one_slot",
        wrap_method(placement, "_choose", _all_or_none),
        _host_floors,
    ),
    Mutant(
        "host_budget_ignored",
        "--host-memory is never enforced",
        "host_midpoint_refuses_two_slots",
        wrap_method(placement, "fit", _unlimited_host),
        _host_floors,
    ),
)
