"""Activations in the forms that matmuls read.

Decode reads float32 in *plane order*: value `8 * i + p` of a row lies at `p * columns / 8 + i`. That is the order in
which decoders yield weights, so a thread's loads are contiguous. Prefill reads float16 in natural order, with a
power-of-two scale for each row so that outliers cannot overflow.
"""

from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor

from tapgate.kernels.runtime.launch import inline


@dataclass(frozen=True)
class Operand:
    values: Tensor  # [rows, columns]
    scales: Tensor  # [rows]; used with float16 alone

    @property
    def is_half(self) -> bool:
        return self.values.dtype == torch.float16


@inline
def plane_order(column: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    return column % 8 * (COLUMNS // 8) + column // 8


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
        tl.store(values + row * COLUMNS + column, (x * inverse).to(tl.float16), mask=inside)
    else:
        tl.store(values + row * COLUMNS + plane_order(column, COLUMNS), x, mask=inside)
