"""GEMM for prefill: float16 tensor-core operands and float32 sums. Weights are decoded in registers."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tapgate.kernels.formats.fields import Weights
from tapgate.kernels.formats.packed import Packed
from tapgate.kernels.linear.operand import Operand, step_columns
from tapgate.kernels.runtime import tiles
from tapgate.kernels.runtime.launch import INTERPRETED, cdiv, has_large_smem, inline, launch, pow2

LEAST_ROWS = 16 if INTERPRETED else 32  # of an expert's tile


@dataclass(frozen=True)
class Groups:
    """The (row, rank) pairs of a prefill chunk, numbered `row * used + rank` and sorted by expert."""

    pairs: Tensor  # int32 [rows * used]
    sizes: Tensor  # int32 [experts]


class Tile(NamedTuple):
    outputs: int
    rows: int
    warps: int
    stages: int

    def heights(self, routed: bool) -> tuple[int, ...]:
        """Experts get uneven shares of a chunk, so each of their tiles takes the least height that holds its rows."""
        least = LEAST_ROWS if routed else self.rows
        return tuple(least << doublings for doublings in range((self.rows // least).bit_length()))


def tile_for(matrix: Packed) -> Tile:
    """More rows spread the cost of decoding, as far as shared memory allows."""
    rows = tiles.MATMUL_ROWS
    if INTERPRETED:
        return Tile(512, rows, 1, 1)
    if matrix.bits_per_weight >= 16:
        return Tile(64, 128, 4, 3) if has_large_smem() else Tile(64, 64, 4, 2)
    return Tile(128, rows, 8, 3) if has_large_smem() else Tile(128, rows // 2, 8, 2)


@inline
def _cell_outputs(BLOCK: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """A cell is one unit of one output. A tensor core wants outputs i and i + 8 of each 16 from the same thread."""
    index = tl.arange(0, BLOCK * STEP) // STEP
    return index % (BLOCK // 2) // 8 * 16 + index // (BLOCK // 2) * 8 + index % 8


@inline
def _as_tile(decoded: Weights, BLOCK: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Decoded cells as float16 [outputs, columns in pair order]. On sm_90 no weight leaves its thread."""
    w, factor = decoded
    even = tl.join(tl.join(w[0], w[4]), tl.join(w[2], w[6]))
    odd = tl.join(tl.join(w[1], w[5]), tl.join(w[3], w[7]))
    cells = tl.reshape((tl.join(even, odd) * factor).to(tl.float16), (2, BLOCK // 16, 8, STEP, 16, 2))
    return tl.reshape(tl.permute(cells, (1, 0, 2, 4, 3, 5)), (BLOCK, 32 * STEP))


@inline
def _multiply_tile(
    memory: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    DECODE: tl.constexpr,
    ROW_WORDS: tl.constexpr,
    UNITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """This program's block of outputs, for `ROWS` rows or pairs from `first`. Those from `end` on are left out."""
    words, table, values, scales, out, out_stride, pairs = memory
    block = tl.program_id(0)
    place = first + tl.arange(0, ROWS)
    row = tl.minimum(place, end - 1)
    if pairs is not None:
        row = tl.load(pairs + row)
    source = row // PAIRS_PER_INPUT
    inputs = values + (place if pairs is None else source)[:, None] * (32 * UNITS) + tl.arange(0, 32 * STEP)
    packed = words + tl.minimum(block * BLOCK + _cell_outputs(BLOCK, STEP), OUTPUTS - 1) * ROW_WORDS
    unit = tl.arange(0, BLOCK * STEP) % STEP
    live, scale = place < end, tl.load(scales + source)
    total = tl.zeros((BLOCK, ROWS), tl.float32)
    for start in range(0, UNITS, STEP):
        weights = _as_tile(DECODE(packed[None, :, None], table, start + unit[None, :, None], UNITS), BLOCK, STEP)
        total = tl.dot(weights, tl.trans(tl.load(inputs + start * 32, mask=live[:, None], other=0.0)), total)
    output = block * BLOCK + tl.arange(0, BLOCK)[:, None]
    inside = live[None, :] & (output < OUTPUTS)
    tl.store(out + row[None, :].to(tl.int64) * out_stride + output, total * scale[None, :], mask=inside)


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
    HEIGHTS: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """With `pairs`, a tile holds rows of one expert; the grid is sized for the most tiles that there can be."""
    ROWS: tl.constexpr = HEIGHTS[len(HEIGHTS) - 1]
    tile = tl.program_id(1)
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
    memory, rows = (words, table, values, scales, out, out_stride, pairs), tl.minimum(end - first, ROWS)
    for i in tl.static_range(len(HEIGHTS)):
        if (rows > (HEIGHTS[i - 1] if i else 0)) & (rows <= HEIGHTS[i]):
            _multiply_tile(
                memory, first, end, DECODE, ROW_WORDS, UNITS, OUTPUTS, PAIRS_PER_INPUT, HEIGHTS[i], BLOCK, STEP
            )


def matmul(matrix: Packed, x: Operand, out: Tensor, groups: Groups | None = None) -> None:
    """out = x times the matrix. With `groups`, `out` has a row for each pair, and `x` one for each pair or row."""
    count, outputs = out.shape
    experts, tile = matrix.rows // outputs, tile_for(matrix)
    row_tiles = cdiv(count, tile.rows) + min(experts, count) - 1
    launch(
        matmul_kernel, (cdiv(outputs, tile.outputs), row_tiles), matrix.source, matrix.table, x.values, x.scales,
        out, out.stride(0), groups and groups.pairs, groups and groups.sizes, matrix.entry_of, count,
        DECODE=matrix.decode, ROW_WORDS=matrix.row_words, UNITS=matrix.units, OUTPUTS=outputs,
        EXPERTS=experts, EXPERT_SPAN=pow2(experts), EXPERT_WORDS=matrix.expert_words(experts),
        PAIRS_PER_INPUT=count // len(x.values), HEIGHTS=tile.heights(routed=groups is not None), BLOCK=tile.outputs,
        STEP=step_columns(matrix.columns) // 32, num_warps=tile.warps, num_stages=tile.stages,
        moved=matrix.nbytes // experts * min(experts, count) + x.values.nbytes + 4 * out.numel(),
    )  # fmt: skip
