"""GEMV for decode: a few rows against packed weights."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from tapgate.kernels.formats.packed import Packed
from tapgate.kernels.linear.gemv_inner import add_down, compile_options, hold, row_products, span_for
from tapgate.kernels.linear.operand import plane_order
from tapgate.kernels.pointwise.deferred_norm import Normed, load_squares, norm_factors, publish
from tapgate.kernels.runtime import tiles
from tapgate.kernels.runtime.launch import INTERPRETED, cdiv, inline, launch, pow2
from tapgate.kernels.runtime.occupancy import persistent_programs, resident
from tapgate.kernels.runtime.ptx import pdl_wait, prefetch

TILE_WORDS = 80  # packed words that a thread holds at once
MAXNREG_WIDE = (128, 255, 255, 255)  # registers of a thread, by the rows of its tile
MAXNREG_NARROW = (96, 128, 168, 255)  # enough for `project` when one span covers a row, and more programs fit
NORM_SPAN = tl.constexpr(4096 if INTERPRETED else 128)  # channels of the finished norm that one program writes

# One row against a type of few bits is bound by decoding. It is quickest with a program for each block.
ONE_SHOT_BITS = 7
ONE_SHOT_BLOCK = 8  # outputs
ONE_SHOT_LEAST_BLOCKS = 256  # fewer would leave multiprocessors idle
ONE_SHOT_MOST_WAVES = 2  # in blocks for each resident program; a taller matrix, such as a head, stays persistent


def outputs_per_block(matrix: Packed) -> int:
    """As many as a thread's registers hold, but few enough to spread a short matrix over the GPU."""
    if INTERPRETED:
        return min(pow2(matrix.rows), 2**18 // pow2(matrix.units))
    fit = pow2(TILE_WORDS * matrix.units // matrix.row_words + 1) // 2
    return max(1, min(4, fit, pow2(matrix.rows // 256 + 1) // 2))


def _is_one_shot(matrix: Packed, rows: int, warps: int) -> bool:
    if INTERPRETED or rows > 1 or matrix.bits_per_weight > ONE_SHOT_BITS or matrix.units > 32 * warps:
        return False
    blocks = matrix.rows // ONE_SHOT_BLOCK
    return ONE_SHOT_LEAST_BLOCKS <= blocks <= ONE_SHOT_MOST_WAVES * resident(warps, MAXNREG_WIDE[0])


def _row_tiles(count: int) -> tuple[int, int]:
    """Tiles in a pass, and rows in each."""
    number = cdiv(count, tiles.DECODE_ROWS)
    return number, cdiv(count, number)


@inline
def _tile_rows(tile: tl.tensor, count: tl.tensor, ROWS: tl.constexpr, ROW_SPAN: tl.constexpr) -> tl.tuple:
    """A tile's rows one by one, and as [1, ROW_SPAN]. Spare places repeat the last row, and store what it stores."""
    rows: tl.tuple = ()
    for r in tl.static_range(ROWS):
        rows += (tl.minimum(tile * ROWS + r, count - 1),)
    return rows, tl.minimum(tile * ROWS + tl.arange(0, ROW_SPAN), rows[ROWS - 1])[None, :]


@inline
def _hold_rows(operand: tl.tensor, rows: tl.tuple, UNITS: tl.constexpr, SPAN: tl.constexpr) -> tl.tuple:
    inputs: tl.tuple = ()
    for r in tl.static_range(len(rows)):
        inputs += (operand + rows[r] * (32 * UNITS),)
    return hold(inputs, UNITS, SPAN)


@inline
def _fetch_block(
    words: tl.tensor,
    block: tl.tensor,
    OUTPUTS: tl.constexpr,
    ROW_WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Prefetch a block, if the matrix has all of it."""
    if PDL:  # noqa: SIM102
        if (block >= 0) & (block < OUTPUTS // BLOCK):
            prefetch(words + block.to(tl.int64) * (BLOCK * ROW_WORDS), 4 * BLOCK * ROW_WORDS, PDL)


@inline
def _block_totals(
    words: tl.tensor,
    table: tl.tensor,
    held: tl.tuple,
    block: tl.tensor,
    DECODE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROW_WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
    UNITS: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tuple:
    """A block's outputs [BLOCK, 1], and their totals [BLOCK, rows]."""
    first = words + block.to(tl.int64) * (BLOCK * ROW_WORDS)
    last = OUTPUTS - 1 - block * BLOCK if OUTPUTS % BLOCK else None
    totals = add_down(row_products(first, last, table, held, DECODE, ROW_WORDS, BLOCK, UNITS, SPAN))
    return block * BLOCK + tl.arange(0, BLOCK)[:, None], totals


@triton.jit(do_not_specialize=["count", "row_tiles", "programs"])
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
    programs: tl.tensor,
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
    ROW_SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The persistent `programs` take the blocks of `a`, then those of `b`. Any further ones write the finished norm."""
    A_BLOCKS: tl.constexpr = (A_OUTPUTS + A_BLOCK - 1) // A_BLOCK
    B_BLOCKS: tl.constexpr = (B_OUTPUTS + B_BLOCK - 1) // B_BLOCK
    UNITS: tl.constexpr = WIDTH // 32
    block = tl.program_id(0) // row_tiles
    rows, row = _tile_rows(tl.program_id(0) % row_tiles, count, ROWS, ROW_SPAN)
    _fetch_block(a, block, A_OUTPUTS, A_ROW_WORDS, A_BLOCK, PDL)
    _fetch_block(b, block - A_BLOCKS, B_OUTPUTS, B_ROW_WORDS, B_BLOCK, PDL)
    pdl_wait(PDL)
    loaded: tl.tuple = ()
    for r in tl.static_range(ROWS):
        loaded += (load_squares(squares, rows[r], SHARES, SHARE_SPAN),)
    held = _hold_rows(gained, rows, UNITS, SPAN)
    factor = norm_factors(loaded, eps, WIDTH)
    if block >= programs:
        channel = (block - programs) * NORM_SPAN + tl.arange(0, NORM_SPAN)[:, None]
        x = tl.load(gained + row * WIDTH + plane_order(channel, WIDTH), mask=channel < WIDTH)
        tl.store(normed + row * WIDTH + channel, x * factor, mask=channel < WIDTH)
    else:
        while block < A_BLOCKS + B_BLOCKS:
            _fetch_block(a, block + programs, A_OUTPUTS, A_ROW_WORDS, A_BLOCK, PDL)
            _fetch_block(b, block + programs - A_BLOCKS, B_OUTPUTS, B_ROW_WORDS, B_BLOCK, PDL)
            if block < A_BLOCKS:
                at, y = _block_totals(a, a_table, held, block, A_DECODE, A_OUTPUTS, A_ROW_WORDS, A_BLOCK, UNITS, SPAN)
                tl.store(out + row * out_stride + at, y * factor, mask=at < A_OUTPUTS)
            elif B_OUTPUTS > 0:
                b_at, b_y = _block_totals(
                    b, b_table, held, block - A_BLOCKS, B_DECODE, B_OUTPUTS, B_ROW_WORDS, B_BLOCK, UNITS, SPAN
                )
                tl.store(out + row * out_stride + A_OUTPUTS + b_at, b_y * factor, mask=b_at < B_OUTPUTS)
            block += programs


def project(matrices: Sequence[Packed], x: Normed, out: Tensor, normed: Tensor | None = None) -> None:
    """out = norm(x) times the matrices' rows, side by side. `normed`, if given, receives norm(x)."""
    a, b = matrices[0], matrices[:2][-1]
    b_outputs = b.rows if len(matrices) > 1 else 0
    a_block, b_block, span = outputs_per_block(a), outputs_per_block(b), span_for(a.units)
    row_tiles, rows = _row_tiles(len(out))
    shape = (cdiv(span, 32), (MAXNREG_NARROW if a.units <= span else MAXNREG_WIDE)[rows - 1])
    programs = persistent_programs(cdiv(a.rows, a_block) + cdiv(b_outputs, b_block), row_tiles, *shape)
    if _is_one_shot(a, len(out), shape[0]):
        a_block, shape = ONE_SHOT_BLOCK, (shape[0], MAXNREG_WIDE[0])
        programs = cdiv(a.rows, a_block) + cdiv(b_outputs, b_block)
    with_norm = programs + (0 if normed is None else cdiv(x.width, NORM_SPAN.value))
    launch(
        project_kernel, (with_norm * row_tiles,), a.words, a.table, b.words, b.table, x.gained, x.squares,
        x.gained if normed is None else normed, out, out.stride(0), x.eps, len(out), row_tiles, programs,
        A_DECODE=a.decode, A_OUTPUTS=a.rows, A_ROW_WORDS=a.row_words, A_BLOCK=a_block,
        B_DECODE=b.decode, B_OUTPUTS=b_outputs, B_ROW_WORDS=b.row_words, B_BLOCK=b_block,
        WIDTH=x.width, SPAN=span, SHARES=x.shares, SHARE_SPAN=pow2(x.shares), ROWS=rows, ROW_SPAN=pow2(rows),
        **compile_options(*shape), moved=sum(matrix.nbytes for matrix in matrices[:2]),
    )  # fmt: skip
    if len(matrices) > 2:
        project(matrices[2:], x, out[:, a.rows + b_outputs :])


@triton.jit(do_not_specialize=["count", "row_tiles", "programs"])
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
    programs: tl.tensor,
    DECODE: tl.constexpr,
    ROW_WORDS: tl.constexpr,
    UNITS: tl.constexpr,
    SPAN: tl.constexpr,
    WIDTH: tl.constexpr,
    SHARE: tl.constexpr,
    ROWS: tl.constexpr,
    ROW_SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    share = tl.program_id(0) // row_tiles
    rows, row = _tile_rows(tl.program_id(0) % row_tiles, count, ROWS, ROW_SPAN)
    _fetch_block(words, share, WIDTH, ROW_WORDS, SHARE, PDL)
    pdl_wait(PDL)
    held = _hold_rows(operand, rows, UNITS, SPAN)
    while share * SHARE < WIDTH:
        _fetch_block(words, share + programs, WIDTH, ROW_WORDS, SHARE, PDL)
        channel = share * SHARE + tl.arange(0, SHARE)[:, None]
        at, inside = row * WIDTH + channel, channel < WIDTH
        gains = tl.load(gain + channel, mask=inside)
        before = None if residual is None else tl.load(residual + at, mask=inside)
        x = _block_totals(words, table, held, share, DECODE, WIDTH, ROW_WORDS, SHARE, UNITS, SPAN)[1]
        tl.store(out + at, x, mask=inside)
        if residual is not None:
            x += before
            tl.store(stream + at, x, mask=inside)
        publish(x, gains, gained, squares, row, share, WIDTH, SHARE)
        share += programs


def project_into_stream(
    matrix: Packed, operand: Tensor, out: Tensor, residual: Tensor | None, stream: Tensor, gain: Tensor, normed: Normed
) -> None:
    """out = operand times the matrix, and stream = residual + out. Starts the norm of the stream, or else of `out`."""
    (row_tiles, rows), span = _row_tiles(len(out)), span_for(matrix.units)
    shape = (cdiv(span, 32), MAXNREG_WIDE[rows - 1])
    programs = persistent_programs(normed.shares, row_tiles, *shape)
    launch(
        project_into_stream_kernel, (programs * row_tiles,), matrix.words, matrix.table, operand, out, residual,
        stream, gain, normed.gained, normed.squares, len(out), row_tiles, programs,
        DECODE=matrix.decode, ROW_WORDS=matrix.row_words, UNITS=matrix.units, SPAN=span,
        WIDTH=normed.width, SHARE=normed.share, ROWS=rows, ROW_SPAN=pow2(rows),
        **compile_options(*shape), moved=matrix.nbytes,
    )  # fmt: skip
