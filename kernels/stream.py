"""The residual stream on the decode path.

No kernel is spent on a norm. The kernel that writes the stream also writes it times the next norm's gain, and each
of its programs writes its share of the sum of squares. The next matmul scales its results by the norm's factor.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from tapgate.kernels.launch import INTERPRETED, cdiv, inline, launch, pow2
from tapgate.kernels.operand import plane_order
from tapgate.kernels.primitives import await_inputs
from tapgate.kernels.scalar import inverse_rms
from tapgate.kernels.sizes import STREAM_SHARE


@dataclass(frozen=True)
class Normed:
    """Rows whose RMS norm is yet to be finished."""

    gained: Tensor  # [rows, width], in plane order
    squares: Tensor  # [rows, shares]
    eps: float

    @property
    def width(self) -> int:
        return self.gained.shape[1]

    @property
    def share(self) -> int:
        return pow2(self.width) if INTERPRETED else STREAM_SHARE

    @property
    def shares(self) -> int:
        return cdiv(self.width, self.share)


@inline
def publish(
    x: tl.tensor,
    gain: tl.tensor,
    gained: tl.tensor,
    squares: tl.tensor,
    row: tl.tensor,
    share: tl.tensor,
    WIDTH: tl.constexpr,
    SHARE: tl.constexpr,
) -> None:
    """Start the norm of `x`, one share of one row of the stream. `gain` holds that share's gains."""
    channel = share * SHARE + tl.arange(0, SHARE)
    inside = channel < WIDTH
    tl.store(gained + row * WIDTH + plane_order(channel, WIDTH), x * gain, mask=inside)
    tl.store(squares + row * ((WIDTH + SHARE - 1) // SHARE) + share, tl.sum(tl.where(inside, x * x, 0.0), axis=0))


@inline
def load_squares(squares: tl.tensor, row: tl.tensor, SHARES: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    """`SPAN` is `SHARES` rounded up to a power of two. Load these early and finish late, to hide the wait."""
    share = tl.arange(0, SPAN)
    return tl.load(squares + row * SHARES + share, mask=share < SHARES, other=0.0)


@inline
def norm_factor(loaded: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return inverse_rms(tl.sum(loaded, axis=0), eps, WIDTH)


@triton.jit
def enter_kernel(
    x: tl.tensor,
    gain: tl.tensor,
    gained: tl.tensor,
    squares: tl.tensor,
    WIDTH: tl.constexpr,
    SHARE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    share, row = tl.program_id(0), tl.program_id(1)
    channel = share * SHARE + tl.arange(0, SHARE)
    values = tl.load(x + row * WIDTH + channel, mask=channel < WIDTH, other=0.0)
    publish(values, tl.load(gain + channel, mask=channel < WIDTH), gained, squares, row, share, WIDTH, SHARE)


def enter(x: Tensor, gain: Tensor, out: Normed) -> None:
    """Start the norm of rows that no matmul wrote."""
    launch(
        enter_kernel, (out.shares, len(x)), x, gain, out.gained, out.squares,
        WIDTH=out.width, SHARE=out.share, num_warps=1,
    )  # fmt: skip
