"""Q2_K and Q3_K. Planes: the codes' low two bits, their third bits, a byte for each 16 weights, the blocks' scales."""

import triton.language as tl
from torch import Tensor

from tapgate.kernels.formats.codes import float16, scaled, share, top_bit, two_bits
from tapgate.kernels.formats.fields import Weights, affine, half, value
from tapgate.kernels.formats.planes import bit_plane, join, split_bits
from tapgate.kernels.runtime.launch import inline


def _two_bit_plane(packed: Tensor) -> Tensor:
    return bit_plane(split_bits(packed.unflatten(-1, (2, 32)), 2, dim=-2), 2)


def repack_q2_k(raw: Tensor) -> Tensor:
    own, codes, block = raw.reshape(len(raw), -1, 84).split([16, 64, 4], -1)
    return join(_two_bit_plane(codes), own, block)


def repack_q3_k(raw: Tensor) -> Tensor:
    top, low, own_low, own_top, block = raw.reshape(len(raw), -1, 110).split([32, 64, 8, 4, 2], -1)
    own = join(split_bits(own_low, 4, dim=-2)) | join(split_bits(own_top, 2, dim=-2)) << 4
    return join(_two_bit_plane(low), bit_plane(split_bits(top, 1, dim=-2), 1), own, block)


@inline
def decode_q2_k(row: tl.tensor, table: tl.tensor, unit: tl.tensor, UNITS: tl.constexpr) -> Weights:
    low, high = two_bits(row, unit)
    own = share(value(row, unit, 4 * UNITS, tl.int16), 8, 2)
    block = value(row, unit // 8, 5 * UNITS // 2, tl.int32)
    negated = half((block >> 16) ^ 0x8000)
    return affine(low, high, half(block) * (own & 15).to(tl.float32), negated * (own >> 4).to(tl.float32))


@inline
def decode_q3_k(row: tl.tensor, table: tl.tensor, unit: tl.tensor, UNITS: tl.constexpr) -> Weights:
    low, high = two_bits(row, unit)
    low_top, high_top = top_bit(row, unit, 2 * UNITS, 2)
    own = share(value(row, unit, 6 * UNITS, tl.int16), 8, 2) - 32
    return scaled(low | low_top, high | high_top, float16(row, unit // 8, 7 * UNITS) * own.to(tl.float32), 4)
