"""The residual stream on the decode path.

No kernel is spent on a norm. The kernel that writes the stream also writes it times the next norm's gain, and each
of its programs writes its share of the sum of squares. The next matmul scales its results by the norm's factor.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from tapgate.kernels.linear.gemv_inner import side_by_side
from tapgate.kernels.linear.operand import plane_order
from tapgate.kernels.pointwise.math import inverse_rms
from tapgate.kernels.runtime.buffer_sizes import STREAM_SHARE
from tapgate.kernels.runtime.launch import INTERPRETED, cdiv, inline, launch, pow2
from tapgate.kernels.runtime.ptx import pdl_wait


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
    """Start the norm of one share of the stream, `x` [SHARE, rows]. `gain` is [SHARE, 1]; `row` is one or [1, rows]."""
    channel = share * SHARE + tl.arange(0, SHARE)[:, None]
    inside = channel < WIDTH
    tl.store(gained + row * WIDTH + plane_order(channel, WIDTH), x * gain, mask=inside)
    total = tl.where(inside, x * x, 0.0)
    for _ in tl.static_range(16):  # in pairs, so that the layout has no say in the order
        if total.shape[0] > 2:
            total = tl.sum(tl.reshape(total, (total.shape[0] // 2, 2, total.shape[1])), axis=1)
    place = row * ((WIDTH + SHARE - 1) // SHARE) + share + tl.zeros((1, total.shape[1]), tl.int32)
    tl.store(squares + place, tl.sum(total, axis=0, keep_dims=True))


@inline
def load_squares(squares: tl.tensor, row: tl.tensor, SHARES: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    """`SPAN` is `SHARES` rounded up to a power of two. Load these early and finish late, to hide the wait."""
    share = tl.arange(0, SPAN)
    return tl.load(squares + row * SHARES + share, mask=share < SHARES, other=0.0)


@inline
def norm_factors(loaded: tl.tuple, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[1, rows], from each row's squares, and padded as by `side_by_side`."""
    totals: tl.tuple = ()
    for r in tl.static_range(len(loaded)):
        totals += (tl.sum(loaded[r], axis=0, keep_dims=True),)
    return inverse_rms(side_by_side(totals), eps, WIDTH)


@triton.jit
def enter_kernel(
    x: tl.tensor,
    gain: tl.tensor,
    gained: tl.tensor,
    squares: tl.tensor,
    WIDTH: tl.constexpr,
    SHARE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    share, row = tl.program_id(0), tl.program_id(1)
    channel = share * SHARE + tl.arange(0, SHARE)[:, None]
    values = tl.load(x + row * WIDTH + channel, mask=channel < WIDTH, other=0.0)
    publish(values, tl.load(gain + channel, mask=channel < WIDTH), gained, squares, row, share, WIDTH, SHARE)


def enter(x: Tensor, gain: Tensor, out: Normed) -> None:
    """Start the norm of rows that no matmul wrote."""
    launch(
        enter_kernel, (out.shares, len(x)), x, gain, out.gained, out.squares,
        WIDTH=out.width, SHARE=out.share, num_warps=1,
    )  # fmt: skip
