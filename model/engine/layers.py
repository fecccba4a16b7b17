"""The loaded model: each block's weights, joined to its caches."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tapgate.kernels.attention.rope_and_cache import AttentionLayer
from tapgate.kernels.deltanet.common import DeltaLayer
from tapgate.kernels.formats.packed import Packed
from tapgate.kernels.moe.cache import ExpertCache, fetch
from tapgate.model.engine import rope
from tapgate.model.engine.caches import Caches
from tapgate.model.engine.weight_groups import ROUTED, is_recurrent
from tapgate.model.spec import Spec

Stack = tuple[Packed, ...]


@dataclass(frozen=True)
class Experts:
    gate: Packed
    up: Packed
    down: Packed
    block: int = 0
    cache: ExpertCache | None = None

    def fetched(self, chosen: Tensor, streaming: bool = False) -> "Experts":
        """What the kernels are to read for these choices. With no cache, that is the matrices wherever they are."""
        if self.cache is None:
            return self
        gate, up, down = fetch(self.cache, self.block, (self.gate, self.up, self.down), chosen, streaming)
        return Experts(gate, up, down)


@dataclass(frozen=True)
class Block:
    """A trunk layer, or the draft's."""

    index: int
    mixer_gain: Tensor
    mixer_in: Stack
    mixer: DeltaLayer | AttentionLayer
    mixer_out: Packed
    ffn_gain: Tensor
    ffn_in: Stack  # gate and up of the dense FFN or shared expert, then the routers
    ffn_out: Packed
    experts: Experts | None


@dataclass(frozen=True)
class EmbedAndHead:
    """What comes before the blocks and after them."""

    embedding: Packed
    gain: Tensor
    head: Packed


@dataclass(frozen=True)
class Draft:
    ends: EmbedAndHead
    embedding_gain: Tensor
    hidden_gain: Tensor
    fuse: Packed
    block: Block


def make_ends(part: Mapping[str, Any]) -> EmbedAndHead:
    return EmbedAndHead(part["embedding"][0], part["gain"], part["head"][0])


def make_draft(part: Mapping[str, Any], block: Block) -> Draft:
    return Draft(make_ends(part), part["embedding_gain"], part["hidden_gain"], part["fuse"][0], block)


def make_block(spec: Spec, index: int, part: Mapping[str, Any], caches: Caches, inv_freq_cycles: Tensor) -> Block:
    mixer: DeltaLayer | AttentionLayer
    if is_recurrent(spec, index):
        state = (caches.state[index], caches.conv[index])
        mixer = DeltaLayer(
            part["conv"], part["dt"], part["a"], part["gain"], spec.eps, *state, spec.grouped_value_heads
        )
    else:
        cache = (caches.keys[index], caches.values[index])
        rotation = (inv_freq_cycles, rope.magnitude(spec))
        mixer = AttentionLayer(part["q_gain"], part["k_gain"], spec.eps, *rotation, spec.attention_scale, *cache)
    return Block(
        index=index,
        mixer_gain=part["mixer_gain"],
        mixer_in=part["mixer_in"],
        mixer=mixer,
        mixer_out=part["mixer_out"][0],
        ffn_gain=part["ffn_gain"],
        ffn_in=part["ffn_in"],
        ffn_out=part["ffn_out"][0],
        experts=_make_experts(index, part, caches.experts) if spec.experts else None,
    )


def _make_experts(index: int, part: Mapping[str, Any], cache: ExpertCache | None) -> Experts:
    gate, up, down = (part[role][0] for role in ROUTED)
    return Experts(gate, up, down, index, cache if cache and index < len(cache.entry_of) else None)


def slice_stack(stack: Stack, start: int, stop: int = sys.maxsize) -> Stack:
    """Some of a stack's rows, counted through all its matrices."""
    kept = []
    for matrix in stack:
        if start < matrix.rows and stop > 0:
            kept.append(matrix.slice(max(start, 0), stop))
        start, stop = start - matrix.rows, stop - matrix.rows
    return tuple(kept)
