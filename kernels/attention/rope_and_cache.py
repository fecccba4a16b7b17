"""From the projections to attention's inputs: head norms, RoPE, and the KV cache."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from tapgate.kernels.batch import Batch
from tapgate.kernels.pointwise.math import inverse_rms
from tapgate.kernels.runtime.launch import INTERPRETED, cdiv, inline, launch, pow2
from tapgate.kernels.runtime.ptx import pdl_wait


@dataclass(frozen=True)
class AttentionLayer:
    """A layer's small weights and its cache."""

    q_gain: Tensor  # [dim]
    k_gain: Tensor
    eps: float
    inv_freq_cycles: Tensor  # float64 [rotated / 2]: each pair's rotation for one position, in cycles
    magnitude: float  # of RoPE's cos and sin
    scale: float  # of the scores
    keys: Tensor  # float16 [slots, kv heads, positions, dim]
    values: Tensor

    @property
    def dim(self) -> int:
        return self.keys.shape[3]

    @property
    def kv_heads(self) -> int:
        return self.keys.shape[1]

    @property
    def capacity(self) -> int:
        return self.keys.shape[2]


@dataclass(frozen=True)
class AttentionRows:
    """What an attention layer computes, a row for each row of the pass."""

    q_and_gate: Tensor  # strided [rows, heads * 2 * dim]
    k_and_v: Tensor  # [rows, 2 * kv heads * dim], with the same stride
    q_normed: Tensor  # [rows, heads * dim]
    q: Tensor
    k_normed: Tensor  # [rows, kv heads * dim]
    k: Tensor
    output: Tensor  # as q
    gated: Tensor


@inline
def _norm_and_rotate(
    source: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    inv_freq_cycles: tl.tensor,
    magnitude: tl.tensor,
    position: tl.tensor,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tuple:
    """`source` [n, 1] points at heads. Whole cycles are dropped in float64, so no error grows with position."""
    index = tl.arange(0, DIM)[None, :]
    partner = tl.where(index < PAIRS, index + PAIRS, tl.where(index < 2 * PAIRS, index - PAIRS, index))
    x = tl.load(source + index)
    factor = inverse_rms(tl.sum(x * x, axis=1, keep_dims=True), eps, DIM)
    normed = x * factor * tl.load(gain + index)
    other = tl.load(source + partner) * factor * tl.load(gain + partner)
    cycles = position.to(tl.float64) * tl.load(inv_freq_cycles + index % PAIRS)
    angle = ((cycles - tl.floor(cycles + 0.5)).to(tl.float32)) * 6.283185307179586
    rotated = (normed * tl.cos(angle) + tl.where(index < PAIRS, -other, other) * tl.sin(angle)) * magnitude
    return normed, tl.where(index < 2 * PAIRS, rotated, normed)


@triton.jit(do_not_specialize=["capacity", "count"])
def attention_inputs_kernel(
    q_and_gate: tl.tensor,
    k_and_v: tl.tensor,
    stride: tl.tensor,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    eps: tl.tensor,
    inv_freq_cycles: tl.tensor,
    magnitude: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    q_normed: tl.tensor,
    q_out: tl.tensor,
    k_normed: tl.tensor,
    k_out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    capacity: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes some rows of one head. KV heads come first, so a shorter grid only fills the cache."""
    pdl_wait(PDL)
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), count - 1)[:, None]
    head, index, position = tl.program_id(1), tl.arange(0, DIM)[None, :], tl.load(positions + row)
    if head < KV_HEADS:
        source = k_and_v + row * stride + head * DIM
        cached = ((tl.load(slots + row).to(tl.int64) * KV_HEADS + head) * capacity + position) * DIM + index
        v = tl.load(source + KV_HEADS * DIM + index)
        normed, k = _norm_and_rotate(source, k_gain, eps, inv_freq_cycles, magnitude, position, DIM, PAIRS)
        tl.store(keys + cached, k.to(tl.float16), mask=position < capacity)
        tl.store(values + cached, v.to(tl.float16), mask=position < capacity)
        tl.store(k_normed + (row * KV_HEADS + head) * DIM + index, normed)
        tl.store(k_out + (row * KV_HEADS + head) * DIM + index, k)
    else:
        source = q_and_gate + row * stride + (head - KV_HEADS) * (2 * DIM)
        normed, q = _norm_and_rotate(source, q_gain, eps, inv_freq_cycles, magnitude, position, DIM, PAIRS)
        tl.store(q_out + (row * HEADS + head - KV_HEADS) * DIM + index, q)
        tl.store(q_normed + (row * HEADS + head - KV_HEADS) * DIM + index, normed)


def attention_inputs(layer: AttentionLayer, batch: Batch, rows: AttentionRows, *, fill_kv: bool = False) -> None:
    """Fill the cache and, unless `fill_kv`, the queries."""
    heads = rows.q.shape[1] // layer.dim
    block = min(pow2(batch.count), 64) if INTERPRETED else 1
    launch(
        attention_inputs_kernel, (cdiv(batch.count, block), layer.kv_heads + (0 if fill_kv else heads)),
        rows.q_and_gate, rows.k_and_v, rows.k_and_v.stride(0), layer.q_gain, layer.k_gain, layer.eps,
        layer.inv_freq_cycles, layer.magnitude, batch.slots, batch.positions,
        rows.q_normed, rows.q, rows.k_normed, rows.k, layer.keys, layer.values, layer.capacity, batch.count,
        HEADS=heads, KV_HEADS=layer.kv_heads, DIM=layer.dim, PAIRS=len(layer.inv_freq_cycles), ROWS=block, num_warps=2,
        moved=0 if fill_kv else 3 * rows.q.nbytes,
    )  # fmt: skip
