"""Reading the planes of a packed row. A plane's `START` is its offset in the row, in the plane's own elements."""

from typing import TypeAlias

import triton.language as tl

from tapgate.kernels.runtime.launch import inline
from tapgate.kernels.runtime.ptx import ON_GPU, tiny_byte

Weights: TypeAlias = tl.tuple  # eight tensors, and their factor; the compiler refuses an alias of tuple[...]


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
def affine(low: tl.tensor, high: tl.tensor, scale: tl.tensor, offset: tl.tensor) -> Weights:
    """`code * scale + offset` for the eight codes that are the bytes of `low` and then of `high`.

    On a GPU the codes are subnormal floats, which saves an instruction a weight. The scale is under 2 ** 27 and cannot
    make up for all of that, so the rest is left to the factor. No step rounds otherwise than it would at full size.
    """
    weights: tl.tuple = ()
    for p in tl.static_range(8):
        word = low if p < 4 else high
        if ON_GPU:
            weights += (tl.fma(tiny_byte(word, p % 4), scale * 2.0**101, offset * 2.0**-32),)
        else:
            weights += (((word >> (8 * (p % 4))) & 255).to(tl.float32) * scale + offset,)  # the product is exact
    return weights, 2.0**32 if ON_GPU else 1.0
