"""Loading an engine and decoding with it, while measuring its peak and the tensors that it holds."""

import gc
import os
import random
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, fields, is_dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tapgate.gates.placement.cache_trial import CacheTrial, try_cache
from tapgate.gates.request import Request
from tapgate.model.device import Device
from tapgate.model.engine.config import EngineConfig
from tapgate.model.engine.engine import Engine
from tapgate.model.engine.layers import Block, Experts
from tapgate.model.generate.speculative import DRAFTED, PLAIN, Decoder
from tapgate.model.memory.available import memory_cap
from tapgate.model.memory.placement import GRAPH_BYTES, Placement, describe, gpu_need
from tapgate.model.memory.plan import ALIGNMENT, aligned

GPU_PASSES = (DRAFTED, DRAFTED, PLAIN, PLAIN)  # each kind is captured, and then replayed


@dataclass
class Peak:
    """Bytes above those in use at the start. Both are set when the block ends."""

    requested: int = 0
    reserved: int = 0  # with the allocator's rounding


@contextmanager
def peak_within(limit: int, device: Device) -> Iterator[Peak]:
    """Measure a block. On a GPU the allocator is held to `limit` more bytes, so that a false floor really fails."""
    gc.collect()
    peak = Peak()
    with _on_gpu(peak, limit, device) if device.is_gpu else _on_cpu(peak):
        yield peak


@contextmanager
def _on_gpu(peak: Peak, limit: int, device: Device) -> Iterator[None]:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device.name)
    before = torch.cuda.memory_stats(device.name)
    with memory_cap(before.get("reserved_bytes.all.current", 0) + limit, device):
        yield
    after = torch.cuda.memory_stats(device.name)
    peak.requested, peak.reserved = (
        after[f"{kind}_bytes.all.peak"] - before.get(f"{kind}_bytes.all.current", 0)
        for kind in ("requested", "reserved")
    )


@contextmanager
def _on_cpu(peak: Peak) -> Iterator[None]:
    """The profiler logs each call of the CPU allocator. The interpreter's own arrays, its registers, are numpy's."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints a line at each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as log:
        yield
    assert log.kineto_results is not None
    calls = [event for event in log.kineto_results.events() if event.name() == "[memory]"]
    calls.sort(key=lambda event: event.start_ns())
    peak.requested = peak.reserved = max(accumulate(event.nbytes() for event in calls), default=0)


def _tensors(part: Any) -> Iterator[Tensor]:
    if isinstance(part, Tensor):
        yield part
    elif is_dataclass(part):
        for field in fields(part):
            yield from _tensors(getattr(part, field.name))
    elif isinstance(part, list | tuple):
        for member in part:
            yield from _tensors(member)


@dataclass(frozen=True)
class Holdings:
    """What a loaded engine holds, found by following its layers' own tensors and not the plan's labels."""

    items: Counter[tuple[str, bool]]  # bytes by item, and by whether they are on the host; scratch is left out
    experts: list[int]  # bytes of each block's routed experts, wherever they are
    host: int  # bytes of the allocations on the host


def _is_on_host(tensor: Tensor, engine: Engine) -> bool:
    """With no GPU, its share is the two allocations that hold the head's norm and the activations."""
    if engine.device.is_gpu:
        return not tensor.is_cuda
    own = (engine.ends.gain, engine.buffers["hidden"])
    return all(tensor.untyped_storage().data_ptr() != each.untyped_storage().data_ptr() for each in own)


def _blocks(engine: Engine) -> list[Block]:
    return [*engine.blocks, *([engine.draft.block] if engine.draft else [])]


def _routed(engine: Engine) -> list[Experts]:
    return [block.experts for block in _blocks(engine) if block.experts]


def holdings(engine: Engine) -> Holdings:
    blocks, routed = _blocks(engine), _routed(engine)
    experts = [sum(aligned(matrix.words.nbytes) for matrix in (each.gate, each.up, each.down)) for each in routed]
    storages = [tensor.untyped_storage() for tensor in _tensors(blocks) if _is_on_host(tensor, engine)]
    return Holdings(_items(engine), experts, sum({each.data_ptr(): each.nbytes() for each in storages}.values()))


def _items(engine: Engine) -> Counter[tuple[str, bool]]:
    found: Counter[tuple[str, bool]] = Counter()
    seen: set[int] = set()

    def count(item: str, part: Any) -> None:
        for tensor in _tensors(part):
            if tensor.data_ptr() not in seen:
                seen.add(tensor.data_ptr())
                found[item, _is_on_host(tensor, engine)] += aligned(tensor.nbytes)

    caches, window = engine.caches, engine.spec.conv_width
    for layer, recurrent in enumerate(engine.spec.recurrent):
        if recurrent:
            state, conv = caches.state[layer], caches.conv[layer]
            count("recurrent_state", (state[:, :1], conv[:, :window]))
            count("rollback", (state[:, 1:], conv[:, window:]))
        else:
            count("kv_cache", (caches.keys[layer], caches.values[layer]))
    count("expert_cache", caches.experts)
    count("weights", (engine.ends, engine.blocks))
    count("draft", (engine.draft, [tensor for name, tensor in engine.buffers.items() if name.startswith("draft.")]))
    return found


@dataclass(frozen=True)
class MeasuredRun:
    """One engine's life, from before its load to after its last pass."""

    placed: Placement
    blocks: int
    peak: Peak  # of the GPU's share
    held: Holdings
    outputs: list[bytes]  # slot 0's logits after each pass, of the trunk and of the draft
    cache: CacheTrial | None = None

    @property
    def title(self) -> str:
        return _title(self.placed.config)

    def padding(self, item: str = "scratch") -> int:
        """Of an item's tensors; a cache has two in each block. Scratch, the remainder, may hold it all."""
        buffers, caches = self.placed.plan.buffers, 2 * self.blocks
        if item == "scratch":
            return ALIGNMENT * (len(buffers) + 3 * caches) + GRAPH_BYTES
        return ALIGNMENT * max(sum(buffer.item == item for buffer in buffers), caches)


def _title(config: EngineConfig) -> str:
    return f"{describe(config)} --n-cpu-moe {config.n_cpu_moe}" + " --expert-cache" * bool(config.cached_experts)


def measured_run(request: Request, placed: Placement) -> MeasuredRun:
    """On a GPU the process is held to what the plan says that it needs, which is at most the budget."""
    request.progress(f"placement: running {_title(placed.config)}")
    with (
        peak_within(gpu_need(placed.plan), request.device) as peak,
        closing(Engine(request.model, placed.config, request.device)) as engine,
    ):
        outputs = _exercise(engine, request.seed)
        held = holdings(engine)
        cache = try_cache(_routed(engine), engine.buffers["group_sizes"]) if engine.caches.experts else None
    if not request.device.is_gpu:  # one allocator serves both shares
        peak = Peak(peak.requested - held.host, peak.reserved - held.host)
    return MeasuredRun(placed, request.model.spec.layers + placed.config.with_draft, peak, held, outputs, cache)


def _exercise(engine: Engine, seed: int) -> list[bytes]:
    """A prompt and then passes, as far as the context allows. The interpreter gets one chunk and one pass."""
    config, decoder, on_gpu = engine.config, Decoder(engine), engine.device.is_gpu
    passes = GPU_PASSES if on_gpu else (DRAFTED,)
    length = max(1, min(config.chunk + on_gpu, config.ctx - len(passes) * (config.depth + 1)))
    prompt = random.Random(seed).choices(range(engine.spec.vocab), k=length)
    for slot in reversed(range(config.slots)):
        text = decoder.start(slot, prompt)
    outputs = [_first_row(engine, "logits")]
    for wanted in passes:
        if text.finish:
            break
        kind = wanted if decoder.can_draft(0, config.depth) else PLAIN
        decoder.step(dict.fromkeys(range(config.slots), kind))  # the slots hold one text, so they keep in step
        outputs += [_first_row(engine, name) for name in ["logits", *["draft.logits"] * (kind is DRAFTED)]]
    return outputs


def _first_row(engine: Engine, name: str) -> bytes:
    return engine.buffers[name][0].cpu().numpy().tobytes()
