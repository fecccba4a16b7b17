"""Computing a plan: a layer at a time, each op on the rows of many steps at once."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from tapgate.gates.judge.dependencies import Input, OraclePlan
from tapgate.gates.judge.runs import Run
from tapgate.gates.judge.shared_matmuls import Call
from tapgate.gates.oracle.error.estimate import Estimate, concat
from tapgate.gates.oracle.error.precision import Precision
from tapgate.gates.oracle.graph.nodes import Context, Matmul, Node, Role, Stage
from tapgate.gates.oracle.graph.order import in_order, rows_at_once
from tapgate.gates.oracle.graph.timeline import RowChunk
from tapgate.gates.oracle.weights import Weights


class Evaluator:
    """Holds each value from when it is computed or read until its last use."""

    def __init__(self, run: Run, plan: OraclePlan, weights: Weights) -> None:
        self.run, self.plan, self._weights = run, plan, weights
        self._values: dict[Input, Estimate] = {}
        self._uses = plan.uses.copy()
        self.order_in_doubt: dict[RowChunk, Tensor] = {}  # the rows of the last routing whose order is nearly tied

    def prefetch(self, stage: Stage, chunks: Sequence[RowChunk]) -> None:
        """Start fetching the matrices that the plan multiplies by in this stage."""
        context = Context(self._weights, stage.layer, self.run.precision, chunks)
        for node in stage.nodes:
            if isinstance(node.compute, Matmul) and any((node.name, chunk) in self.plan.computed for chunk in chunks):
                self._weights.prefetch(context.named(node.compute.matrix))

    def calls(
        self, stage: Stage, node: Node, chunks: Sequence[RowChunk], last_rows: Mapping[RowChunk, int] | None = None
    ) -> list[Call]:
        """The node at those of these chunks that the plan computes: one call for each precision.

        A head takes only each chunk's `last_rows`.
        """
        by_precision: dict[Precision, list[RowChunk]] = defaultdict(list)
        for chunk in chunks:
            if (node.name, chunk) in self.plan.computed:
                by_precision[self.run.precision_of(chunk)].append(chunk)
        calls = []
        for precision, own in by_precision.items():
            inputs = [[self._take(item) for item in self.plan.inputs[node.name, chunk]] for chunk in own]
            rows = [last_rows[chunk] if last_rows else chunk.rows for chunk in own]
            if last_rows:
                inputs = [[x[-count:] for x in given] for given, count in zip(inputs, rows, strict=True)]
            columns = tuple(concat(column) for column in zip(*inputs, strict=True))
            context = Context(self._weights, stage.layer, precision, own)
            calls.append(Call(node, *node.in_own_precision(context, columns), rows))
        return calls

    def keep(self, node: Node, calls: Sequence[Call]) -> dict[RowChunk, Estimate]:
        """The results of these calls, in the order of their chunks. Later ops take them from here."""
        parts = {chunk: part for call in calls for chunk, part in call.parts()}
        for chunk, part in parts.items():
            if node.role is Role.CHOICE and not self.plan.taps.has(node.name, chunk):
                self.order_in_doubt[chunk] = part.variance.amax(1)
            if self._uses[node.name, chunk, None]:
                self._values[node.name, chunk, None] = part
        return {chunk: parts[chunk] for chunk in sorted(parts, key=lambda chunk: chunk.index)}

    def taps(self, name: str, chunks: Sequence[RowChunk]) -> list[Estimate]:
        """The run's own tap at each chunk, kept if a later op needs it."""
        taps = self.plan.taps
        read = taps.read_all(name, [chunk for chunk in chunks if (name, chunk, taps) not in self._values])
        self._values |= {(name, chunk, taps): value for chunk, value in read.items() if self._uses[name, chunk, taps]}
        return [read.get(chunk) or self._values[name, chunk, taps] for chunk in chunks]

    def _take(self, item: Input) -> Estimate:
        name, chunk, taps = item
        if taps and item not in self._values:
            self._values[item] = taps.read(name, chunk)
        self._uses[item] -= 1
        return self._values[item] if self._uses[item] else self._values.pop(item)


def busy_chunks(stage: Stage, chunks: Sequence[RowChunk], evaluators: Sequence[Evaluator]) -> list[RowChunk]:
    """Those at which some of the stage is computed."""
    return [
        chunk
        for chunk in chunks
        if chunk.graph == stage.graph
        and any((node.name, chunk) in evaluator.plan.computed for evaluator in evaluators for node in stage.nodes)
    ]


def batches(
    stage: Stage, chunks: Sequence[RowChunk], evaluators: Sequence[Evaluator], device: str
) -> Iterator[tuple[Node, list[RowChunk]]]:
    """The stage's nodes with the chunks to compute together, in an order in which every input is ready."""
    for wave in _waves(stage, busy_chunks(stage, chunks, evaluators), evaluators, device):
        yield from in_order(stage, wave)


def _waves(
    stage: Stage, chunks: Sequence[RowChunk], evaluators: Sequence[Evaluator], device: str
) -> Iterator[list[RowChunk]]:
    """A wave's results are all rounded to one type, since the pooled tests allow for that type a wave at a time."""
    limit, runs = rows_at_once(stage, device), [evaluator.run for evaluator in evaluators]
    wave: list[RowChunk] = []
    for chunk in chunks:
        if wave and (
            sum(other.rows for other in wave) + chunk.rows > limit
            or any(run.precision_of(chunk).working != run.precision_of(wave[0]).working for run in runs)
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
