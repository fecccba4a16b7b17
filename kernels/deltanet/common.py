"""Gated DeltaNet's weights and buffers, and the steps that its kernels are built from."""

from dataclasses import dataclass

import triton.language as tl
from torch import Tensor

from tapgate.kernels.pointwise.math import sigmoid, silu, softplus
from tapgate.kernels.runtime.launch import inline
from tapgate.kernels.runtime.ptx import spread


@dataclass(frozen=True)
class DeltaLayer:
    """A layer's small weights and its state.

    Both kinds of state are rings indexed by position, so rolling back is only a matter of a slot's length.
    """

    conv: Tensor  # [conv width, channels], oldest first; the channels are q, k, v
    dt: Tensor  # [value heads]
    a: Tensor  # [value heads]
    gain: Tensor  # [dim]
    eps: float
    states: Tensor  # [slots, ring, value heads, k, v]: the state after position p is at p % ring
    history: Tensor  # [slots, ring, channels]: the conv's input at position p is at p % ring
    grouped: bool = False  # value heads are grouped by key head, not tiled over the key heads

    @property
    def dim(self) -> int:
        return len(self.gain)

    @property
    def value_heads(self) -> int:
        return len(self.a)

    @property
    def key_heads(self) -> int:
        return (self.conv.shape[1] // self.dim - self.value_heads) // 2

    @property
    def adjacent(self) -> int:
        return self.value_heads // self.key_heads if self.grouped else 1

    @property
    def constants(self) -> dict[str, int]:
        return {"KEY_HEADS": self.key_heads, "VALUE_HEADS": self.value_heads, "DIM": self.dim}


@dataclass(frozen=True)
class DeltaRows:
    """What a delta layer computes, a row for each row of the pass."""

    projected: Tensor  # strided [rows, q k v z beta alpha]
    convolved: Tensor  # [rows, channels], after SiLU
    unit: Tensor  # [rows, q k], after the L2 norm
    gates: Tensor  # [rows, 2 * value heads]: sigmoid(beta), then the log of the decay
    output: Tensor  # [rows, value heads * dim]
    gated: Tensor  # as output, after the gated norm

    @property
    def z_columns(self) -> slice:
        """Of `projected`, after q, k and v and before beta and alpha."""
        start = self.convolved.shape[1]
        return slice(start, start + self.output.shape[1])

    @property
    def z(self) -> Tensor:
        return self.projected[:, self.z_columns]


@inline
def key_head_of(value_head: tl.tensor, KEY_HEADS: tl.constexpr, ADJACENT: tl.constexpr) -> tl.tensor:
    """`ADJACENT` neighbours share a key head: 1 if value heads are tiled, and the whole group if they are grouped."""
    return value_head // ADJACENT % KEY_HEADS


@inline
def l2_normalize(x: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return x * (1.0 / tl.sqrt(tl.sum(x * x, axis=-1, keep_dims=True) + eps))


@inline
def conv_weights(conv: tl.tensor, channel: tl.tensor, CONV_WIDTH: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tuple:
    weights: tl.tuple = ()
    for i in tl.static_range(CONV_WIDTH):
        weights += (tl.load(conv + i * CHANNELS + channel),)
    return weights


@inline
def conv_window(
    current: tl.tensor,
    stride: tl.tensor,
    history: tl.tensor,
    ring: tl.tensor,
    start: tl.tensor,
    offset: tl.tensor,
    channel: tl.tensor,
    CONV_WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tuple:
    """The conv's inputs, oldest first, for the rows at `current`. They lie `offset` past a run's first position."""
    position = spread(start, channel) + offset
    window: tl.tuple = ()
    for i in tl.static_range(CONV_WIDTH):
        back = CONV_WIDTH - 1 - i
        stored = history + (tl.maximum(start + offset - back, 0) % ring) * CHANNELS
        source = tl.where(offset >= back, current - back * stride, stored)
        window += (tl.load(source + channel, mask=position >= back, other=0.0),)
    return window


@inline
def convolve(window: tl.tuple, weights: tl.tuple) -> tl.tensor:
    """The causal conv and SiLU of a window of inputs, oldest first."""
    total = window[0] * weights[0]
    for i in tl.static_range(1, len(weights)):
        total += window[i] * weights[i]
    return silu(total)


@inline
def delta_gates(beta: tl.tensor, alpha: tl.tensor, dt: tl.tensor, a: tl.tensor) -> tl.tuple:
    """The write strength, and the log of the decay."""
    return sigmoid(beta), softplus(alpha + dt) * a


@inline
def delta_step(
    state: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    strength: tl.tensor,
    log_decay: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tuple:
    """One token. The state is [heads, k, v], q and k [heads, k, 1], v [heads, 1, v], and the gates [heads, 1, 1]."""
    state *= tl.exp(log_decay)
    state += k * (strength * (v - tl.sum(state * k, axis=1, keep_dims=True)))
    return state, tl.sum(state * q, axis=1, keep_dims=True) * (DIM**-0.5)
