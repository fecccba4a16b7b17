"""RMS norms of whole rows. Each leaves its result as the next matmul's operand.

Prefill is bound by memory here, so a float32 result that only a tap would read is written only if `tapped`. That is a
run-time argument: tapped and untapped passes run the same compiled kernel.
"""

import triton
import triton.language as tl
from torch import Tensor

from tapgate.kernels.linear.operand import Operand, emit
from tapgate.kernels.pointwise.math import rms_norm
from tapgate.kernels.pointwise.rows import launch_over_rows, tile_indices
from tapgate.kernels.runtime.launch import inline


@inline
def add_and_norm(
    x: tl.tensor, memory: tl.tuple, tapped: tl.tensor, row: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    """The end of a kernel that holds whole rows `x`, with zeros past their end. See `norm`."""
    addend, stream, gain, eps, out, values, scales = memory
    at, inside = row * COLUMNS + column, column < COLUMNS
    if addend is not None:
        x += tl.load(addend + at, mask=inside, other=0.0)
        tl.store(stream + at, x, mask=inside)
    normed = rms_norm(x, tl.load(gain + column, mask=inside, other=0.0), eps, COLUMNS)
    if tapped:
        tl.store(out + at, normed, mask=inside)
    emit(values, scales, row, column, normed, COLUMNS)


@triton.jit(do_not_specialize=["tapped", "count"])
def norm_kernel(
    x: tl.tensor,
    addend: tl.tensor,
    stream: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    tapped: tl.tensor,
    count: tl.tensor,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, column = tile_indices(count, ROWS, SPAN, PDL)
    rows = tl.load(x + row * COLUMNS + column, mask=column < COLUMNS, other=0.0)
    add_and_norm(rows, (addend, stream, gain, eps, out, values, scales), tapped, row, column, COLUMNS)


def norm(
    x: Tensor,
    gain: Tensor,
    eps: float,
    out: Tensor,
    operand: Operand,
    addend: Tensor | None = None,
    stream: Tensor | None = None,
    tapped: bool = True,
) -> None:
    """out = rms_norm(x). With an addend, stream = x + addend is normed instead."""
    args = (x, addend, stream, gain, eps, out, operand.values, operand.scales, int(tapped))
    launch_over_rows(norm_kernel, x, *args, passes=1.5 + 2 * (addend is not None) + tapped)


@triton.jit(do_not_specialize=["count"])
def norm_pair_kernel(
    first: tl.tensor,
    first_gain: tl.tensor,
    second: tl.tensor,
    second_gain: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = COLUMNS // 2
    row, column = tile_indices(count, ROWS, SPAN, PDL)
    left, right = column < WIDTH, (column >= WIDTH) & (column < COLUMNS)
    a = tl.load(first + row * WIDTH + column, mask=left, other=0.0)
    b = tl.load(second + row * WIDTH + (column - WIDTH), mask=right, other=0.0)
    a = rms_norm(a, tl.load(first_gain + column, mask=left, other=0.0), eps, WIDTH)
    b = rms_norm(b, tl.load(second_gain + (column - WIDTH), mask=right, other=0.0), eps, WIDTH)
    both = tl.where(left, a, b)
    tl.store(out + row * COLUMNS + column, both, mask=column < COLUMNS)
    emit(values, scales, row, column, both, COLUMNS)


def norm_pair(
    first: Tensor, first_gain: Tensor, second: Tensor, second_gain: Tensor, eps: float, out: Tensor, operand: Operand
) -> None:
    """out = rms_norm(first) and rms_norm(second), side by side."""
    args = (first, first_gain, second, second_gain, eps, out, operand.values, operand.scales)
    launch_over_rows(norm_pair_kernel, out, *args, passes=2)
