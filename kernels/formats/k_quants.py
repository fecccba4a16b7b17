"""Q4_K, Q5_K and Q6_K. Planes: the codes' low four bits, their high bits, the units' scales, the blocks' scales."""

import torch
import triton.language as tl
from torch import Tensor

from tapgate.kernels.formats.fields import Weights, affine, half, lane_words, lanes, value
from tapgate.kernels.formats.planes import bit_plane, join, split_bits
from tapgate.kernels.runtime.launch import inline

NIBBLES = tl.constexpr(0x0F0F0F0F)


def _scales_and_minimums(packed: Tensor) -> Tensor:
    """Twelve bytes of 6-bit fields to a byte of scale and a byte of minimum for each of eight units."""
    first, rest = packed[..., :8].unflatten(-1, (2, 4)), split_bits(packed[..., 8:], 4, dim=-2)
    return torch.cat([first & 63, rest | (first >> 6 << 4)], dim=-1).transpose(-1, -2)


def _low_bits(packed: Tensor, run: int) -> Tensor:
    """Nibbles in weight order, from runs of bytes that hold `run` low nibbles and then `run` high ones."""
    return split_bits(packed.unflatten(-1, (-1, run)), 4, dim=-2)


def repack_q4_k(raw: Tensor) -> Tensor:
    blocks = raw.reshape(len(raw), -1, 144)
    return join(bit_plane(_low_bits(blocks[..., 16:], 32), 4), _scales_and_minimums(blocks[..., 4:16]), blocks[..., :4])


def repack_q5_k(raw: Tensor) -> Tensor:
    blocks = raw.reshape(len(raw), -1, 176)
    low, high = _low_bits(blocks[..., 48:], 32), split_bits(blocks[..., 16:48], 1, dim=-2)
    return join(bit_plane(low, 4), bit_plane(high, 1), _scales_and_minimums(blocks[..., 4:16]), blocks[..., :4])


def repack_q6_k(raw: Tensor) -> Tensor:
    blocks = raw.reshape(len(raw), -1, 210)
    low, high = _low_bits(blocks[..., :128], 64), split_bits(blocks[..., 128:192].unflatten(-1, (2, 32)), 2, dim=-2)
    return join(bit_plane(low, 4), bit_plane(high, 2), blocks[..., 192:208], blocks[..., 208:])


@inline
def _scale_and_offset(row: tl.tensor, unit: tl.tensor, START: tl.constexpr, UNITS: tl.constexpr) -> tl.tuple:
    own = value(row, unit, 2 * START, tl.uint16).to(tl.int32)
    block = value(row, unit // 8, START + UNITS // 2, tl.int32)
    return half(block) * (own & 255).to(tl.float32), half(block >> 16) * (-(own >> 8)).to(tl.float32)


@inline
def decode_q4_k(row: tl.tensor, table: tl.tensor, unit: tl.tensor, UNITS: tl.constexpr) -> Weights:
    codes = lane_words(row, unit, 0)
    scale, offset = _scale_and_offset(row, unit, 4 * UNITS, UNITS)
    return affine(codes & NIBBLES, (codes >> 4) & NIBBLES, scale, offset)


@inline
def decode_q5_k(row: tl.tensor, table: tl.tensor, unit: tl.tensor, UNITS: tl.constexpr) -> Weights:
    codes = lane_words(row, unit, 0)
    top = value(row, unit, 4 * UNITS, tl.int32) >> (2 * lanes())
    scale, offset = _scale_and_offset(row, unit, 5 * UNITS, UNITS)
    low = (codes & NIBBLES) | ((top << 4) & 0x10101010)
    high = ((codes >> 4) & NIBBLES) | ((top << 3) & 0x10101010)
    return affine(low, high, scale, offset)


@inline
def decode_q6_k(row: tl.tensor, table: tl.tensor, unit: tl.tensor, UNITS: tl.constexpr) -> Weights:
    codes = lane_words(row, unit, 0)
    top = (value(row, unit, 2 * UNITS, tl.int64) >> (32 * (lanes() // 2))).to(tl.int32) >> (4 * (lanes() % 2))
    own = (value(row, unit, 12 * UNITS, tl.int16) >> (8 * (lanes() // 2))).to(tl.int8).to(tl.float32)
    scale = value(row, unit // 8, 13 * UNITS, tl.float16).to(tl.float32) * own
    low = (codes & NIBBLES) | ((top << 4) & 0x30303030)
    high = ((codes >> 4) & NIBBLES) | ((top << 2) & 0x30303030)
    return affine(low, high, scale, scale * -32.0)
