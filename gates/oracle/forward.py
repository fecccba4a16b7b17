"""Running the oracle as a model: tokens in, taps out."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from tapgate.gates.oracle import taps
from tapgate.gates.oracle.arithmetic.exact import Exact
from tapgate.gates.oracle.arithmetic.rounded import Rounding
from tapgate.gates.oracle.error.estimate import Estimate, concat
from tapgate.gates.oracle.error.precision import Precision
from tapgate.gates.oracle.graph.nodes import Context, Key, Node, Stage
from tapgate.gates.oracle.graph.order import in_order, rows_at_once
from tapgate.gates.oracle.graph.timeline import RowChunk, Timeline
from tapgate.gates.oracle.weights import Weights
from tapgate.model.errors import BadInput
from tapgate.model.file import ModelFile
from tapgate.refsets.source import MemoryTaps
from tapgate.refsets.steps import Step


def forward(model: ModelFile, tokens: Sequence[int], device: str = "cpu") -> dict[str, Tensor]:
    """Every tap of the trunk for one sequence, in float64. The logits of all rows are "result_output"."""
    step = Step("trunk", 0, tuple(tokens), tuple(range(len(tokens))), len(tokens))
    return Oracle(model, device).run([step]).taps[0]


class Oracle:
    """Runs any steps of the trunk and the draft. It can be used again, and keeps a small model's decoded weights.

    `stages` replaces the model's definition, for instance by one with a known fault.
    """

    def __init__(self, model: ModelFile, device: str = "cpu", stages: Sequence[Stage] | None = None) -> None:
        self._spec, self._weights = model.spec, Weights(model, device)
        self._stages = stages or taps.stages(model.spec)
        self._nodes = {node.name: node for stage in self._stages for node in stage.nodes}

    def run(
        self,
        steps: Sequence[Step],
        keep: Collection[str] | None = None,
        pairing: str = "zero-row",
        rounding: Rounding | None = None,
    ) -> MemoryTaps:
        """The taps of each tapped step. The arguments are those of `stream`."""
        parts: list[dict[str, list[Tensor]]] = [{} for _ in steps]
        for name, chunk, value in self.stream(steps, keep, pairing, rounding):
            assert chunk.step is not None
            parts[chunk.step].setdefault(name, []).append(value)
        found = MemoryTaps()
        for step, own in zip(steps, parts, strict=True):
            found.add(step, {name: torch.cat(values) for name, values in own.items()})
        return found

    def stream(
        self,
        steps: Sequence[Step],
        keep: Collection[str] | None = None,
        pairing: str = "zero-row",
        rounding: Rounding | None = None,
    ) -> Iterator[tuple[str, RowChunk, Tensor]]:
        """Yield the taps named in `keep`, or all, a stage and a chunk of rows at a time.

        Values are exact, or those of an engine with this `rounding`. A step with `tapped=False` is only history.
        """
        if unknown := set(keep or ()).difference(self._nodes):
            raise BadInput(f"the model has no tap {min(unknown)}")
        chunks = Timeline(steps, pairing, self._spec.vocab).chunks
        tapped = [chunk for chunk in chunks if chunk.step is not None and steps[chunk.step].tapped]
        wanted = {
            (node.name, chunk)
            for stage in self._stages
            for node in stage.nodes
            if keep is None or node.name in keep
            for chunk in tapped
            if chunk.graph == stage.graph and node.shows_at(chunk)
        }
        values = _Values(self._nodes, wanted)
        for stage in self._stages:
            for batch in _batches(stage, chunks, self._weights.device.type):
                for node, together in in_order(stage, batch):
                    if needed := [chunk for chunk in together if (node.name, chunk) in values.inputs]:
                        results = values.compute(node, self._context(stage, node, needed, rounding))
                        yield from ((node.name, chunk, x.value) for chunk, x in results if (node.name, chunk) in wanted)
            self._weights.next_layer()

    def _context(self, stage: Stage, node: Node, chunks: list[RowChunk], rounding: Rounding | None) -> Context:
        if rounding is None:
            return Context(self._weights, stage.layer, Precision(), chunks, Exact)
        return Context(self._weights, stage.layer, rounding.precision, chunks, rounding.arithmetic)


class _Values:
    """Finds what the wanted taps are computed from, and holds each of those values until its last use."""

    def __init__(self, nodes: dict[str, Node], wanted: set[Key]) -> None:
        self.inputs: dict[Key, list[Key]] = {}
        pending = list(wanted)
        while pending:
            name, chunk = key = pending.pop()
            if key not in self.inputs:
                self.inputs[key] = nodes[name].needs(chunk)
                pending += self.inputs[key]
        self._uses = Counter(key for inputs in self.inputs.values() for key in inputs)
        self._held: dict[Key, Estimate] = {}

    def compute(self, node: Node, context: Context) -> list[tuple[RowChunk, Estimate]]:
        chunks = context.chunks
        inputs = [[self._take(key) for key in self.inputs[node.name, chunk]] for chunk in chunks]
        result = node.compute(context, *(concat(column) for column in zip(*inputs, strict=True)))
        parts = list(zip(chunks, result.split([c.rows for c in chunks]) if len(chunks) > 1 else [result], strict=True))
        self._held |= {(node.name, chunk): part for chunk, part in parts if self._uses[node.name, chunk]}
        return parts

    def _take(self, key: Key) -> Estimate:
        self._uses[key] -= 1
        return self._held[key] if self._uses[key] else self._held.pop(key)


def _batches(stage: Stage, chunks: Sequence[RowChunk], device: str) -> Iterator[list[RowChunk]]:
    """Chunks to compute together. A chained draft step waits for the one before it, so they go by their depth."""
    depths: dict[RowChunk, int] = {}
    for chunk in chunks:
        if chunk.graph == stage.graph:
            depths[chunk] = (depths[chunk.earlier[-1].chunk] if chunk.earlier else 0) + chunk.chained
    limit = rows_at_once(stage, device)
    for _, level in itertools.groupby(sorted(depths, key=depths.__getitem__), depths.__getitem__):
        batch, rows = [], 0
        for chunk in level:
            if batch and rows + chunk.rows > limit:
                yield batch
                batch, rows = [], 0
            batch.append(chunk)
            rows += chunk.rows
        yield batch
