"""Causal attention for one slot's prefill chunk, with float16 queries and probabilities."""

import triton
import triton.language as tl

from tapgate.kernels.attention.decode import MASS_SCALE
from tapgate.kernels.attention.rope_and_cache import AttentionLayer, AttentionRows
from tapgate.kernels.batch import Batch
from tapgate.kernels.linear.operand import half_scale
from tapgate.kernels.runtime import tiles
from tapgate.kernels.runtime.launch import cdiv, has_large_smem, launch
from tapgate.kernels.runtime.ptx import bound

WARPS, STAGES = 8, 2


@triton.jit(do_not_specialize=["capacity", "count"])
def attention_prefill_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    capacity: tl.tensor,
    scale: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    output: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    head, first = tl.program_id(0), (tl.num_programs(1) - 1 - tl.program_id(1)) * ROWS  # the longest tiles start first
    row, index = tl.minimum(first + tl.arange(0, ROWS), count - 1)[:, None], tl.arange(0, DIM)[None, :]
    position = tl.load(positions) + row
    end = tl.load(positions) + tl.minimum(first + ROWS, count)
    q = tl.load(queries + (row * HEADS + head) * DIM + index)
    unscale, rescale = half_scale(q)
    q = (q * rescale).to(tl.float16)
    cache = (tl.load(slots).to(tl.int64) * KV_HEADS + head // (HEADS // KV_HEADS)) * capacity * DIM
    top = tl.full((ROWS, 1), -float("inf"), tl.float32)
    mass = tl.zeros((ROWS, 1), tl.float32)
    total = tl.zeros((ROWS, DIM), tl.float32)
    for start in range(0, bound(end), BLOCK):
        at = start + tl.arange(0, BLOCK)
        cell, seen = cache + at[:, None] * DIM + index, (at < end)[:, None]
        scores = tl.dot(q, tl.trans(tl.load(keys + cell, mask=seen, other=0.0))) * (unscale * scale)
        scores = tl.where(at[None, :] <= position, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, axis=1, keep_dims=True))
        p, fade = tl.exp(scores - new_top) * MASS_SCALE, tl.exp(top - new_top)
        total = tl.dot(p.to(tl.float16), tl.load(values + cell, mask=seen, other=0.0), total * fade)
        mass, top = mass * fade + tl.sum(p, axis=1, keep_dims=True), new_top
    tl.store(output + (row * HEADS + head) * DIM + index, total / mass)


def attention_prefill(layer: AttentionLayer, batch: Batch, rows: AttentionRows) -> None:
    """Fills `rows.output`, from a cache that already holds this chunk."""
    heads = rows.q.shape[1] // layer.dim
    shrink = 1 if has_large_smem() else 2
    query_rows, key_rows = tiles.QUERY_ROWS // shrink, tiles.KEY_ROWS // shrink
    launch(
        attention_prefill_kernel, (heads, cdiv(batch.count, query_rows)), rows.q, layer.keys, layer.values,
        layer.capacity, layer.scale, batch.slots, batch.positions, rows.output, batch.count,
        HEADS=heads, KV_HEADS=layer.kv_heads, DIM=layer.dim, ROWS=query_rows, BLOCK=key_rows,
        num_warps=WARPS // shrink, num_stages=STAGES, moved=2 * rows.q.nbytes,
    )  # fmt: skip
