"""Reading the planes of a packed row. A plane's `START` is its offset in the row, in the plane's own elements."""

from typing import TypeAlias

import triton.language as tl

from tapgate.kernels.launch import inline
from tapgate.kernels.primitives import BYTE_BIAS, biased_byte

Weights: TypeAlias = tl.tuple  # the compiler refuses an alias of tuple[...]


@inline
def lanes() -> tl.tensor:
    return tl.arange(0, 4)[None, None, :]


@inline
def lane_words(row: tl.tensor, unit: tl.tensor, START: tl.constexpr) -> tl.tensor:
    """A unit's four words in a plane that has one for each lane."""
    return tl.load(row + (START + unit * 4 + lanes()))


@inline
def value(row: tl.tensor, index: tl.tensor, START: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Element `index` of a plane of `DTYPE`."""
    return tl.load(row.to(tl.pointer_type(DTYPE)) + (START + index))


@inline
def half(bits: tl.tensor) -> tl.tensor:
    """The float16 in the low 16 bits."""
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@inline
def affine(low: tl.tensor, high: tl.tensor, scale: tl.tensor, offset: tl.tensor, ZERO: tl.constexpr) -> Weights:
    """`(code - ZERO) * scale + offset` for the eight codes that are the bytes of `low` and then of `high`."""
    weights: Weights = ()
    for p in tl.static_range(8):
        code = biased_byte(low if p < 4 else high, p % 4) - (BYTE_BIAS + ZERO)
        weights += (tl.fma(code, scale, offset),)
    return weights
