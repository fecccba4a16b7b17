"""Token embedding: rows of a packed matrix, decoded."""

import triton
import triton.language as tl
from torch import Tensor

from tapgate.kernels.formats.fields import lanes
from tapgate.kernels.formats.packed import Packed
from tapgate.kernels.runtime.launch import INTERPRETED, cdiv, launch, pow2
from tapgate.kernels.runtime.ptx import pdl_wait


@triton.jit(do_not_specialize=["count"])
def embed_kernel(
    words: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    DECODE: tl.constexpr,
    ROW_WORDS: tl.constexpr,
    UNITS: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), count - 1)[:, None, None]
    unit = tl.minimum(tl.program_id(1) * SPAN + tl.arange(0, SPAN), UNITS - 1)[None, :, None]
    weights, factor = DECODE(words + tl.load(tokens + row).to(tl.int64) * ROW_WORDS, table, unit, UNITS)
    first = out + (row * UNITS + unit) * 32 + lanes() * 8
    for p in tl.static_range(8):
        tl.store(first + p, weights[p] * factor)


def embed(matrix: Packed, tokens: Tensor, out: Tensor) -> None:
    """out[i] = matrix[tokens[i]]."""
    count = len(out)
    rows = pow2(min(count, 64)) if INTERPRETED else 1
    span = min(32, cdiv(pow2(matrix.units), 2))  # a narrow model's row takes several programs, as a wide one's does
    grid = (cdiv(count, rows), cdiv(matrix.units, span))
    launch(
        embed_kernel, grid, matrix.words, matrix.table, tokens, out, count,
        DECODE=matrix.decode, ROW_WORDS=matrix.row_words, UNITS=matrix.units, ROWS=rows, SPAN=span, num_warps=1,
    )  # fmt: skip
