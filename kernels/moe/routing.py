"""Choosing experts. Equal logits go to the lower index."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from tapgate.kernels.linear.gemm import Groups
from tapgate.kernels.pointwise.math import sigmoid
from tapgate.kernels.runtime import tiles
from tapgate.kernels.runtime.launch import cdiv, inline, launch, pow2
from tapgate.kernels.runtime.ptx import bound

TAKEN = tl.constexpr(-(2**31))


@dataclass(frozen=True)
class Routing:
    """A router's output, and what follows from it."""

    logits: Tensor  # [rows, experts + 1], maybe strided; the last is the shared expert's gate
    probs: Tensor  # [rows, experts]
    chosen: Tensor  # int32 [rows, used], best first
    weights: Tensor  # [rows, used], summing to 1
    shared_weight: Tensor  # [rows, 1]
    scale: float  # of the routed experts' sum

    @property
    def experts(self) -> int:
        return self.probs.shape[1]

    @property
    def used(self) -> int:
        return self.chosen.shape[1]


@inline
def order_keys(logits: tl.tensor, expert: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """Integers in the logits' order. Even NaN has a place in it, so a choice is always a real expert."""
    bits = logits.to(tl.int32, bitcast=True)
    return tl.where(expert < EXPERTS, tl.maximum(tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), TAKEN + 1), TAKEN)


@inline
def take_best(keys: tl.tensor, expert: tl.tensor) -> tl.tuple:
    """The best expert along the last axis, and the keys without it."""
    top = tl.max(keys, axis=-1, keep_dims=True)
    best = tl.min(tl.where(keys == top, expert, 2**30), axis=-1, keep_dims=True)
    return best, tl.where(expert == best, TAKEN, keys)


@inline
def ranked(
    logits: tl.tensor, rank: tl.tensor, EXPERTS: tl.constexpr, SPAN: tl.constexpr, WARPS: tl.constexpr
) -> tl.tensor:
    """The expert of this rank in one row. Each warp searches a copy of its own, so that they need not wait to meet."""
    RUN: tl.constexpr = min(SPAN, 128)  # what a warp loads at once
    expert = tl.arange(0, SPAN)[None, :]
    place = tl.arange(0, SPAN // RUN)[:, None] * RUN + tl.arange(0, RUN)[None, :] + tl.zeros((WARPS, 1, 1), tl.int32)
    keys = order_keys(tl.reshape(tl.load(logits + place, mask=place < EXPERTS), (WARPS, SPAN)), expert, EXPERTS)
    best = tl.zeros((WARPS, 1), tl.int32)
    for _ in range(bound(rank + 1)):
        best, keys = take_best(keys, expert)
    return tl.max(best)


@inline
def route_rows(
    logits: tl.tensor,
    probs: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    shared_weight: tl.tensor,
    row: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERT_SPAN: tl.constexpr,
    USED: tl.constexpr,
    USED_SPAN: tl.constexpr,
) -> None:
    """Fill a `Routing` for rows [n, 1], whose logits `logits` [n, 1] point at."""
    expert, rank = tl.arange(0, EXPERT_SPAN)[None, :], tl.arange(0, USED_SPAN)[None, :]
    scores = tl.load(logits + expert, mask=expert < EXPERTS, other=-float("inf"))
    keys = order_keys(scores, expert, EXPERTS)
    picks = tl.zeros((row.shape[0], USED_SPAN), tl.int32)
    for index in range(USED):
        best, keys = take_best(keys, expert)
        picks = tl.where(rank == index, best, picks)
    top = tl.max(scores, axis=1, keep_dims=True)
    mass = tl.exp(scores - top)
    tl.store(probs + row * EXPERTS + expert, mass / tl.sum(mass, axis=1, keep_dims=True), mask=expert < EXPERTS)
    picked = tl.where(rank < USED, tl.exp(tl.load(logits + picks) - top), 0.0)
    tl.store(chosen + row * USED + rank, picks, mask=rank < USED)
    tl.store(weights + row * USED + rank, picked / tl.sum(picked, axis=1, keep_dims=True), mask=rank < USED)
    tl.store(shared_weight + row, sigmoid(tl.load(logits + EXPERTS)))


@triton.jit(do_not_specialize=["count"])
def route_kernel(
    logits: tl.tensor,
    stride: tl.tensor,
    probs: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    shared_weight: tl.tensor,
    count: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERT_SPAN: tl.constexpr,
    USED: tl.constexpr,
    USED_SPAN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), count - 1)[:, None]
    route_rows(logits + row * stride, probs, chosen, weights, shared_weight, row, EXPERTS, EXPERT_SPAN, USED, USED_SPAN)


def route(r: Routing) -> None:
    """Softmax, top k and renormalisation."""
    count = len(r.logits)
    launch(
        route_kernel, (cdiv(count, tiles.ROWWISE_ROWS),), r.logits, r.logits.stride(0), r.probs, r.chosen, r.weights,
        r.shared_weight, count, EXPERTS=r.experts, EXPERT_SPAN=pow2(r.experts), USED=r.used, USED_SPAN=pow2(r.used),
        ROWS=tiles.ROWWISE_ROWS, num_warps=1,
    )  # fmt: skip


@inline
def _choices(chosen: tl.tensor, row: tl.tensor, rank: tl.tensor, count: tl.tensor, USED: tl.constexpr) -> tl.tensor:
    """[rows, ranks], padded with a number above every expert's."""
    return tl.load(chosen + row[:, None] * USED + rank, mask=(row[:, None] < count) & (rank < USED), other=2**30)


@triton.jit(do_not_specialize=["count"])
def group_kernel(
    chosen: tl.tensor,
    pairs: tl.tensor,
    sizes: tl.tensor,
    count: tl.tensor,
    USED: tl.constexpr,
    USED_SPAN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program lists one expert's pairs, after those of the experts below it. A row has at most one of them."""
    expert, rank = tl.program_id(0), tl.arange(0, USED_SPAN)[None, :]
    below = tl.zeros((ROWS, USED_SPAN), tl.int32)
    for start in range(0, bound(count), ROWS):
        below += (_choices(chosen, start + tl.arange(0, ROWS), rank, count, USED) < expert).to(tl.int32)
    first = tl.sum(below)
    end = first
    for start in range(0, bound(count), ROWS):
        row = start + tl.arange(0, ROWS)
        own_rank = tl.max(tl.where(_choices(chosen, row, rank, count, USED) == expert, rank, -1), axis=1)
        mine = (own_rank >= 0).to(tl.int32)
        tl.store(pairs + end + tl.cumsum(mine, axis=0) - 1, row * USED + own_rank, mask=mine == 1)
        end += tl.sum(mine, axis=0)
    tl.store(sizes + expert, end - first)


def group(chosen: Tensor, out: Groups) -> None:
    count, used = chosen.shape
    launch(
        group_kernel, (len(out.sizes),), chosen, out.pairs, out.sizes, count,
        USED=used, USED_SPAN=pow2(used), ROWS=tiles.group_rows(used), num_warps=8,
    )  # fmt: skip
