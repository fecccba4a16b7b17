"""Running the oracle as a model: tokens in, taps out."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tapgate.gates.oracle import taps
from tapgate.gates.oracle.arithmetic.exact import Exact
from tapgate.gates.oracle.arithmetic.rounded import Rounding
from tapgate.gates.oracle.error.estimate import Estimate, concat
from tapgate.gates.oracle.error.precision import Precision
from tapgate.gates.oracle.graph.nodes import Context, Key, Role, Stage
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


@dataclass(frozen=True)
class Variant:
    """An engine for the oracle to imitate. The default is the model itself, in float64."""

    rounding: Rounding | None = None
    stages: Sequence[Stage] | None = None  # the model's graph with some ops replaced, as by a known fault


EXACT = Variant()


class Oracle:
    """Runs any steps of the trunk and the draft. It can be used again, and keeps a small model's decoded weights."""

    def __init__(self, model: ModelFile, device: str = "cpu", kept: int = 0, elements: int | None = None) -> None:
        """Variants share the decoding of each tensor of up to `kept` weights, which take 8 bytes each.

        Each batch of rows decodes the weights again. Its widest tap has at most `elements`, if that is given.
        """
        self._elements = elements
        self._spec, self._weights = model.spec, Weights(model, device, kept=kept)
        self._stages = taps.stages(model.spec)

    def run(
        self,
        steps: Sequence[Step],
        keep: Collection[str] | None = None,
        pairing: str = "zero-row",
        variant: Variant = EXACT,
    ) -> MemoryTaps:
        """The taps named in `keep`, or all, of each step. A step with `tapped=False` is only history."""
        parts: list[dict[str, list[Tensor]]] = [{} for _ in steps]
        for name, chunk, (value,) in self.stream(steps, keep, pairing, [variant]):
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
        variants: Sequence[Variant] = (EXACT,),
    ) -> Iterator[tuple[str, RowChunk, list[Tensor]]]:
        """As `run`, but yield each tap a chunk of rows at a time, with its value in each variant, and keep none."""
        chunks = Timeline(steps, pairing, self._spec.vocab).chunks
        wanted = self._wanted(keep, [chunk for chunk in chunks if chunk.step is not None and steps[chunk.step].tapped])
        passes = [_Pass(self._weights, variant, wanted) for variant in variants]
        for stage in self._stages:
            for batch in _batches(stage, chunks, rows_at_once(stage, self._weights.device.type, self._elements)):
                for node, together in in_order(stage, batch):
                    results = [each.compute(node.name, stage.layer, together) for each in passes]
                    for chunk in together:
                        if (node.name, chunk) in wanted:
                            yield node.name, chunk, [result[chunk].value for result in results]
            self._weights.next_layer()

    def logits(self, hidden: Tensor, graph: str = "trunk", variant: Variant = EXACT) -> Tensor:
        """The head alone, on any rows of `taps.head_input`: a whole text's logits may not fit in memory."""
        stages = (stage for stage in variant.stages or self._stages if stage.graph == graph)
        head, layer = next((node, stage.layer) for stage in stages for node in stage.nodes if node.role is Role.HEAD)
        return head.evaluate(_context(self._weights, layer, [], variant.rounding), Estimate.exact(hidden)).value

    def _wanted(self, keep: Collection[str] | None, chunks: Sequence[RowChunk]) -> set[Key]:
        nodes = taps.nodes_by_name(self._spec)
        if unknown := set(keep or ()).difference(nodes):
            raise BadInput(f"the model has no tap {min(unknown)}")
        kept = (nodes[name] for name in (nodes if keep is None else keep))
        return {(node.name, c) for node, stage in kept for c in chunks if c.graph == stage.graph and node.shows_at(c)}


class _Pass:
    """One variant's pass. It computes only what the wanted taps need, and holds each value until its last use."""

    def __init__(self, weights: Weights, variant: Variant, wanted: set[Key]) -> None:
        self._weights, self._rounding = weights, variant.rounding
        stages = variant.stages or taps.stages(weights.model.spec)
        self._nodes = {node.name: node for stage in stages for node in stage.nodes}
        self._inputs: dict[Key, list[Key]] = {}
        pending = list(wanted)
        while pending:
            name, chunk = key = pending.pop()
            if key not in self._inputs:
                self._inputs[key] = self._nodes[name].needs(chunk)
                pending += self._inputs[key]
        self._uses = Counter(key for inputs in self._inputs.values() for key in inputs)
        self._held: dict[Key, Estimate] = {}

    def compute(self, name: str, layer: int, chunks: list[RowChunk]) -> dict[RowChunk, Estimate]:
        if not (chunks := [chunk for chunk in chunks if (name, chunk) in self._inputs]):
            return {}
        inputs = [[self._take(key) for key in self._inputs[name, chunk]] for chunk in chunks]
        context = _context(self._weights, layer, chunks, self._rounding)
        result = self._nodes[name].evaluate(context, *(concat(column) for column in zip(*inputs, strict=True)))
        parts = dict(zip(chunks, result.split([c.rows for c in chunks]) if len(chunks) > 1 else [result], strict=True))
        self._held |= {(name, chunk): part for chunk, part in parts.items() if self._uses[name, chunk]}
        return parts

    def _take(self, key: Key) -> Estimate:
        self._uses[key] -= 1
        return self._held[key] if self._uses[key] else self._held.pop(key)


def _context(weights: Weights, layer: int, chunks: Sequence[RowChunk], rounding: Rounding | None) -> Context:
    if rounding is None:
        return Context(weights, layer, Precision(), chunks, Exact)
    return Context(weights, layer, rounding.precision, chunks, rounding.arithmetic)


def _batches(stage: Stage, chunks: Sequence[RowChunk], limit: int) -> Iterator[list[RowChunk]]:
    """Chunks to compute together. A chained draft step waits for the one before it, so they go by their depth."""
    depths: dict[RowChunk, int] = {}
    for chunk in chunks:
        if chunk.graph == stage.graph:
            depths[chunk] = (depths[chunk.earlier[-1].chunk] if chunk.earlier else 0) + chunk.chained
    for _, level in itertools.groupby(sorted(depths, key=depths.__getitem__), depths.__getitem__):
        batch: list[RowChunk] = []
        rows = 0
        for chunk in level:
            if batch and rows + chunk.rows > limit:
                yield batch
                batch, rows = [], 0
            batch.append(chunk)
            rows += chunk.rows
        yield batch
