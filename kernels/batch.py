"""Which slot and position each row of a pass has, and the bookkeeping that stays on the GPU."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from tapgate.kernels.runtime.launch import cdiv, launch, pow2
from tapgate.kernels.runtime.ptx import pdl_wait, spread


@dataclass(frozen=True)
class Batch:
    """A pass's rows, all int32. The rows of one slot are a *run*: they lie together, at consecutive positions."""

    slots: Tensor  # [rows]
    offsets: Tensor  # [rows]: a row's place in its run
    positions: Tensor  # [rows]
    starts: Tensor  # [runs + 1]: each run's first row, then the number of rows

    @property
    def count(self) -> int:
        return len(self.slots)

    @property
    def runs(self) -> int:
        return len(self.starts) - 1


@triton.jit(do_not_specialize=["ahead", "count"])
def place_kernel(
    lengths: tl.tensor,
    slots: tl.tensor,
    offsets: tl.tensor,
    positions: tl.tensor,
    ahead: tl.tensor,
    count: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), count - 1)
    tl.store(positions + row, tl.load(lengths + tl.load(slots + row)) + tl.load(offsets + row) + ahead)


def place(batch: Batch, lengths: Tensor, ahead: int = 0) -> None:
    """Start each run `ahead` positions after its slot's committed rows."""
    args = (lengths, batch.slots, batch.offsets, batch.positions, ahead, batch.count)
    launch(place_kernel, (cdiv(batch.count, 128),), *args, BLOCK=128)


@triton.jit
def previous_rows_kernel(
    hidden: tl.tensor,
    carry: tl.tensor,
    slots: tl.tensor,
    offsets: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row, column = tl.program_id(0), tl.arange(0, SPAN)
    inside, offset = column < WIDTH, spread(tl.load(offsets + row), column)
    carried = inside & (offset == 0) & (spread(tl.load(positions + row), column) > 0)
    x = tl.load(carry + tl.load(slots + row) * WIDTH + column, mask=carried, other=0.0)
    x = tl.load(hidden + (row - 1) * WIDTH + column, mask=inside & (offset > 0), other=x)
    tl.store(out + row * WIDTH + column, x, mask=inside)


def previous_rows(hidden: Tensor, carry: Tensor, batch: Batch, out: Tensor) -> None:
    """Give each row the hidden row one position back: its neighbour, its slot's carry, or zeros at position 0."""
    args = (hidden, carry, batch.slots, batch.offsets, batch.positions, out)
    launch(previous_rows_kernel, (batch.count,), *args, WIDTH=out.shape[1], SPAN=pow2(out.shape[1]))


@triton.jit
def commit_kernel(
    keep: tl.tensor,
    slots: tl.tensor,
    starts: tl.tensor,
    positions: tl.tensor,
    hidden: tl.tensor,
    lengths: tl.tensor,
    carry: tl.tensor,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    run, column = tl.program_id(0), tl.arange(0, SPAN)
    last = tl.load(starts + run + 1) - 1 if keep is None else tl.load(starts + run) + tl.load(keep + run) - 1
    slot = tl.load(slots + last)
    tl.store(lengths + slot, tl.load(positions + last) + 1)
    row = tl.load(hidden + last * WIDTH + column, mask=column < WIDTH)
    tl.store(carry + slot * WIDTH + column, row, mask=column < WIDTH)


def commit(batch: Batch, keep: Tensor | None, hidden: Tensor, lengths: Tensor, carry: Tensor) -> None:
    """Keep the first `keep` rows of each run, or all. What the others wrote lies past the length, and is never read."""
    args = (keep, batch.slots, batch.starts, batch.positions, hidden, lengths, carry)
    launch(commit_kernel, (batch.runs,), *args, WIDTH=carry.shape[1], SPAN=pow2(carry.shape[1]))
