"""Every buffer that an engine allocates, worked out from the header alone. No torch."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tapgate.kernels.formats.layouts import LAYOUTS, UNIT
from tapgate.model.engine.config import EngineConfig
from tapgate.model.engine.runnable import check_config
from tapgate.model.engine.weight_groups import ROUTED, Part, block_part, draft_part, outer_part
from tapgate.model.errors import BadInput
from tapgate.model.file import ModelFile
from tapgate.model.memory.buffers import ITEMS, Buffer
from tapgate.model.memory.scratch_plan import sampling_buffers, scratch_buffers
from tapgate.model.spec import Spec

ALIGNMENT = 256


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class Plan:
    """`loaded` is filled from the file; `working` is allocated after it."""

    loaded: tuple[Buffer, ...]
    working: tuple[Buffer, ...]

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.loaded + self.working

    def items(self, host: bool = False) -> dict[str, int]:
        """Bytes of each item on the GPU, or on the host."""
        sizes = dict.fromkeys(ITEMS, 0)
        for buffer in self.buffers:
            if buffer.host == host:
                sizes[buffer.item] += aligned(buffer.nbytes)
        return sizes

    @property
    def gpu_bytes(self) -> int:
        return sum(self.items().values())

    @property
    def host_bytes(self) -> int:
        return sum(self.items(host=True).values())


def _part_buffers(model: ModelFile, part: Part, item: str, offload: bool = False) -> Iterator[Buffer]:
    for role, segments in part.stacks.items():
        for segment in segments:
            if segment.columns % UNIT:
                raise BadInput(f"{segment.names[0]} is {segment.columns} wide; the kernels need a multiple of {UNIT}")
            yield Buffer(segment.key, item, "int32", segment.shape, host=offload and role in ROUTED)
            if words := LAYOUTS[segment.type].table_words:
                yield Buffer(f"codebook.{segment.type}", item, "int32", (words,))
    for name in part.vectors.values():
        yield Buffer(name, item, "float32", (math.prod(model.tensors[name].shape),))


def weight_buffers(model: ModelFile, config: EngineConfig) -> Iterator[Buffer]:
    layers = model.spec.layers
    yield Buffer("rope.inv_freq_cycles", "weights", "float64", (model.spec.rope_dims // 2,))
    yield from _part_buffers(model, outer_part(model), "weights")
    for index in range(layers):
        yield from _part_buffers(model, block_part(model, index), "weights", index < config.n_cpu_moe)
    if config.with_draft:
        yield from _part_buffers(model, draft_part(model), "draft")
        yield from _part_buffers(model, block_part(model, layers), "draft", layers < config.n_cpu_moe)


def cache_buffers(spec: Spec, config: EngineConfig) -> Iterator[Buffer]:
    """A `.saved` buffer directly follows its namesake, and the two are used as one ring."""
    slots, deltas = config.slots, sum(spec.recurrent)
    state = (spec.value_heads, spec.delta_dim, spec.delta_dim)
    yield Buffer("lengths", "scratch", "int32", (slots,))
    yield Buffer("carry", "scratch", "float32", (slots, spec.width))
    yield Buffer(
        "kv", "kv_cache", "float16", (spec.layers - deltas, 2, slots, spec.kv_heads, config.ctx, spec.head_dim)
    )
    yield Buffer("state", "recurrent_state", "float32", (deltas, slots, 1, *state))
    yield Buffer("state.saved", "rollback", "float32", (deltas, slots, config.depth, *state))
    yield Buffer("conv", "recurrent_state", "float32", (deltas, slots, spec.conv_width, spec.conv_channels))
    yield Buffer("conv.saved", "rollback", "float32", (deltas, slots, config.depth, spec.conv_channels))
    if config.with_draft:
        yield Buffer("draft.kv", "draft", "float16", (2, slots, spec.kv_heads, config.ctx, spec.head_dim))


def expert_blocks(model: ModelFile, config: EngineConfig) -> int:
    """How many blocks have routed experts to offload. The draft's is the last."""
    return model.spec.layers + config.with_draft if model.spec.experts else 0


def expert_cache_buffers(model: ModelFile, config: EngineConfig) -> Iterator[Buffer]:
    """Blocks differ in their types, so an entry is sized for the largest gate, up and down among those on the host."""
    entries, experts = config.cached_experts, model.spec.experts
    if not entries:
        return
    parts = [block_part(model, index) for index in range(min(config.n_cpu_moe, expert_blocks(model, config)))]
    if not parts or entries < experts:
        raise BadInput(f"an expert cache needs experts on the host, and at least {experts} entries, not {entries}")
    shapes: dict[str, tuple[int, ...]] = {
        role: (entries, max(math.prod(part.stacks[role][0].shape) for part in parts) // experts) for role in ROUTED
    }
    shapes |= {"entry_of": (len(parts), experts), "owners": (entries,), "ages": (entries,), "missing": (1 + experts,)}
    yield from (Buffer(f"cache.{name}", "expert_cache", "int32", shape) for name, shape in shapes.items())
    yield Buffer("cache.counts", "expert_cache", "int64", (3,))


def _distinct(buffers: Iterable[Buffer]) -> tuple[Buffer, ...]:
    """A shared tensor is charged to its first user."""
    first: dict[str, Buffer] = {}
    for buffer in buffers:
        first.setdefault(buffer.name, buffer)
    return tuple(first.values())


def make_plan(model: ModelFile, config: EngineConfig) -> Plan:
    check_config(model, config)
    spec = model.spec
    working = (*cache_buffers(spec, config), *scratch_buffers(spec, config), *sampling_buffers(spec, config))
    return Plan(_distinct(weight_buffers(model, config)), (*working, *expert_cache_buffers(model, config)))
