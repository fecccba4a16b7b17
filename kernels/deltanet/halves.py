"""Matrix products on tensor cores with float32's accuracy: each operand is two float16 parts.

The parts hold 22 bits of any value down to 2**-28 of the largest that its scale allows.
"""

import triton.language as tl

from tapgate.kernels.linear.operand import half_scale
from tapgate.kernels.runtime.launch import inline

LOW_SCALE = tl.constexpr(2.0**11)  # lifts the low part out of float16's subnormals
UNIT_SCALE = tl.constexpr(2.0**14)  # of an operand whose values are at most 1


@inline
def to_halves(x: tl.tensor) -> tl.tuple:
    high = x.to(tl.float16)
    return high, ((x - high.to(tl.float32)) * LOW_SCALE).to(tl.float16)


@inline
def scaled_halves(x: tl.tensor) -> tl.tuple:
    """The parts of rows of any size, and each row's factor for their product with an operand at `UNIT_SCALE`."""
    scale, inverse = half_scale(x)
    return to_halves(x * inverse), scale * (1.0 / UNIT_SCALE)


@inline
def store_halves(at: tl.tensor, halves: tl.tuple, APART: tl.constexpr) -> None:
    tl.store(at, halves[0])
    tl.store(at + APART, halves[1])


@inline
def load_halves(at: tl.tensor, APART: tl.constexpr) -> tl.tuple:
    return tl.load(at), tl.load(at + APART)


@inline
def transposed_halves(halves: tl.tuple) -> tl.tuple:
    return tl.trans(halves[0]), tl.trans(halves[1])


@inline
def dot_halves(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """Tensor cores truncate their sums, so the small terms go first.

    Add the result to a running sum with `tl.fma`: Triton would move a plain addition into the tensor core.
    """
    return tl.dot(a[0], b[0], tl.dot(a[0], b[1], tl.dot(a[1], b[0])) * (1.0 / LOW_SCALE))
