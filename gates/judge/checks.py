"""The comparisons themselves: a tap against the oracle, and against a reference."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from tapgate.gates import pins
from tapgate.gates.judge.evaluate import Evaluator, batches, busy_chunks
from tapgate.gates.judge.outcome import Score
from tapgate.gates.judge.pooled.probes import Probes
from tapgate.gates.judge.pooled.suite import Pooled, PooledTests
from tapgate.gates.judge.shared_matmuls import Task
from tapgate.gates.oracle.error import estimate, routing, selection
from tapgate.gates.oracle.error.estimate import Estimate, concat
from tapgate.gates.oracle.graph.nodes import Key, Node, Role, Stage
from tapgate.gates.oracle.graph.timeline import RowChunk


class Check:
    """Visits the stages in order. Each row's figures stay on the device until its stage ends."""

    def __init__(self, chunks: Sequence[RowChunk], *evaluators: Evaluator) -> None:
        self.chunks, self.evaluators = chunks, evaluators
        self.run, self.plan = evaluators[0].run, evaluators[0].plan
        computed = {name for evaluator in evaluators for name, _ in evaluator.plan.computed}
        self.stages = {
            i for i, stage in enumerate(self.plan.stages) if any(node.name in computed for node in stage.nodes)
        }
        self.scores: dict[Key, Score] = {}
        self.totals: dict[str, Score] = {}  # each tap's scores, joined
        self.rows: dict[Key, tuple[np.ndarray, np.ndarray]] = {}  # each row's error and band
        self.tied: dict[str, tuple[int, int]] = {}
        self.pooled: dict[str, Pooled] = {}
        self._pending: list[tuple[str, dict[RowChunk, int], Tensor]] = []

    def fails(self, name: str) -> bool:
        return self.totals[name].ratio > 1 or (name in self.pooled and bool(self.pooled[name].failed))

    def passes(self, name: str) -> bool:
        """The tap did not fail, though it could have."""
        if name not in self.totals or self.fails(name):
            return False
        return self.totals[name].conclusive_rows > 0 or self.reach(name) < pins.GROSS_FAULT

    def reach(self, name: str) -> float:
        """The smallest gain error that would have failed this tap, in one row or in all together."""
        measures = self.pooled[name].measures if name in self.pooled else []
        return min([self.totals[name].reach, *(m.reach for m in measures if m.test == "gain" and not m.where)])

    def rows_of(self, index: int) -> int:
        """How many rows the oracle computes in a stage."""
        busy = busy_chunks(self.plan.stages[index], self.chunks, self.evaluators)
        return len(self.evaluators) * sum(chunk.rows for chunk in busy)

    def judge_stage(self, index: int, device: str) -> Task:
        stage = self.plan.stages[index]
        for evaluator in self.evaluators:
            evaluator.prefetch(stage, self.chunks)
        for node, chunks in batches(stage, self.chunks, self.evaluators, device):
            yield from self._judge_node(stage, node, chunks)
        self._collect()

    def _judge_node(self, stage: Stage, node: Node, chunks: Sequence[RowChunk]) -> Task:
        judged = [chunk for chunk in chunks if (node.name, chunk) in self.plan.targets]
        taps = [evaluator.taps(node.name, judged) for evaluator in self.evaluators]
        rows = {chunk: 1 if node.state else min(len(side[i].value) for side in taps) for i, chunk in enumerate(judged)}
        tails = rows if node.role is Role.HEAD else None
        calls = [evaluator.calls(stage, node, chunks, tails) for evaluator in self.evaluators]
        if matmuls := [call for side in calls for call in side if call.matrix]:
            yield matmuls
        results = [evaluator.keep(node, calls.pop(0)) for evaluator in self.evaluators]
        self.observe(node, results[0])
        if judged:
            found = [
                concat([x[None] if node.state else x[-rows[c] :] for x, c in zip(side, judged, strict=True)])
                for side in taps
            ]
            expected = [[side[chunk][None] if node.state else side[chunk] for chunk in judged] for side in results]
            self._pending.append((node.name, rows, torch.stack(self.compare(node, rows, found, expected))))

    def observe(self, node: Node, results: Mapping[RowChunk, Estimate]) -> None:
        """Called with the oracle's values of every node, tapped or not."""

    def compare(
        self, node: Node, rows: Mapping[RowChunk, int], found: list[Estimate], expected: list[list[Estimate]]
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For each row: the error, its band, the norm that both are relative to, and 1 for a near-tie."""
        raise NotImplementedError

    def _collect(self) -> None:
        if not self._pending:
            return
        figures, start = torch.cat([figures for _, _, figures in self._pending], 1).cpu().numpy(), 0
        for name, counts, _ in self._pending:
            node = self.plan.nodes[name]
            for chunk, rows in counts.items():
                assert chunk.step is not None
                error, band, norm, tied = figures[:, start : start + rows]
                start += rows
                self.rows[name, chunk] = error, band
                first = 0 if node.state and node.role is Role.CARRIED else chunk.rows - rows
                score = self.scores[name, chunk] = Score.of(chunk.step, chunk.offset + first, error, band, norm)
                self.totals[name] = self.totals[name].joined(score) if name in self.totals else score
                if node.role.is_choice or (node.role is Role.HEAD and len(self.evaluators) > 1):
                    ties, seen = self.tied.get(name, (0, 0))
                    self.tied[name] = ties + int(tied.sum()), seen + score.rows
        self._pending.clear()


def _rows(difference: Tensor, variance: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return difference.flatten(1).norm(dim=1), estimate.band(variance.flatten(1)), value.flatten(1).norm(dim=1)


def _scores(choices: Sequence[Estimate]) -> Estimate:
    return concat([choice.scores for choice in choices if isinstance(choice, routing.Choice)])


def _blocks(chosen: Estimate, expected: Sequence[Estimate]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A choice of blocks against the scores. It reads earlier rows, so it comes one chunk at a time."""
    [choice] = expected
    assert isinstance(choice, selection.BlockChoice)
    margin, band = selection.regret(choice.scores, chosen.value)
    best = choice.scores.value.amax(1).where(band > 0, 1)
    return margin, band, best, ((margin > 0) & (margin <= band)).double()


def _in_order_of(oracle: Estimate, tap: Estimate) -> Estimate:
    """An engine lists a row's experts [R, K, ...] in any order. Give each of the oracle's the nearest that is left.

    Distances are in deviations. Otherwise the noise of a loud channel could decide the order.
    """
    count, used = oracle.value.shape[:2]
    expected, found = (side.map(lambda x: x.reshape(count, used, -1)) for side in (oracle, tap))
    order = torch.empty(count, 0, dtype=torch.long, device=oracle.value.device)
    for place in range(used):
        wanted = expected[:, place, None]
        distances = ((found.value - wanted.value).square() / (found.variance + wanted.variance)).nansum(-1).nan_to_num()
        order = torch.cat([order, distances.scatter(1, order, math.inf).argmin(1, keepdim=True)], 1)
    return tap[torch.arange(count, device=order.device)[:, None], order]


class OracleCheck(Check):
    """Each tap against the oracle's result from the run's own inputs: row by row, and pooled."""

    def __init__(self, chunks: Sequence[RowChunk], evaluator: Evaluator, probes: Probes | None = None) -> None:
        super().__init__(chunks, evaluator)
        self.tests = PooledTests(self.run, self.plan, probes)
        self.pooled = self.tests.taps

    def judge_stage(self, index: int, device: str) -> Task:
        yield from super().judge_stage(index, device)
        self.tests.finish(index)

    def observe(self, node: Node, results: Mapping[RowChunk, Estimate]) -> None:
        self.tests.observe(node, results)

    def compare(
        self, node: Node, rows: Mapping[RowChunk, int], found: list[Estimate], expected: list[list[Estimate]]
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        tap = found[0]
        if node.role is Role.BLOCKS:
            return _blocks(tap, expected[0])
        if node.role is Role.CHOICE:
            margin, band = routing.regret(_scores(expected[0]), tap.value)
            return margin, band, torch.ones_like(band), ((margin > 0) & (margin <= band)).double()
        oracle, unordered = concat(expected[0]), any(self.plan.unordered(node.name, chunk) for chunk in rows)
        if unordered:
            tap = _in_order_of(oracle, tap)
        difference = Estimate(tap.value - oracle.value, tap.variance + oracle.variance)
        error, band, norm = _rows(difference.value, difference.variance, oracle.value)
        if unordered:
            in_doubt = self.evaluators[0].order_in_doubt
            doubts = [in_doubt[c] if self.plan.unordered(node.name, c) else band.new_zeros(c.rows) for c in rows]
            band = band.masked_fill(torch.cat(doubts) > 0, math.inf)
        self.tests.add(node, rows, difference, oracle.value, band)
        return error, band, norm, torch.zeros_like(band)


class ReferenceCheck(Check):
    """Each tap against the reference's, less the difference that the oracle gives for the two layers' inputs.

    That difference is zero where the run was started from the reference's input and state.
    """

    def __init__(self, chunks: Sequence[RowChunk], evaluator: Evaluator, reference: Evaluator) -> None:
        super().__init__(chunks, evaluator, reference)
        self._chosen: dict[RowChunk, tuple[Tensor, Tensor]] = {}
        self._routed: set[str] = set()

    def judge_stage(self, index: int, device: str) -> Task:
        self._chosen, self._routed = {}, set()
        for node in self.plan.stages[index].nodes:
            if node.role is Role.CHOICE or self._routed.intersection(node.inputs):
                self._routed.add(node.name)
        yield from super().judge_stage(index, device)

    def compare(
        self, node: Node, rows: Mapping[RowChunk, int], found: list[Estimate], expected: list[list[Estimate]]
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        chunks = list(rows)
        if node.role is Role.BLOCKS:  # what follows is held to each side's own choice, so the two need not agree
            return _blocks(found[0], expected[0])
        if node.role is Role.CHOICE:
            ours, theirs = (tap.value.split([chunk.rows for chunk in chunks]) for tap in found)
            self._chosen |= dict(zip(chunks, zip(ours, theirs, strict=True), strict=True))
            margin, band = _other_choice([_scores(side) for side in expected], [tap.value for tap in found])
            differs = _differ(found[0].value, found[1].value)
            return margin * differs, band, torch.ones_like(band), (differs & (margin <= band)).double()
        oracles = [concat(side) for side in expected]
        sides = [
            Estimate(tap.value - o.value, tap.variance + o.variance) for tap, o in zip(found, oracles, strict=True)
        ]
        if node.role is Role.PER_EXPERT:
            sides = [self._by_expert(side, chunks, which) for which, side in enumerate(sides)]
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
                [self._left_out(p, len(o.value), band) for p, o in zip(chunks, expected[0], strict=True)]
            )
            band, tied = band.masked_fill(left_out, math.inf), tied.masked_fill(left_out, 0)
        return error, band, norm, tied

    def _by_expert(self, x: Estimate, chunks: list[RowChunk], side: int) -> Estimate:
        order = torch.cat([self._chosen[chunk][side] for chunk in chunks]).argsort(1)
        return x[torch.arange(len(order), device=order.device)[:, None], order]

    def _left_out(self, chunk: RowChunk, rows: int, like: Tensor) -> Tensor:
        """The last `rows` rows: whether the two sides took different experts there."""
        if chunk not in self._chosen:
            return like.new_zeros(rows, dtype=torch.bool)
        return _differ(*self._chosen[chunk])[-rows:]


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
