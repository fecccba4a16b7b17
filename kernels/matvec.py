"""Decode matmuls: a few rows against packed weights."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from tapgate.kernels import tiles
from tapgate.kernels.formats.packed import Packed
from tapgate.kernels.launch import INTERPRETED, cdiv, inline, launch, pow2
from tapgate.kernels.operand import plane_order
from tapgate.kernels.primitives import await_inputs, prefetch
from tapgate.kernels.products import REGISTERS, compile_options, row_products, span_for
from tapgate.kernels.stream import Normed, load_squares, norm_factor, publish

TILE_WORDS = 80  # packed words that a thread holds at once
NORM_SPAN = tl.constexpr(4096 if INTERPRETED else 128)  # channels of the finished norm that one program writes


def outputs_per_program(matrix: Packed) -> int:
    """As many as a thread's registers hold, but few enough to spread a short matrix over the card."""
    if INTERPRETED:
        return min(pow2(matrix.rows), 2**18 // pow2(matrix.units))
    fit = pow2(TILE_WORDS * matrix.units // matrix.row_words + 1) // 2
    return max(1, min(8 if matrix.rows > 1 << 15 else 4, fit, pow2(matrix.rows // 256 + 1) // 2))


def _row_tiles(count: int) -> tuple[int, int]:
    """Tiles in a pass, and rows in each."""
    number = cdiv(count, tiles.DECODE_ROWS)
    return number, cdiv(count, number)


@inline
def _tile_rows(tile: tl.tensor, count: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """A short last tile repeats its last row, which writes the same values twice."""
    rows: tl.tuple = ()
    for r in tl.static_range(ROWS):
        rows += (tl.minimum(tile * ROWS + r, count - 1),)
    return rows


@inline
def _inputs(operand: tl.tensor, rows: tl.tuple, COLUMNS: tl.constexpr) -> tl.tuple:
    inputs: tl.tuple = ()
    for r in tl.static_range(len(rows)):
        inputs += (operand + rows[r] * COLUMNS,)
    return inputs


@inline
def _project_block(
    words: tl.tensor,
    table: tl.tensor,
    gained: tl.tensor,
    squares: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    eps: tl.tensor,
    block: tl.tensor,
    rows: tl.tuple,
    DECODE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROW_WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    SHARES: tl.constexpr,
    SHARE_SPAN: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The weights travel to L2 while the kernel ahead finishes."""
    first = words + block.to(tl.int64) * (BLOCK * ROW_WORDS)
    last = OUTPUTS - 1 - block * BLOCK if OUTPUTS % BLOCK else None
    if last is None:
        prefetch(first, 4 * BLOCK * ROW_WORDS, EARLY)
    await_inputs(EARLY)
    loaded: tl.tuple = ()
    for r in tl.static_range(len(rows)):
        loaded += (load_squares(squares, rows[r], SHARES, SHARE_SPAN),)
    sums = row_products(first, last, table, _inputs(gained, rows, WIDTH), DECODE, ROW_WORDS, BLOCK, WIDTH // 32, SPAN)
    output = block * BLOCK + tl.arange(0, BLOCK)
    for r in tl.static_range(len(rows)):
        y = tl.sum(sums[r], axis=0) * norm_factor(loaded[r], eps, WIDTH)
        tl.store(out + rows[r] * out_stride + output, y, mask=output < OUTPUTS)


@triton.jit(do_not_specialize=["count", "row_tiles"])
def project_kernel(
    a: tl.tensor,
    a_table: tl.tensor,
    b: tl.tensor,
    b_table: tl.tensor,
    gained: tl.tensor,
    squares: tl.tensor,
    normed: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    eps: tl.tensor,
    count: tl.tensor,
    row_tiles: tl.tensor,
    A_DECODE: tl.constexpr,
    A_OUTPUTS: tl.constexpr,
    A_ROW_WORDS: tl.constexpr,
    A_BLOCK: tl.constexpr,
    B_DECODE: tl.constexpr,
    B_OUTPUTS: tl.constexpr,
    B_ROW_WORDS: tl.constexpr,
    B_BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    SHARES: tl.constexpr,
    SHARE_SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Programs take the blocks of `b`, then those of `a`. Any beyond these write the finished norm."""
    A_BLOCKS: tl.constexpr = (A_OUTPUTS + A_BLOCK - 1) // A_BLOCK
    B_BLOCKS: tl.constexpr = (B_OUTPUTS + B_BLOCK - 1) // B_BLOCK
    block = tl.program_id(0) // row_tiles
    rows = _tile_rows(tl.program_id(0) % row_tiles, count, ROWS)
    if block >= A_BLOCKS + B_BLOCKS:
        await_inputs(EARLY)
        channel = (block - (A_BLOCKS + B_BLOCKS)) * NORM_SPAN + tl.arange(0, NORM_SPAN)
        for r in tl.static_range(ROWS):
            x = tl.load(gained + rows[r] * WIDTH + plane_order(channel, WIDTH), mask=channel < WIDTH)
            x *= norm_factor(load_squares(squares, rows[r], SHARES, SHARE_SPAN), eps, WIDTH)
            tl.store(normed + rows[r] * WIDTH + channel, x, mask=channel < WIDTH)
    elif block >= B_BLOCKS:
        _project_block(
            a, a_table, gained, squares, out, out_stride, eps, block - B_BLOCKS, rows,
            A_DECODE, A_OUTPUTS, A_ROW_WORDS, A_BLOCK, WIDTH, SPAN, SHARES, SHARE_SPAN, EARLY,
        )  # fmt: skip
    elif B_OUTPUTS > 0:
        _project_block(
            b, b_table, gained, squares, out + A_OUTPUTS, out_stride, eps, block, rows,
            B_DECODE, B_OUTPUTS, B_ROW_WORDS, B_BLOCK, WIDTH, SPAN, SHARES, SHARE_SPAN, EARLY,
        )  # fmt: skip


def project(matrices: Sequence[Packed], x: Normed, out: Tensor, normed: Tensor | None = None) -> None:
    """out = norm(x) times the matrices' rows, side by side. `normed`, if given, receives norm(x)."""
    a, b = matrices[0], matrices[:2][-1]
    b_outputs = b.rows if len(matrices) > 1 else 0
    a_block, b_block, span = outputs_per_program(a), outputs_per_program(b), span_for(a.units, most_warps=1)
    blocks = (
        cdiv(a.rows, a_block) + cdiv(b_outputs, b_block) + (0 if normed is None else cdiv(x.width, NORM_SPAN.value))
    )
    row_tiles, rows = _row_tiles(len(out))
    launch(
        project_kernel, (blocks * row_tiles,), a.words, a.table, b.words, b.table, x.gained, x.squares,
        x.gained if normed is None else normed, out, out.stride(0), x.eps, len(out), row_tiles,
        A_DECODE=a.decode, A_OUTPUTS=a.rows, A_ROW_WORDS=a.row_words, A_BLOCK=a_block,
        B_DECODE=b.decode, B_OUTPUTS=b_outputs, B_ROW_WORDS=b.row_words, B_BLOCK=b_block,
        WIDTH=x.width, SPAN=span, SHARES=x.shares, SHARE_SPAN=pow2(x.shares), ROWS=rows,
        **compile_options(cdiv(span, 32), registers=None),
        moved=sum(matrix.nbytes for matrix in matrices[:2]),
    )  # fmt: skip
    if len(matrices) > 2:
        project(matrices[2:], x, out[:, a.rows + b_outputs :])


@triton.jit(do_not_specialize=["count", "row_tiles"])
def project_into_stream_kernel(
    words: tl.tensor,
    table: tl.tensor,
    operand: tl.tensor,
    out: tl.tensor,
    residual: tl.tensor,
    stream: tl.tensor,
    gain: tl.tensor,
    gained: tl.tensor,
    squares: tl.tensor,
    count: tl.tensor,
    row_tiles: tl.tensor,
    DECODE: tl.constexpr,
    ROW_WORDS: tl.constexpr,
    UNITS: tl.constexpr,
    SPAN: tl.constexpr,
    WIDTH: tl.constexpr,
    SHARE: tl.constexpr,
    ROWS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    share = tl.program_id(0) // row_tiles
    rows = _tile_rows(tl.program_id(0) % row_tiles, count, ROWS)
    first = words + share.to(tl.int64) * (SHARE * ROW_WORDS)
    last = WIDTH - 1 - share * SHARE if WIDTH % SHARE else None
    if last is None:
        prefetch(first, 4 * SHARE * ROW_WORDS, EARLY)
    channel = share * SHARE + tl.arange(0, SHARE)
    inside = channel < WIDTH
    gains = tl.load(gain + channel, mask=inside)
    await_inputs(EARLY)
    before: tl.tuple = ()
    if residual is not None:
        for r in tl.static_range(ROWS):
            before += (tl.load(residual + rows[r] * WIDTH + channel, mask=inside),)
    sums = row_products(first, last, table, _inputs(operand, rows, 32 * UNITS), DECODE, ROW_WORDS, SHARE, UNITS, SPAN)
    for r in tl.static_range(ROWS):
        at, x = rows[r] * WIDTH + channel, tl.sum(sums[r], axis=0)
        tl.store(out + at, x, mask=inside)
        if residual is not None:
            x += before[r]
            tl.store(stream + at, x, mask=inside)
        publish(x, gains, gained, squares, rows[r], share, WIDTH, SHARE)


def project_into_stream(
    matrix: Packed, operand: Tensor, out: Tensor, residual: Tensor | None, stream: Tensor, gain: Tensor, normed: Normed
) -> None:
    """out = operand times the matrix, and stream = residual + out. Starts the norm of the stream, or else of `out`."""
    row_tiles, rows = _row_tiles(len(out))
    span = span_for(matrix.units)
    launch(
        project_into_stream_kernel, (normed.shares * row_tiles,), matrix.words, matrix.table, operand, out, residual,
        stream, gain, normed.gained, normed.squares, len(out), row_tiles,
        DECODE=matrix.decode, ROW_WORDS=matrix.row_words, UNITS=matrix.units, SPAN=span,
        WIDTH=normed.width, SHARE=normed.share, ROWS=rows,
        **compile_options(cdiv(span, 32), REGISTERS if rows == 1 else None), moved=matrix.nbytes,
    )  # fmt: skip
