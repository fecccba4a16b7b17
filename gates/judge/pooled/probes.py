"""Finding how the taps would move if an untapped op were a little too large, or if the engine had a known fault.

A probe changes some nodes, and recomputes only what lies between them and the next taps. It takes every other value
from the run of the right oracle. Kernels are shared between layers, so a sample of layers and rows is enough.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tapgate.gates.judge.dependencies import Input, OraclePlan
from tapgate.gates.judge.diagnose.signatures import FAULTS
from tapgate.gates.judge.diagnose.signatures.fault import Fault, then
from tapgate.gates.oracle.arithmetic.exact import Exact
from tapgate.gates.oracle.error.estimate import Estimate, concat
from tapgate.gates.oracle.error.precision import Precision
from tapgate.gates.oracle.error.selection import BlockChoice, regret
from tapgate.gates.oracle.graph.nodes import Context, Key, Node, OpKind, Role, Stage
from tapgate.gates.oracle.graph.order import ELEMENTS_AT_ONCE, in_order, rows_at_once
from tapgate.gates.oracle.graph.timeline import RowChunk
from tapgate.gates.oracle.weights import Weights
from tapgate.model.spec import Spec

MOST_DECODE_ROWS = 9  # a step of at most this many rows is taken to have run the decode kernels
SAMPLE_ROWS = 128  # of prefill steps
SAMPLE_STEPS = 16  # of decode steps
DEEPEST = 8  # a tap that is computed through more stages than this is not probed
GAIN = 1 / 32

_WEIGHTED = (OpKind.NORM, OpKind.PROJECTION, OpKind.DECAY, OpKind.ROUTER, OpKind.EXPERTS)


def has_gain(node: Node) -> bool:
    """Whether a gain error in this op is looked for when it has no tap."""
    return node.kind is OpKind.ATTENTION or (node.kind in _WEIGHTED and node.weight is not None)


def is_decode(chunk: RowChunk) -> bool:
    return chunk.offset == 0 and chunk.last and chunk.rows <= MOST_DECODE_ROWS


@dataclass(eq=False)
class FaultProbe:
    nodes: Mapping[str, Node]  # those that it changes
    fault: Fault | None = None  # with none, it scales one op
    inputs: dict[Key, list[Input]] = field(default_factory=dict)  # of all that it may change
    values: dict[Key, Estimate] = field(default_factory=dict)

    @property
    def op(self) -> Node:
        return next(iter(self.nodes.values()))


class Probes:
    """Give it the right oracle's values with `keep`, and ask for `directions` as each stage ends."""

    def __init__(self, plan: OraclePlan, chunks: Sequence[RowChunk], weights: Weights) -> None:
        self._plan, self._weights = plan, weights
        self._stage = {node.name: index for index, stage in enumerate(plan.stages) for node in stage.nodes}
        judged = {chunk for _, chunk in plan.targets}
        self._chunks = _sample([chunk for chunk in chunks if chunk in judged], weights.model.spec)
        scope = self._scope()
        probes = [*self._of_ops(scope), *self._of_faults()]
        for probe in probes:
            self._trace(probe, scope)
        self._probes = [probe for probe in probes if probe.inputs]
        self._last_use: dict[Key, int] = {}  # the stage after which a value is dropped
        for key, inputs in (item for probe in self._probes for item in probe.inputs.items()):
            for used in (key, *((name, chunk) for name, chunk, taps in inputs if taps is None)):
                self._last_use[used] = max(self._last_use.get(used, 0), self._stage[key[0]])
        self._right: dict[Key, Estimate] = {}
        self._read: dict[Key, Estimate] = {}

    @property
    def needed(self) -> set[Key]:
        """What the right oracle must compute for the probes."""
        return set(self._last_use)

    def wants(self, key: Key) -> bool:
        return key in self._last_use

    def keep(self, key: Key, value: Estimate) -> None:
        if key in self._last_use:
            self._right[key] = Estimate.exact(value.value) if type(value) is Estimate else value

    def directions(self, index: int) -> Iterator[tuple[FaultProbe, str, dict[RowChunk, Tensor]]]:
        """For each probe and each tap of this stage that it moves: the move, for the whole fault or a gain of 1."""
        stage = self._plan.stages[index]
        chunks = [chunk for chunk in self._chunks if chunk.graph == stage.graph]
        busy = [probe for probe in self._probes if any(self._stage[name] == index for name, _ in probe.inputs)]
        body = replace(stage, nodes=tuple(node for node in stage.nodes if node.role is not Role.HEAD))
        at_once = rows_at_once(body, self._weights.device.type) // max(1, sum(chunk.rows for chunk in chunks))
        for start in range(0, len(busy), max(1, at_once)):
            probes = busy[start : start + max(1, at_once)]  # together, they share each decoding of the weights
            for node, together in in_order(stage, chunks):
                self._compute(stage, node, list(itertools.product(probes, together)))
            for probe in probes:
                yield from self._moves(probe, stage, chunks)
                probe.values = {key: x for key, x in probe.values.items() if self._last_use[key] > index}
        self._right = {key: x for key, x in self._right.items() if self._last_use[key] > index}
        self._read.clear()

    def _scope(self) -> list[Key]:
        """The sampled taps and what they are computed from, in the plan's order."""
        alike: dict[tuple, list[set[Key]]] = defaultdict(list)
        for stage in self._plan.stages:
            taps = [(node, chunk) for node in stage.nodes for chunk in self._chunks]
            taps = [(node, chunk) for node, chunk in taps if (node.name, chunk) in self._plan.targets]
            taps = [(node, chunk) for node, chunk in taps if node.role is not Role.HEAD] or taps
            likeness = (stage.graph, tuple(node.op for node in stage.nodes), frozenset(node.op for node, _ in taps))
            alike[likeness].append({(node.name, chunk) for node, chunk in taps})
        scope: set[Key] = set()
        for stages in alike.values():
            for index in {0, len(stages) // 2, len(stages) - 1}:
                needed = {key for key in self._plan.needed_for(stages[index]) if key[1] in self._chunks}
                if len({self._stage[name] for name, _ in needed}) <= DEEPEST:
                    scope |= needed
        return [key for key in self._plan.inputs if key in scope and self._plan.nodes[key[0]].role is not Role.CHOICE]

    def _of_ops(self, scope: Sequence[Key]) -> Iterator[FaultProbe]:
        scaled = then(lambda x: x * (1 + GAIN))
        ops: dict[tuple[str, str], dict[str, Node]] = defaultdict(dict)
        for name in dict.fromkeys(key[0] for key in scope if key not in self._plan.targets):
            node, stage = self._plan.nodes[name], self._plan.stages[self._stage[name]]
            if has_gain(node):
                ops[stage.graph, node.op][name] = scaled(node, stage, self._weights.model) or node
        return (FaultProbe(nodes) for nodes in ops.values())

    def _of_faults(self) -> Iterator[FaultProbe]:
        return (FaultProbe(fault.changed_nodes(self._weights.model), fault) for fault in FAULTS)

    def _trace(self, probe: FaultProbe, scope: Sequence[Key]) -> None:
        """Find what the probe may change. Routing stays as it was, and so do the blocks, unless it is about them."""
        for key in scope:
            if self._plan.nodes[key[0]].role is Role.BLOCKS and not (probe.fault and probe.fault.selects):
                continue
            inputs = self._plan.inputs[key]
            if (node := probe.nodes.get(key[0])) and (not probe.fault or probe.fault.applies(key[1])):
                found = [self._plan.resolve(needed, node) for needed in node.needs(key[1])]
                if all(found):
                    probe.inputs[key] = list(filter(None, found))
            elif any(taps is None and (name, chunk) in probe.inputs for name, chunk, taps in inputs):
                probe.inputs[key] = inputs

    def _compute(self, stage: Stage, node: Node, jobs: Sequence[tuple[FaultProbe, RowChunk]]) -> None:
        by_op: dict[int, list[tuple[FaultProbe, RowChunk]]] = defaultdict(list)
        for probe, chunk in jobs:
            inputs = probe.inputs.get((node.name, chunk))
            if inputs is not None and (
                node.name in probe.nodes or any(taps is None and (n, c) in probe.values for n, c, taps in inputs)
            ):
                by_op[id(probe.nodes.get(node.name))].append((probe, chunk))
        for same in by_op.values():
            elements = math.prod(node.shape) * len(self._right[node.name, same[0][1]].value)
            step = 1 if node.reach else max(1, ELEMENTS_AT_ONCE[self._weights.device.type] // elements)
            for start in range(0, len(same), step):
                self._evaluate(stage, same[0][0].nodes.get(node.name, node), same[start : start + step])

    def _evaluate(self, stage: Stage, node: Node, jobs: Sequence[tuple[FaultProbe, RowChunk]]) -> None:
        right = [self._right[node.name, chunk].value for _, chunk in jobs]
        inputs = [[self._input(probe, item) for item in probe.inputs[node.name, chunk]] for probe, chunk in jobs]
        if node.role is Role.HEAD:
            inputs = [[x[-len(logits) :] for x in given] for given, logits in zip(inputs, right, strict=True)]
        columns = [_joined(column) for column in zip(*inputs, strict=True)]
        context = Context(self._weights, stage.layer, Precision(), [chunk for _, chunk in jobs], Exact)
        result = node.compute(context, *columns)
        parts = result.split([len(x) for x in right]) if len(jobs) > 1 else [result]
        for (probe, chunk), part, before in zip(jobs, parts, right, strict=True):
            if node.name not in probe.nodes or not torch.allclose(part.value, before, rtol=1e-10, atol=0):
                probe.values[node.name, chunk] = part

    def _input(self, probe: FaultProbe, item: Input) -> Estimate:
        name, chunk, taps = item
        if taps is None:
            return probe.values.get((name, chunk)) or self._right[name, chunk]
        if (name, chunk) not in self._read:
            self._read[name, chunk] = Estimate.exact(taps.read(name, chunk).value)
        return self._read[name, chunk]

    def _moves(
        self, probe: FaultProbe, stage: Stage, chunks: Sequence[RowChunk]
    ) -> Iterator[tuple[FaultProbe, str, dict[RowChunk, Tensor]]]:
        for node in stage.nodes:
            keys = [
                key for chunk in chunks if (key := (node.name, chunk)) in probe.values and key in self._plan.targets
            ]
            if keys and node.role is Role.BLOCKS:
                yield probe, node.name, {key[1]: _excess(self._right[key], probe.values[key]) for key in keys}
            elif keys:
                unit = 1 if probe.fault else GAIN
                yield probe, node.name, {k[1]: (probe.values[k].value - self._right[k].value) / unit for k in keys}


def _excess(right: Estimate, chosen: Estimate) -> Tensor:
    """A choice has no direction. This is how far each row's margin exceeds its band."""
    assert isinstance(right, BlockChoice)
    return torch.sub(*regret(right.scores, chosen.value))


def _joined(parts: Sequence[Estimate]) -> Estimate:
    return concat(parts) if len(parts) == 1 else Estimate.exact(torch.cat([part.value for part in parts]))


def _sample(chunks: Sequence[RowChunk], spec: Spec) -> dict[RowChunk, None]:
    """The first rows of prefill, the first decode steps, and the first chunk in each other situation."""
    sample: dict[RowChunk, None] = {}
    taken: Counter[tuple[str, bool]] = Counter()
    seen = set()
    for chunk in chunks:
        decode, situation = is_decode(chunk), (*_situation(chunk), _is_sparse(chunk, spec))
        if taken[chunk.graph, decode] < (SAMPLE_STEPS if decode else SAMPLE_ROWS) or situation not in seen:
            sample[chunk] = None
            taken[chunk.graph, decode] += 1 if decode else chunk.rows
            seen.add(situation)
    return sample


def _is_sparse(chunk: RowChunk, spec: Spec) -> bool:
    """Whether sparse attention must leave out a block in every row."""
    return spec.indexer is not None and chunk.start >= spec.indexer.budget + max(spec.draft_key_block, *spec.key_blocks)


def _situation(chunk: RowChunk) -> tuple:
    """What decides whether a fault in the state, the draft's feed or the head can show in a chunk."""
    own = (chunk.graph, chunk.rows == 1, chunk.offset == 0, chunk.last, chunk.chained, chunk.replaces is None)
    if not chunk.earlier or chunk.offset:
        return own
    kept = chunk.earlier[-1]
    return (*own, kept.stop == kept.chunk.rows, kept.stop == 1, kept.chunk.start == 0, kept.chunk.offset == 0)
