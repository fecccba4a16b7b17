"""Choosing blocks of keys, where a near-tie lets a correct engine choose otherwise.

The ReLU leaves many scores at exactly 0, so true ties are common too, and an engine may break them in any way.
Shapes: R rows, B blocks, K blocks used, T cached rows, G the query heads of one KV head, D a head's width.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tapgate.gates.oracle import ops
from tapgate.gates.oracle.error import estimate, routing
from tapgate.gates.oracle.error.estimate import Estimate
from tapgate.gates.oracle.error.precision import Precision

_CERTAIN = 100.0  # a log of odds that leaves nothing to the other keys, and does not overflow


@dataclass(frozen=True)
class BlockChoice(Estimate):
    """The chosen blocks [R, K], with the scores [R, B] that they were chosen by: -inf for a block yet to come."""

    scores: Estimate


def choose(products: Estimate, seen: Tensor, used: int, precision: Precision) -> BlockChoice:
    """From the scaled products [heads, R, B] of queries and keys, and the number of blocks that each row sees."""
    scores = estimate.weighted_sum(estimate.carried(torch.relu, products), 0, precision)
    scores = scores.map(lambda x: torch.nn.functional.pad(x, (0, 1)))  # a first row has no block at all
    scores = Estimate(ops.hide_unseen(scores.value, seen), scores.variance)
    best = Estimate.exact(ops.best_blocks(scores.value, used))
    return BlockChoice(best.value, best.variance, scores)


def _margins(scores: Estimate, taken: Tensor) -> tuple[Tensor, Tensor]:
    """How far a block that was passed over outscores a chosen one, and the band of that margin: [R, B, 2].

    All pairs would be too many, so each block meets two rivals from the other side of the cut: the nearest, and the
    one whose band reaches furthest. With no rival, the margin is -inf.
    """
    seen, reach = scores.value > -math.inf, estimate.band(scores.variance[..., None])

    def rivals(side: Tensor, sign: int) -> Estimate:
        nearness = torch.stack([sign * scores.value, sign * scores.value + reach], -1)
        found = scores.map(lambda x: x.gather(1, nearness.where(side[..., None], -math.inf).argmax(1)))
        return Estimate(found.value.where(side.any(1, keepdim=True), -sign * math.inf), found.variance)[:, None]

    own, chosen = scores[..., None], taken[..., None]
    best_passed, worst_chosen = rivals(seen & ~taken, 1), rivals(seen & taken, -1)
    margin = torch.where(chosen, best_passed.value - own.value, own.value - worst_chosen.value)
    variance = own.variance + torch.where(chosen, best_passed.variance, worst_chosen.variance)
    return margin.where(seen[..., None], -math.inf), estimate.band(variance[..., None])


def regret(scores: Estimate, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, the worst margin by which a block that was passed over outscores a chosen one, and its band.

    Nothing excuses a place that was left empty: each counts as a margin of 1, with a band of 0.
    """
    seen = scores.value > -math.inf
    taken = ops.is_chosen(chosen, seen.shape[1]) & seen
    margin, band = (x.flatten(1) for x in _margins(scores, taken))
    worst = (margin / band).argmax(1, keepdim=True)
    margin, band = margin.gather(1, worst)[:, 0], band.gather(1, worst)[:, 0]
    empty = seen.sum(1).clamp(max=chosen.shape[1]) - taken.sum(1)
    return margin.clamp(min=0).where(empty == 0, empty), band.where((empty == 0) & (margin != -math.inf), 0)


@dataclass(frozen=True)
class Selection:
    """The cached rows that each row attends to, unless they lie in its future."""

    visible: Tensor  # [R, T]
    blocks: Tensor  # [T]: a number below T that is equal within each block
    doubt: Tensor | None  # [R, T]: the share of a swap of that block that counts as a deviation, as for an expert

    @staticmethod
    def of(chosen: Estimate, rows: slice, blocks: Tensor, tail: Tensor, count: int) -> "Selection":
        """For `count` rows, from these `rows` of a choice: as many, or one for all. A tapped choice leaves no doubt."""
        taken = ops.is_chosen(chosen.value[rows], int(blocks.max()) + 1)
        visible, doubt = (taken[:, blocks] | tail).expand(count, -1), None
        if isinstance(chosen, BlockChoice):
            scores = chosen.scores[rows]
            last = scores.value.shape[1] - 1
            shares = routing.swap_share(*_margins(scores, ops.is_chosen(chosen.value[rows], last + 1))).amax(-1)
            doubt = shares[:, blocks.clamp(max=last)].expand(count, -1) if shares.any() else None
        return Selection(visible, blocks.unique_consecutive(return_inverse=True)[1], doubt)

    def part(self, rows: slice, cached: int) -> "Selection":
        doubt = None if self.doubt is None else self.doubt[rows, :cached]
        return Selection(self.visible[rows, :cached], self.blocks[:cached], doubt)

    def swaps(self, scores: Tensor, v: Tensor, out: Tensor) -> Tensor | float:
        """The variance of attention's output [G, R, D] from the blocks in doubt. `scores` [G, R, T] are not masked.

        A block that comes or goes moves the output by its weight, times its values' distance from the others'. The
        output stands for the others, until the block's weight is so large that the output is mostly the block.
        """
        if self.doubt is None:
            return 0.0
        total = ops.hide_future(scores, self.visible).logsumexp(-1, keepdim=True)
        p = (scores - total).clamp(max=_CERTAIN).exp()
        weight = torch.zeros_like(p).index_add_(-1, self.blocks, p).index_select(-1, self.blocks)
        joined = torch.where(self.visible, 1, 1 + weight)  # a block that comes in dilutes itself too
        p, weight = p / joined, weight / joined
        own = self.doubt.square() * weight * p
        others = (own * weight).sum(-1, keepdim=True)
        return estimate.spread(own, v, out) + others * estimate.spread(v.new_full((1, len(v)), 1 / len(v)), v, out)
