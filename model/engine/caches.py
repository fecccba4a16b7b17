"""What a slot remembers. Everything is indexed by position, so a slot's length alone says what is committed."""

from collections.abc import Mapping

from torch import Tensor

from tapgate.kernels.moe.cache import ExpertCache
from tapgate.model.engine.weight_groups import ROUTED
from tapgate.model.spec import Spec


def _ring(buffers: Mapping[str, Tensor], name: str) -> Tensor:
    """A buffer and the saved copies that follow it in memory, as one tensor [layers, slots, ring, ...]."""
    current, saved = buffers[name], buffers[f"{name}.saved"]
    shape = (*current.shape[:2], current.shape[2] + saved.shape[2], *current.shape[3:])
    return current.as_strided((current.numel() + saved.numel(),), (1,)).view(shape)


def _expert_cache(buffers: Mapping[str, Tensor]) -> ExpertCache:
    tables = (buffers[f"cache.{name}"] for name in ("entry_of", "owners", "ages", "missing", "counts"))
    return ExpertCache(tuple(buffers[f"cache.{role}"] for role in ROUTED), *tables)


class Caches:
    """Tensors by layer index; the draft's is `spec.layers`."""

    def __init__(self, spec: Spec, buffers: Mapping[str, Tensor]) -> None:
        deltas = [index for index, recurrent in enumerate(spec.recurrent) if recurrent]
        others = [index for index, recurrent in enumerate(spec.recurrent) if not recurrent]
        self.lengths = buffers["lengths"]  # int32 [slots]
        self.carry = buffers["carry"]  # [slots, width]: the trunk's hidden row at length - 1
        self.state = dict(zip(deltas, _ring(buffers, "state"), strict=True))  # [slots, ring, heads, k, v]
        self.conv = dict(zip(deltas, _ring(buffers, "conv"), strict=True))  # [slots, ring, channels]
        pairs = dict(zip(others, buffers["kv"], strict=True))
        if "draft.kv" in buffers:
            pairs[spec.layers] = buffers["draft.kv"]
        self.keys = {index: pair[0] for index, pair in pairs.items()}  # [slots, kv heads, positions, dim]
        self.values = {index: pair[1] for index, pair in pairs.items()}
        self.experts = _expert_cache(buffers) if "cache.owners" in buffers else None  # all slots share it

    def state_at(self, slot: int, position: int) -> dict[int, Tensor]:
        """Views of each delta layer's state after `position`. A ring holds the last depth + 1 positions."""
        return {layer: ring[slot, position % ring.shape[1]] for layer, ring in self.state.items()}

    def conv_at(self, slot: int, position: int) -> dict[int, Tensor]:
        """Views of each delta layer's conv input at `position`."""
        return {layer: ring[slot, position % ring.shape[1]] for layer, ring in self.conv.items()}

    def fill(self, slot: int, value: float) -> None:
        """Overwrite all that a slot remembers, but for its length."""
        for by_layer in (self.state, self.conv, self.keys, self.values):
            for tensor in by_layer.values():
                tensor[slot].fill_(value)
        self.carry[slot].fill_(value)
