"""Computing a plan: a layer at a time, each op on the rows of many steps at once."""

from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from tapgate.gates.judge.dependencies import Input, OraclePlan
from tapgate.gates.judge.runs import Run
from tapgate.gates.oracle.arithmetic.estimated import Estimated
from tapgate.gates.oracle.error.estimate import Estimate, concat
from tapgate.gates.oracle.graph.nodes import Arithmetic, Context, Node, Role, Stage
from tapgate.gates.oracle.graph.order import in_order, rows_at_once
from tapgate.gates.oracle.graph.timeline import RowChunk
from tapgate.gates.oracle.weights import Weights


class Evaluator:
    """Holds each value from when it is computed or read until its last use."""

    def __init__(self, run: Run, plan: OraclePlan, weights: Weights, arithmetic: Arithmetic = Estimated) -> None:
        self.run, self.plan, self._weights, self._arithmetic = run, plan, weights, arithmetic
        self._values: dict[Input, Estimate] = {}
        self._uses = plan.uses.copy()
        self.order_in_doubt: dict[RowChunk, Tensor] = {}  # the rows of the last routing whose order is nearly tied

    def evaluate(
        self, stage: Stage, node: Node, chunks: Sequence[RowChunk], last_rows: Mapping[RowChunk, int] | None = None
    ) -> dict[RowChunk, Estimate]:
        """The node at those of these chunks that the plan computes. A head takes only each chunk's `last_rows`."""
        chunks = [chunk for chunk in chunks if (node.name, chunk) in self.plan.computed]
        if not chunks:
            return {}
        inputs = [[self._take(item) for item in self.plan.inputs[node.name, chunk]] for chunk in chunks]
        rows = [last_rows[chunk] if last_rows else chunk.rows for chunk in chunks]
        if last_rows:
            inputs = [[x[-count:] for x in given] for given, count in zip(inputs, rows, strict=True)]
        context = Context(self._weights, stage.layer, self.run.precision_of(chunks[0]), chunks, self._arithmetic)
        result = node.evaluate(context, *(concat(column) for column in zip(*inputs, strict=True)))
        parts = dict(zip(chunks, result.split(rows) if len(chunks) > 1 else [result], strict=True))
        for chunk, part in parts.items():
            if node.role is Role.CHOICE and not self.plan.taps.has(node.name, chunk):
                self.order_in_doubt[chunk] = part.variance.amax(1)
            if self._uses[node.name, chunk, None]:
                self._values[node.name, chunk, None] = part
        return parts

    def tap(self, name: str, chunk: RowChunk) -> Estimate:
        """The run's own tap, kept if a later op needs it."""
        item = (name, chunk, self.plan.taps)
        value = self._values.get(item) or self.plan.taps.read(name, chunk)
        if self._uses[item]:
            self._values[item] = value
        return value

    def _take(self, item: Input) -> Estimate:
        name, chunk, taps = item
        if taps and item not in self._values:
            self._values[item] = taps.read(name, chunk)
        self._uses[item] -= 1
        return self._values[item] if self._uses[item] else self._values.pop(item)


def batches(
    stage: Stage, chunks: Sequence[RowChunk], evaluators: Sequence[Evaluator], device: str
) -> Iterator[tuple[Node, list[RowChunk]]]:
    """The stage's nodes with the chunks to compute together, in an order in which every input is ready."""
    busy = [
        chunk
        for chunk in chunks
        if chunk.graph == stage.graph
        and any((node.name, chunk) in evaluator.plan.computed for evaluator in evaluators for node in stage.nodes)
    ]
    for wave in _waves(stage, busy, evaluators, device):
        yield from in_order(stage, wave)


def _waves(
    stage: Stage, chunks: Sequence[RowChunk], evaluators: Sequence[Evaluator], device: str
) -> Iterator[list[RowChunk]]:
    limit = rows_at_once(stage, device)
    wave: list[RowChunk] = []
    for chunk in chunks:
        if wave and (
            sum(other.rows for other in wave) + chunk.rows > limit
            or any(evaluator.run.precision_of(chunk) != evaluator.run.precision_of(wave[0]) for evaluator in evaluators)
            or any(_fed_by_oracle(stage, chunk, evaluator.plan) for evaluator in evaluators)
        ):
            yield wave
            wave = []
        wave.append(chunk)
    if wave:
        yield wave


def _fed_by_oracle(stage: Stage, chunk: RowChunk, plan: OraclePlan) -> bool:
    """Whether a chained step waits for the whole of the step before it."""
    feeds = (plan.inputs.get((node.name, chunk), ()) for node in stage.nodes if node.role is Role.CARRIED)
    return chunk.chained and any(taps is None for feed in feeds for _, _, taps in feed)
