"""Q4_0, Q4_1, Q5_0 and Q5_1. Planes: the codes' low four bits, their fifth bits, each unit's scale and minimum."""

import triton.language as tl
from torch import Tensor

from tapgate.kernels.formats.codes import float16, four_bits, scaled, top_bit
from tapgate.kernels.formats.fields import Weights, affine, half, value
from tapgate.kernels.formats.planes import bit_plane, join, split_bits
from tapgate.kernels.runtime.launch import inline


def repack_q4(raw: Tensor, head: int) -> Tensor:
    """A block starts with `head` bytes: its scale, and its minimum if it has one."""
    scales, low = raw.reshape(len(raw), -1, head + 16).split([head, 16], -1)
    return join(bit_plane(split_bits(low, 4, dim=-2), 4), scales)


def repack_q5(raw: Tensor, head: int) -> Tensor:
    scales, top, low = raw.reshape(len(raw), -1, head + 20).split([head, 4, 16], -1)
    return join(bit_plane(split_bits(low, 4, dim=-2), 4), bit_plane(split_bits(top, 1, dim=-1), 1), scales)


@inline
def decode_q4_0(row: tl.tensor, table: tl.tensor, unit: tl.tensor, UNITS: tl.constexpr) -> Weights:
    low, high = four_bits(row, unit)
    return scaled(low, high, float16(row, unit, 8 * UNITS), 8)


@inline
def decode_q4_1(row: tl.tensor, table: tl.tensor, unit: tl.tensor, UNITS: tl.constexpr) -> Weights:
    low, high = four_bits(row, unit)
    pair = value(row, unit, 4 * UNITS, tl.int32)
    return affine(low, high, half(pair), half(pair >> 16))


@inline
def decode_q5_0(row: tl.tensor, table: tl.tensor, unit: tl.tensor, UNITS: tl.constexpr) -> Weights:
    low, high = four_bits(row, unit)
    low_top, high_top = top_bit(row, unit, 4 * UNITS, 4)
    return scaled(low | low_top, high | high_top, float16(row, unit, 10 * UNITS), 16)


@inline
def decode_q5_1(row: tl.tensor, table: tl.tensor, unit: tl.tensor, UNITS: tl.constexpr) -> Weights:
    low, high = four_bits(row, unit)
    low_top, high_top = top_bit(row, unit, 4 * UNITS, 4)
    pair = value(row, unit, 5 * UNITS, tl.int32)
    return affine(low | low_top, high | high_top, half(pair), half(pair >> 16))
