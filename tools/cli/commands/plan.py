"""`tapgate plan`."""

from typing import Any

import click

from tapgate.gates.report.text import printable
from tapgate.model.device import gpu_index
from tapgate.model.engine.config import EngineConfig, choose_depth
from tapgate.model.errors import Absent, BadInput
from tapgate.model.file import ModelFile
from tapgate.model.memory import available, driver, placement
from tapgate.model.memory.placement import MemoryBudget, Placement
from tapgate.model.memory.units import exact_size, format_size
from tapgate.tools.cli import options
from tapgate.tools.cli.console import notice, print_json
from tapgate.tools.table import table

ITEM_TITLES = {
    "weights": "weights, as repacked",
    "kv_cache": "KV cache",
    "recurrent_state": "recurrent state",
    "rollback": "saved states for rollback",
    "draft": "draft: weights, KV cache, scratch",
    "expert_cache": "expert cache",
    "scratch": "scratch",
    "graphs": "graphs",
    "rounding": "allocator's rounding, at most",
}
SLOT_ITEMS = ("kv_cache", "recurrent_state", "rollback")


@click.command("plan")
@options.model_options
@options.device_option
@options.ctx_option
@options.parallel_option
@options.mtp_option
@options.placement_options
@options.json_option
def command(
    model: ModelFile,
    device: str,
    ctx: int | None,
    parallel: int | None,
    depth: int | None,
    gpu_memory: int | None,
    host_memory: int | None,
    n_cpu_moe: int | None,
    expert_cache: bool,
    as_json: bool,
) -> None:
    """Give memory floors and placement from the header alone.

    A floor is the least memory in which a configuration runs. Under one, the exit code is 2 and the message says what
    would fit. The context is 4,096 unless given, and the draft is on if the file has one.
    """
    depth, why_plain = choose_depth(model, depth)
    config = EngineConfig(ctx=ctx or min(EngineConfig.ctx, model.spec.context), slots=parallel or 1, depth=depth)
    gpu, free_host = _find_gpu(device) if gpu_memory is None else None, available.free_host_memory()
    if gpu and (free := free_host if gpu.free is None else gpu.free) is not None:
        gpu_memory = max(0, free - available.CONTEXT_BYTES)
    budget = MemoryBudget(gpu_memory, free_host if host_memory is None else host_memory, n_cpu_moe, expert_cache)
    for line in filter(None, [*model.notices, why_plain]):
        notice(line)
    if config.ctx > model.spec.context:
        notice(f"-c {config.ctx} is past the model's own limit of {model.spec.context}")

    document = {
        "model": str(model.path),
        "ctx": config.ctx,
        "parallel": config.slots,
        "mtp": config.depth,
        "floor_bytes": placement.gpu_floor(model, config, n_cpu_moe),
        "host_floor_bytes": placement.host_floor(model, config, gpu_memory, n_cpu_moe),
        "resident_bytes": placement.gpu_floor(model, config, 0),
        "room_bytes": gpu_memory,
        "host_room_bytes": budget.host,
        "card": gpu and gpu.name,
        "cuda_context_bytes": available.CONTEXT_BYTES,
    }
    try:
        placed = placement.fit(model, config, budget)
        if gpu and gpu.free is None:
            placement.check_one_pool(placed, gpu_memory, "with unified memory")
    except BadInput as refusal:
        if as_json:
            print_json(document | {"fits": False, "error": str(refusal), "exit_code": refusal.exit_code})
        raise
    if expert_cache and placed.notice:
        notice(placed.notice)
    document |= _placed(placed)
    if as_json:
        print_json(document)
    else:
        click.echo("\n".join([printable(f"{model.path.name}, {placement.describe(config)}"), "", *_lines(document)]))


def _find_gpu(device: str) -> driver.Gpu | None:
    index = gpu_index(device)
    gpu = None if index is None else driver.query_gpu(index)
    if gpu is None and device.startswith("cuda"):
        raise Absent(f"NVIDIA's driver lists no GPU {device}: give --gpu-memory to plan without one")
    return gpu


def _placed(placed: Placement) -> dict[str, Any]:
    gpu = placed.plan.items() | {"graphs": placement.GRAPH_BYTES, "rounding": placement.ROUNDING_BYTES}
    return {
        "fits": True,
        "n_cpu_moe": placed.config.n_cpu_moe,
        "cached_experts": placed.config.cached_experts,
        "chunk": placed.config.prefill_rows,
        "card_bytes": placement.gpu_need(placed.plan),
        "host_bytes": placed.plan.host_bytes,
        "card_items": gpu,
        "host_items": {item: size for item, size in placed.plan.items(host=True).items() if size},
    }


def _lines(plan: dict[str, Any]) -> list[str]:
    rows = []
    for item, size in plan["card_items"].items():
        if item == "expert_cache" and not size:
            continue
        each = format_size(size // plan["parallel"]) if item in SLOT_ITEMS else ""
        host = plan["host_items"].get(item)
        rows.append([ITEM_TITLES[item], format_size(size), format_size(host) if host else "", each])
    rows.append(["total", format_size(plan["card_bytes"]), format_size(plan["host_bytes"]), ""])
    gpu_budget, host_budget = plan["room_bytes"], plan["host_room_bytes"]
    source = f", free on {plan['card']} less the context" if plan["card"] else ""
    given = "no GPU; give --gpu-memory to plan for one" if gpu_budget is None else format_size(gpu_budget) + source
    facts = {
        "placement": f"--n-cpu-moe {plan['n_cpu_moe']}, and prefill takes {plan['chunk']:,} rows at a time",
        "GPU floor": exact_size(plan["floor_bytes"]),
        "no offload from": exact_size(plan["resident_bytes"]),
        "GPU budget": given,
        "CUDA context": f"allow {format_size(plan['cuda_context_bytes'])} besides the budget",
        "host floor": exact_size(plan["host_floor_bytes"]) + (" at this GPU budget" if gpu_budget else ""),
        "host budget": "unknown" if host_budget is None else format_size(host_budget),
    }
    items = table(["Item", "GPU", "Host", "Each slot"], rows)
    return [*items, "", *(printable(f"{name:<17}{text}") for name, text in facts.items())]
