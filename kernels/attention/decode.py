"""Attention for decode rows, split over the cache. A row's splits depend on its own position alone."""

import triton
import triton.language as tl
from torch import Tensor

from tapgate.kernels.attention.rope_and_cache import AttentionLayer, AttentionRows
from tapgate.kernels.batch import Batch
from tapgate.kernels.linear.operand import half_scale, plane_order
from tapgate.kernels.pointwise.gating import output_gate
from tapgate.kernels.runtime import tiles
from tapgate.kernels.runtime.launch import INTERPRETED, cdiv, has_large_smem, inline, launch, pow2
from tapgate.kernels.runtime.ptx import bound, pdl_wait

MASS_SCALE = tl.constexpr(2.0**14)  # lifts small probabilities out of float16's subnormals


@inline
def _split_rows(position: tl.tensor, SPLITS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    return (position // (SPLITS * BLOCK) + 1) * BLOCK


@inline
def _two_halves(x: tl.tensor) -> tl.tuple:
    """Two float16 parts whose sum keeps 22 bits, so that tensor cores give float32's accuracy."""
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit(do_not_specialize=["capacity"])
def attention_splits_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    capacity: tl.tensor,
    scale: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    sums: tl.tensor,
    stats: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_SPAN: tl.constexpr,
    DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one split for the query heads that share a KV head."""
    pdl_wait(PDL)
    row, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    position = tl.minimum(tl.load(positions + row), capacity - 1)
    span = _split_rows(position, SPLITS, BLOCK)
    end = tl.minimum((split + 1) * span, position + 1)
    if split * span < end:
        member, index = tl.arange(0, GROUP_SPAN)[:, None], tl.arange(0, DIM)[None, :]
        head = (row * KV_HEADS + kv_head) * GROUP + member
        q = tl.load(queries + head * DIM + index, mask=member < GROUP, other=0.0)
        unscale, rescale = half_scale(q)
        q_high, q_low = _two_halves(q * rescale)
        cache = (tl.load(slots + row).to(tl.int64) * KV_HEADS + kv_head) * capacity * DIM
        top = tl.full((GROUP_SPAN, 1), -float("inf"), tl.float32)
        mass = tl.zeros((GROUP_SPAN, 1), tl.float32)
        total = tl.zeros((GROUP_SPAN, DIM), tl.float32)
        for start in range(bound(split * span), bound(end), BLOCK):
            at = start + tl.arange(0, BLOCK)
            cell, seen = cache + at[:, None] * DIM + index, (at < end)[:, None]
            k, v = tl.trans(tl.load(keys + cell, mask=seen, other=0.0)), tl.load(values + cell, mask=seen, other=0.0)
            scores = tl.dot(q_high, k, tl.dot(q_low, k)) * (unscale * scale)
            scores = tl.where((at < end)[None, :], scores, -float("inf"))
            new_top = tl.maximum(top, tl.max(scores, axis=1, keep_dims=True))
            p, fade = tl.exp(scores - new_top) * MASS_SCALE, tl.exp(top - new_top)
            p_high, p_low = _two_halves(p)
            total = tl.fma(total, fade, tl.dot(p_high, v, tl.dot(p_low, v)))
            mass, top = mass * fade + tl.sum(p, axis=1, keep_dims=True), new_top
        part = head * SPLITS + split
        tl.store(sums + part * DIM + index, total, mask=member < GROUP)
        tl.store(stats + 2 * part, top, mask=member < GROUP)
        tl.store(stats + 2 * part + 1, mass, mask=member < GROUP)


@triton.jit(do_not_specialize=["capacity"])
def attention_merge_kernel(
    sums: tl.tensor,
    stats: tl.tensor,
    capacity: tl.tensor,
    positions: tl.tensor,
    q_and_gate: tl.tensor,
    stride: tl.tensor,
    output: tl.tensor,
    gated: tl.tensor,
    operand: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row, first = tl.program_id(0), tl.program_id(1) * SPAN
    column, split = first + tl.arange(0, SPAN), tl.arange(0, SPLITS)[:, None]
    position = tl.minimum(tl.load(positions + row), capacity - 1)
    live = split * _split_rows(position, SPLITS, BLOCK) <= position
    part = (row * HEADS + first // DIM) * SPLITS + split
    top = tl.load(stats + 2 * part, mask=live, other=-float("inf"))
    mass = tl.load(stats + 2 * part + 1, mask=live, other=0.0)
    total = tl.load(sums + part * DIM + column[None, :] % DIM, mask=live, other=0.0)
    gate = output_gate(q_and_gate + row * stride, column, column >= 0, DIM)
    fade = tl.exp(top - tl.max(top, axis=0, keep_dims=True))
    merged = tl.sum(total * fade, axis=0) / tl.sum(mass * fade, axis=0)
    tl.store(operand + row * (HEADS * DIM) + plane_order(column, HEADS * DIM), merged * gate)
    tl.store(output + row * (HEADS * DIM) + column, merged)
    tl.store(gated + row * (HEADS * DIM) + column, merged * gate)


def attention_decode(
    layer: AttentionLayer, batch: Batch, rows: AttentionRows, sums: Tensor, stats: Tensor, operand: Tensor
) -> None:
    """Attention and its output gate. For each row, head and split, `sums` holds `dim` values and `stats` two."""
    columns = rows.q.shape[1]
    heads, splits = columns // layer.dim, {"DIM": layer.dim, "SPLITS": tiles.SPLITS, "BLOCK": tiles.KEY_ROWS}
    group = heads // layer.kv_heads
    launch(
        attention_splits_kernel, (batch.count, layer.kv_heads, tiles.SPLITS), rows.q, layer.keys, layer.values,
        layer.capacity, layer.scale, batch.slots, batch.positions, sums, stats,
        KV_HEADS=layer.kv_heads, GROUP=group, GROUP_SPAN=max(pow2(group), 16), **splits,
        num_warps=4, num_stages=3 if has_large_smem() else 2,
    )  # fmt: skip
    span = layer.dim if INTERPRETED else min(layer.dim, 32)
    launch(
        attention_merge_kernel, (batch.count, cdiv(columns, span)), sums, stats, layer.capacity, batch.positions,
        rows.q_and_gate, rows.q_and_gate.stride(0), rows.output, rows.gated, operand, HEADS=heads, **splits, SPAN=span,
    )  # fmt: skip
