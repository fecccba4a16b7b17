"""A lane's eight codes, as the bytes of two words, out of the planes that `bit_plane` builds."""

from typing import TypeAlias

import triton.language as tl

from tapgate.kernels.formats.fields import Weights, affine, lane_words, lanes, value
from tapgate.kernels.runtime.launch import inline
from tapgate.kernels.runtime.ptx import BYTE_BIAS, ON_GPU, biased_byte

Codes: TypeAlias = tl.tuple


@inline
def four_bits(row: tl.tensor, unit: tl.tensor) -> Codes:
    """From the row's first plane."""
    word = lane_words(row, unit, 0)
    return word & 0x0F0F0F0F, (word >> 4) & 0x0F0F0F0F


@inline
def two_bits(row: tl.tensor, unit: tl.tensor) -> Codes:
    """From the row's first plane."""
    word = (value(row, unit, 0, tl.int64) >> (32 * (lanes() // 2))).to(tl.int32) >> (4 * (lanes() % 2))
    return word & 0x03030303, (word >> 2) & 0x03030303


@inline
def top_bit(row: tl.tensor, unit: tl.tensor, START: tl.constexpr, BIT: tl.constexpr) -> Codes:
    """From the plane of single bits at word `START`, each moved up to bit `BIT` of its byte."""
    word = value(row, unit, START, tl.int32) >> (2 * lanes())
    return (word & 0x01010101) << BIT, (word & 0x02020202) << (BIT - 1)


@inline
def share(word: tl.tensor, BITS: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Each lane's field of a unit's word, whose fields have `BITS` bits and serve `LANES` lanes each."""
    return (word >> (BITS * (lanes() // LANES))).to(tl.int32) & ((1 << BITS) - 1)


@inline
def float16(row: tl.tensor, index: tl.tensor, START: tl.constexpr) -> tl.tensor:
    return value(row, index, START, tl.float16).to(tl.float32)


@inline
def scaled(low: tl.tensor, high: tl.tensor, scale: tl.tensor, ZERO: tl.constexpr) -> Weights:
    """`(code - ZERO) * scale` for the eight codes that are the bytes of `low` and then of `high`.

    `ZERO` is a power of two, so `affine`'s one fused multiply-add rounds to the same value.
    """
    if ON_GPU:
        return affine(low, high, scale, scale * -ZERO)
    else:
        weights: tl.tuple = ()
        for p in tl.static_range(8):
            weights += ((biased_byte(low if p < 4 else high, p % 4) - (BYTE_BIAS + ZERO)) * scale,)
        return weights, 1.0
