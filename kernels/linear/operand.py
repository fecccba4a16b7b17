"""Activations in the forms that matmuls read.

Decode reads float32 in *plane order*: value `8 * i + p` of a row lies at `p * columns / 8 + i`. That is the order in
which decoders yield weights, so a thread's loads are contiguous.

Prefill reads float16, with a power-of-two scale for each row so that outliers cannot overflow. It takes a few units at
a time, in *pair order*: the first two values of each unit, then the next two of each, and so on. A tensor core takes
pairs from four threads in turn, so each thread can feed it from the one unit that it decoded.
"""

import math
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from tapgate.kernels.runtime.launch import INTERPRETED, inline

STEP_COLUMNS = tl.constexpr(512 if INTERPRETED else 128)  # the most that a step of the GEMM takes


@dataclass(frozen=True)
class Operand:
    values: Tensor  # [rows, columns]
    scales: Tensor  # [rows]; used with float16 alone


@inline
def plane_order(column: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    return column % 8 * (COLUMNS // 8) + column // 8


@triton.constexpr_function
def step_columns(columns: int) -> int:
    """A step of the GEMM is a power of two that divides a row."""
    return math.gcd(columns, STEP_COLUMNS.value)


@inline
def pair_order(x: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Rows [n, span] of `COLUMNS` values and then padding."""
    STEP: tl.constexpr = step_columns(COLUMNS)
    pairs = tl.reshape(x, (x.numel // STEP, STEP // 32, 16, 2))
    return tl.reshape(tl.permute(pairs, (0, 2, 1, 3)), x.shape)


@inline
def half_scale(x: tl.tensor) -> tl.tuple:
    """For each row, the power of two that leaves its largest value just under 2**15, and that power's inverse."""
    exponent = tl.maximum((tl.max(tl.abs(x), axis=1, keep_dims=True).to(tl.int32, bitcast=True) >> 23) - 14, 1)
    return (exponent << 23).to(tl.float32, bitcast=True), ((254 - exponent) << 23).to(tl.float32, bitcast=True)


@inline
def emit(
    values: tl.tensor, scales: tl.tensor, row: tl.tensor, column: tl.tensor, x: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    """Write `x` [rows, columns] into an operand. Float16 needs whole rows, with zeros past their end."""
    inside = column < COLUMNS
    if values.dtype.element_ty == tl.float16:
        scale, inverse = half_scale(x)
        tl.store(scales + row, scale)
        tl.store(values + row * COLUMNS + column, pair_order((x * inverse).to(tl.float16), COLUMNS), mask=inside)
    else:
        tl.store(values + row * COLUMNS + plane_order(column, COLUMNS), x, mask=inside)
