"""GEMM for prefill: float16 tensor-core operands and float32 sums. Weights are decoded a tile at a time."""

import triton
import triton.language as tl
from torch import Tensor

from tapgate.kernels.formats.fields import Weights
from tapgate.kernels.formats.packed import Packed
from tapgate.kernels.linear.operand import Operand
from tapgate.kernels.moe.routing import Groups
from tapgate.kernels.runtime import tiles
from tapgate.kernels.runtime.launch import INTERPRETED, cdiv, has_large_smem, inline, launch, pow2

OUTPUTS, STEP_UNITS, WARPS, STAGES = 128, 2, 8, 3  # a tile on a GPU


@inline
def _in_order(decoded: Weights) -> tl.tensor:
    """A decoder's eight tensors as one, [rows, units, 4, 2, 2, 2], whose flat order is the weights' own."""
    w, factor = decoded
    even = tl.join(tl.join(w[0], w[4]), tl.join(w[2], w[6]))
    odd = tl.join(tl.join(w[1], w[5]), tl.join(w[3], w[7]))
    return tl.join(even, odd) * factor


@triton.jit(do_not_specialize=["count"])
def matmul_kernel(
    words: tl.tensor,
    table: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    pairs: tl.tensor,
    sizes: tl.tensor,
    entry_of: tl.tensor,
    count: tl.tensor,
    DECODE: tl.constexpr,
    ROW_WORDS: tl.constexpr,
    UNITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_SPAN: tl.constexpr,
    EXPERT_WORDS: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """With `pairs`, a tile holds rows of one expert; the grid is sized for the most tiles that there can be."""
    block, tile = tl.program_id(0), tl.program_id(1)
    if pairs is None:
        first, end = tile * ROWS, count
    else:
        expert = tl.arange(0, EXPERT_SPAN)
        size = tl.load(sizes + expert, mask=expert < EXPERTS, other=0)
        tiles_of = (size + (ROWS - 1)) // ROWS
        before = tl.cumsum(tiles_of, axis=0) <= tile
        mine = tl.sum(before.to(tl.int32), axis=0)
        first = tl.sum(tl.where(before, size - tiles_of * ROWS, 0), axis=0) + tile * ROWS
        end = tl.sum(tl.where(expert <= mine, size, 0), axis=0)
        if entry_of is not None:
            mine = tl.load(entry_of + tl.minimum(mine, EXPERTS - 1))
        words += mine.to(tl.int64) * EXPERT_WORDS
    if first < end:
        place = first + tl.arange(0, ROWS)
        row = tl.minimum(place, end - 1)
        if pairs is not None:
            row = tl.load(pairs + row)
        source = row // PAIRS_PER_INPUT
        output = block * BLOCK + tl.arange(0, BLOCK)
        packed = (words + tl.minimum(output, OUTPUTS - 1) * ROW_WORDS)[:, None, None]
        inputs = values + source[:, None] * (32 * UNITS) + tl.arange(0, 32 * STEP)[None, :]
        total = tl.zeros((BLOCK, ROWS), tl.float32)
        for start in range(0, UNITS, STEP):
            unit = tl.minimum(start + tl.arange(0, STEP), UNITS - 1)[None, :, None]
            weights = tl.reshape(_in_order(DECODE(packed, table, unit, UNITS)).to(tl.float16), (BLOCK, 32 * STEP))
            total = tl.dot(weights, tl.trans(tl.load(inputs + start * 32)), total)
        total *= tl.load(scales + source)[None, :]
        inside = (place < end)[None, :] & (output < OUTPUTS)[:, None]
        tl.store(out + row[None, :].to(tl.int64) * out_stride + output[:, None], total, mask=inside)


def matmul(matrix: Packed, x: Operand, out: Tensor, groups: Groups | None = None) -> None:
    """out = x times the matrix. With `groups`, `out` has a row for each pair, and `x` one for each pair or row."""
    count, outputs = out.shape
    experts = matrix.rows // outputs
    step = matrix.units & -matrix.units  # the largest power of two that divides a row
    block, step = (512, min(step, 16)) if INTERPRETED else (OUTPUTS, min(step, STEP_UNITS))
    if matrix.type == "F32" and not INTERPRETED:  # a longer step would not fit in a small GPU's shared memory
        step = 1
    rows = tiles.EXPERT_ROWS if groups else tiles.MATMUL_ROWS // (1 if has_large_smem() else 2)
    row_tiles = cdiv(count, rows) + min(experts, count) - 1
    launch(
        matmul_kernel, (cdiv(outputs, block), row_tiles), matrix.source, matrix.table, x.values, x.scales,
        out, out.stride(0), groups and groups.pairs, groups and groups.sizes, matrix.entry_of, count,
        DECODE=matrix.decode, ROW_WORDS=matrix.row_words, UNITS=matrix.units, OUTPUTS=outputs,
        EXPERTS=experts, EXPERT_SPAN=pow2(experts), EXPERT_WORDS=matrix.expert_words(experts),
        PAIRS_PER_INPUT=count // len(x.values), ROWS=rows, BLOCK=block, STEP=step, num_warps=WARPS, num_stages=STAGES,
        moved=matrix.nbytes // experts * min(experts, count) + x.values.nbytes + 4 * out.numel(),
    )  # fmt: skip
