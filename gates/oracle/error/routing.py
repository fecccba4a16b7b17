"""Choosing experts, where a near-tie lets a correct engine choose otherwise."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tapgate.gates import pins
from tapgate.gates.oracle import ops
from tapgate.gates.oracle.error import estimate
from tapgate.gates.oracle.error.estimate import Estimate
from tapgate.gates.oracle.error.precision import F32, Precision, one_rounding, underflow

Experts = Callable[[Tensor, Tensor], Estimate]  # from rows [R] and experts [R, n], those experts' outputs [R, n, N]


def scores(logits: Estimate, precision: Precision) -> Estimate:
    """The router's log-probabilities as an engine may rank them: rounded, and all equal where they underflow."""
    log = logits.value.log_softmax(-1).clamp(min=math.log(underflow(precision.working)) + 1)
    rounded = one_rounding(precision.working) + (F32 * (pins.FUNCTION_UNITS - log)).square()
    subnormal = (underflow(precision.working) * (-log).exp()).square()
    return Estimate(log, logits.variance + rounded + subnormal)


@dataclass(frozen=True)
class Choice(Estimate):
    """The chosen experts [R, K], with the scores [R, E] that they were chosen by."""

    scores: Estimate

    def split(self, rows: list[int]) -> list[Estimate]:
        parts = zip(super().split(rows), self.scores.split(rows), strict=True)
        return [Choice(part.value, part.variance, scores) for part, scores in parts]


def choose(logits: Estimate, used: int, precision: Precision) -> Choice:
    """The best experts. A variance of 1 marks a place in the order that another expert could as well have."""
    ranked = scores(logits, precision)
    chosen = ops.top_k(logits.value, used)
    margin, band = _margins(ranked, chosen)
    rivals = (margin.abs() <= band).sum(-1) - 1
    return Choice(chosen, rivals.clamp(max=1).double(), ranked)


def _margins(ranked: Estimate, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """How far each expert outscores each chosen one [R, K, E], and the band of that margin."""
    mine = ranked.map(lambda x: x.gather(1, chosen)[..., None])
    return ranked.value[:, None] - mine.value, estimate.band((ranked.variance[:, None] + mine.variance)[..., None])


def _passed_over(ranked: Estimate, chosen: Tensor) -> Tensor:
    """[R, 1, E]: the experts that were not chosen."""
    return torch.ones_like(ranked.value, dtype=torch.bool).scatter(1, chosen, False)[:, None]


def regret(ranked: Estimate, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, the worst margin by which an expert that was passed over outscores a chosen one, and its band."""
    margin, band = _margins(ranked, chosen)
    margin = (margin.clamp(min=0) * _passed_over(ranked, chosen)).flatten(1)
    band = band.flatten(1)
    worst = (margin / band).argmax(1, keepdim=True)
    return margin.gather(1, worst)[:, 0], band.gather(1, worst)[:, 0]


def swap_share(margin: Tensor, band: Tensor) -> Tensor:
    """The share of a swap's effect that counts as a deviation. It is 0 where the margin allows no swap.

    A swap across a margin of z deviations is as rare as an error of z deviations, so its share is 1 / z.
    """
    deviation = band / (pins.SIGMAS + pins.PEAK_SIGMAS)
    share = (deviation / margin.abs()).clamp(pins.ROUTING_LEAST_SWAP_SHARE, pins.ROUTING_SWAP_SHARE)
    return share.where(margin >= -band, 0)


def _doubt(ranked: Estimate, chosen: Tensor) -> Tensor:
    """[R, E]: that share of each expert's output."""
    share = swap_share(*_margins(ranked, chosen)).where(_passed_over(ranked, chosen), 0)
    return share.amax(1).scatter(1, chosen, share.amax(2))


def allow_swaps(mixed: Estimate, chosen: Tensor, ranked: Estimate, experts: Experts, scale: float) -> Estimate:
    """The engine's routing was not tapped: widen the rows on which it may have taken other experts."""
    doubt = _doubt(ranked, chosen)
    rows = doubt.any(1).nonzero()[:, 0]
    if not len(rows):
        return mixed
    doubt, probs = doubt[rows], ranked.value[rows].exp()
    count = min(int(doubt.count_nonzero(1).max()), pins.ROUTING_RIVALS * chosen.shape[1])
    rivals, taken = ops.top_k(probs * (doubt > 0), count), probs.gather(1, chosen[rows])
    shares = (probs.maximum(taken[:, -1:]) * doubt).gather(1, rivals) / taken.sum(1, keepdim=True)
    swaps = (scale * shares[..., None] * experts(rows, rivals).value).square().sum(1)
    return Estimate(mixed.value, mixed.variance.index_add(0, rows, swaps))


def weights(probs: Estimate, chosen: Tensor, precision: Precision) -> Estimate:
    mine = probs.map(lambda x: x.gather(1, chosen))
    y, total = ops.routing_weights(probs.value, chosen), mine.value.sum(-1, keepdim=True)
    others = mine.variance.sum(-1, keepdim=True) - mine.variance
    variance = (((1 - y).square() * mine.variance + y.square() * others) / total.square()).clamp(0, 1)
    return Estimate(
        y, variance + precision.result(y.square(), times=pins.SCALED_ROUNDINGS, f32_units=pins.FUNCTION_UNITS)
    )
