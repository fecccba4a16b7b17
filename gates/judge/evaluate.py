"""Computing a plan: a layer at a time, each op on the rows of many steps at once."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from tapgate.gates.judge.dependencies import Input, Plan
from tapgate.gates.judge.runs import Run
from tapgate.gates.oracle.error.estimate import Estimate, concat
from tapgate.gates.oracle.graph.nodes import Context, Node, Role, Stage
from tapgate.gates.oracle.graph.timeline import RowChunk
from tapgate.gates.oracle.weights.gguf import Weights

# Of the widest tap, in one batch of rows. A CPU decodes slowly, so it takes more rows for each decoding.
ELEMENTS_AT_ONCE = {"cuda": 1 << 21, "cpu": 1 << 24}
LEAST_ROWS = 32


class Evaluator:
    """Holds each value from when it is computed or read until its last use."""

    def __init__(self, run: Run, plan: Plan, weights: Weights) -> None:
        self.run, self.plan, self._weights = run, plan, weights
        self._values: dict[Input, Estimate] = {}
        self._uses = plan.uses.copy()
        self.order_in_doubt: dict[RowChunk, Tensor] = {}  # the rows of the last routing whose order is nearly tied

    def evaluate(
        self, stage: Stage, node: Node, pieces: Sequence[RowChunk], last_rows: Mapping[RowChunk, int] | None = None
    ) -> dict[RowChunk, Estimate]:
        """The node at those of these pieces that the plan computes. A head takes only each piece's `last_rows`."""
        pieces = [piece for piece in pieces if (node.name, piece) in self.plan.computed]
        if not pieces:
            return {}
        inputs = [[self._take(item) for item in self.plan.inputs[node.name, piece]] for piece in pieces]
        rows = [last_rows[piece] if last_rows else piece.rows for piece in pieces]
        if last_rows:
            inputs = [[x[-count:] for x in given] for given, count in zip(inputs, rows, strict=True)]
        context = Context(self._weights, stage.layer, self.run.precision_of(pieces[0]), pieces)
        result = node.compute(context, *(concat(column) for column in zip(*inputs, strict=True)))
        parts = dict(zip(pieces, result.split(rows) if len(pieces) > 1 else [result], strict=True))
        for piece, part in parts.items():
            if node.role is Role.CHOICE and not self.plan.taps.has(node.name, piece):
                self.order_in_doubt[piece] = part.variance.amax(1)
            if self._uses[node.name, piece, None]:
                self._values[node.name, piece, None] = part
        return parts

    def tap(self, name: str, piece: RowChunk) -> Estimate:
        """The run's own tap, kept if a later op needs it."""
        item = (name, piece, self.plan.taps)
        value = self._values.get(item) or self.plan.taps.read(name, piece)
        if self._uses[item]:
            self._values[item] = value
        return value

    def _take(self, item: Input) -> Estimate:
        name, piece, taps = item
        if taps and item not in self._values:
            self._values[item] = taps.read(name, piece)
        self._uses[item] -= 1
        return self._values[item] if self._uses[item] else self._values.pop(item)


def batches(
    stage: Stage, pieces: Sequence[RowChunk], evaluators: Sequence[Evaluator], device: str
) -> Iterator[tuple[Node, list[RowChunk]]]:
    """The stage's nodes with the pieces to compute together, in an order in which every input is ready."""
    busy = [
        piece
        for piece in pieces
        if piece.graph == stage.graph
        and any((node.name, piece) in evaluator.plan.computed for evaluator in evaluators for node in stage.nodes)
    ]
    for wave in _waves(stage, busy, evaluators, device):
        for by_piece, group in itertools.groupby(stage.nodes, lambda node: node.reach is not None):
            nodes = list(group)
            for together in [[piece] for piece in wave] if by_piece else [wave]:
                yield from ((node, together) for node in nodes)


def _waves(
    stage: Stage, pieces: Sequence[RowChunk], evaluators: Sequence[Evaluator], device: str
) -> Iterator[list[RowChunk]]:
    widest = max(math.prod(node.shape) for node in stage.nodes if not node.state)
    limit = max(LEAST_ROWS, ELEMENTS_AT_ONCE[device] // widest)
    wave: list[RowChunk] = []
    for piece in pieces:
        if wave and (
            sum(other.rows for other in wave) + piece.rows > limit
            or any(evaluator.run.precision_of(piece) != evaluator.run.precision_of(wave[0]) for evaluator in evaluators)
            or any(_fed_by_oracle(stage, piece, evaluator.plan) for evaluator in evaluators)
        ):
            yield wave
            wave = []
        wave.append(piece)
    if wave:
        yield wave


def _fed_by_oracle(stage: Stage, piece: RowChunk, plan: Plan) -> bool:
    """Whether a chained step waits for the whole of the step before it."""
    feeds = (plan.inputs.get((node.name, piece), ()) for node in stage.nodes if node.role is Role.CARRIED)
    return piece.chained and any(taps is None for feed in feeds for _, _, taps in feed)
