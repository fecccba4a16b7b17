"""The comparisons themselves: a tap against the oracle, and against a reference."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tapgate.gates.judge.evaluate import Evaluator, batches
from tapgate.gates.judge.outcome import Score
from tapgate.gates.oracle.error import estimate, routing
from tapgate.gates.oracle.error.estimate import Estimate, concat
from tapgate.gates.oracle.graph.nodes import Key, Node, Role
from tapgate.gates.oracle.graph.timeline import RowChunk


class Check:
    """Visits the stages in order. Each row's figures stay on the device until its stage ends."""

    def __init__(self, pieces: Sequence[RowChunk], *evaluators: Evaluator) -> None:
        self.pieces, self.evaluators = pieces, evaluators
        self.plan = evaluators[0].plan
        self.scores: dict[Key, Score] = {}
        self.rows: dict[Key, tuple[np.ndarray, np.ndarray]] = {}  # each row's error and band
        self.tied: dict[str, tuple[int, int]] = {}
        self._pending: list[tuple[str, dict[RowChunk, int], Tensor]] = []

    @property
    def failed(self) -> bool:
        return any(score.ratio > 1 for score in self.scores.values())

    @property
    def passed(self) -> bool:
        """Nothing failed, though something could have."""
        return not self.failed and any(score.conclusive_rows for score in self.scores.values())

    def run(self, index: int, device: str) -> None:
        stage = self.plan.stages[index]
        for node, pieces in batches(stage, self.pieces, self.evaluators, device):
            judged = [piece for piece in pieces if (node.name, piece) in self.plan.targets]
            taps = [[evaluator.tap(node.name, piece) for piece in judged] for evaluator in self.evaluators]
            rows = {
                piece: 1 if node.state else min(len(side[i].value) for side in taps) for i, piece in enumerate(judged)
            }
            tails = rows if node.role is Role.HEAD else None
            results = [evaluator.evaluate(stage, node, pieces, tails) for evaluator in self.evaluators]
            if judged:
                found = [
                    concat([x[None] if node.state else x[-rows[p] :] for x, p in zip(side, judged, strict=True)])
                    for side in taps
                ]
                expected = [[side[piece][None] if node.state else side[piece] for piece in judged] for side in results]
                self._pending.append((node.name, rows, torch.stack(self.compare(node, judged, found, expected))))
        self._collect()

    def compare(
        self, node: Node, pieces: list[RowChunk], found: list[Estimate], expected: list[list[Estimate]]
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For each row: the error, its band, the norm that both are relative to, and 1 for a near-tie."""
        raise NotImplementedError

    def _collect(self) -> None:
        if not self._pending:
            return
        figures, start = torch.cat([figures for _, _, figures in self._pending], 1).cpu().numpy(), 0
        for name, counts, _ in self._pending:
            node = self.plan.nodes[name]
            for piece, rows in counts.items():
                assert piece.step is not None
                error, band, norm, tied = figures[:, start : start + rows]
                start += rows
                self.rows[name, piece] = error, band
                first = 0 if node.state and node.role is Role.CARRIED else piece.rows - rows
                score = self.scores[name, piece] = Score.of(piece.step, piece.offset + first, error, band, norm)
                if node.role is Role.CHOICE or (node.role is Role.HEAD and len(self.evaluators) > 1):
                    ties, seen = self.tied.get(name, (0, 0))
                    self.tied[name] = ties + int(tied.sum()), seen + score.rows
        self._pending.clear()


def _rows(difference: Tensor, variance: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return difference.flatten(1).norm(dim=1), estimate.band(variance.flatten(1)), value.flatten(1).norm(dim=1)


def _scores(choices: Sequence[Estimate]) -> Estimate:
    return concat([choice.scores for choice in choices if isinstance(choice, routing.Choice)])


class OracleCheck(Check):
    """Each tap against the oracle's result from the run's own inputs."""

    def compare(
        self, node: Node, pieces: list[RowChunk], found: list[Estimate], expected: list[list[Estimate]]
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        tap = found[0]
        if node.role is Role.CHOICE:
            margin, band = routing.regret(_scores(expected[0]), tap.value)
            return margin, band, torch.ones_like(band), ((margin > 0) & (margin <= band)).double()
        oracle = concat(expected[0])
        error, band, norm = _rows(tap.value - oracle.value, tap.variance + oracle.variance, oracle.value)
        if node.role is Role.PER_EXPERT and any(self.plan.unordered(node.name, piece) for piece in pieces):
            evaluator = self.evaluators[0]
            doubts = [
                evaluator.order_in_doubt[p] if self.plan.unordered(node.name, p) else band.new_zeros(p.rows)
                for p in pieces
            ]
            band = band.masked_fill(torch.cat(doubts) > 0, math.inf)
        return error, band, norm, torch.zeros_like(band)


class ReferenceCheck(Check):
    """Each tap against the reference's, less the difference that the oracle gives for the two layers' inputs.

    That difference is zero where the run was started from the reference's input and state.
    """

    def __init__(self, pieces: Sequence[RowChunk], evaluator: Evaluator, reference: Evaluator) -> None:
        super().__init__(pieces, evaluator, reference)
        self._chosen: dict[RowChunk, tuple[Tensor, Tensor]] = {}
        self._routed: set[str] = set()

    def run(self, index: int, device: str) -> None:
        self._chosen, self._routed = {}, set()
        for node in self.plan.stages[index].nodes:
            if node.role is Role.CHOICE or self._routed.intersection(node.inputs):
                self._routed.add(node.name)
        super().run(index, device)

    def compare(
        self, node: Node, pieces: list[RowChunk], found: list[Estimate], expected: list[list[Estimate]]
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        if node.role is Role.CHOICE:
            ours, theirs = (tap.value.split([piece.rows for piece in pieces]) for tap in found)
            self._chosen |= dict(zip(pieces, zip(ours, theirs, strict=True), strict=True))
            margin, band = _other_choice([_scores(side) for side in expected], [tap.value for tap in found])
            differs = _differ(found[0].value, found[1].value)
            return margin * differs, band, torch.ones_like(band), (differs & (margin <= band)).double()
        oracles = [concat(side) for side in expected]
        sides = [
            Estimate(tap.value - o.value, tap.variance + o.variance) for tap, o in zip(found, oracles, strict=True)
        ]
        if node.role is Role.PER_EXPERT:
            sides = [self._by_expert(side, pieces, which) for which, side in enumerate(sides)]
        error, band, norm = _rows(
            sides[0].value - sides[1].value, sides[0].variance + sides[1].variance, oracles[1].value
        )
        tied = torch.zeros_like(band)
        if node.role is Role.HEAD:
            best = [tap.value.argmax(1, keepdim=True) for tap in found]
            margin, allowed = _other_choice(oracles, best)
            differs = _differ(*best)
            worse = differs & (margin / allowed > (error / band).clamp(min=1))
            error, band, tied = margin.where(worse, error), allowed.where(worse, band), (differs & ~worse).double()
        if node.name in self._routed:
            left_out = torch.cat(
                [self._left_out(p, len(o.value), band) for p, o in zip(pieces, expected[0], strict=True)]
            )
            band, tied = band.masked_fill(left_out, math.inf), tied.masked_fill(left_out, 0)
        return error, band, norm, tied

    def _by_expert(self, x: Estimate, pieces: list[RowChunk], side: int) -> Estimate:
        order = torch.cat([self._chosen[piece][side] for piece in pieces]).argsort(1)
        return x[torch.arange(len(order), device=order.device)[:, None], order]

    def _left_out(self, piece: RowChunk, rows: int, like: Tensor) -> Tensor:
        """The last `rows` rows: whether the two sides took different experts there."""
        if piece not in self._chosen:
            return like.new_zeros(rows, dtype=torch.bool)
        return _differ(*self._chosen[piece])[-rows:]


def _differ(ours: Tensor, theirs: Tensor) -> Tensor:
    return (ours.sort(1).values != theirs.sort(1).values).any(1)


def _other_choice(scores: list[Estimate], chosen: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The worse of the two sides' margins against its own choice, and its band from both sides' error."""
    variance = scores[0].variance + scores[1].variance
    (ours, our_band), (theirs, their_band) = (
        routing.regret(Estimate(side.value, variance), choice) for side, choice in zip(scores, chosen, strict=True)
    )
    first = ours / our_band >= theirs / their_band
    return ours.where(first, theirs), our_band.where(first, their_band)
