"""Failures that come from how the taps were saved or declared, and not from the engine."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace

from torch import Tensor

from tapgate.gates.judge.checks import Check
from tapgate.gates.judge.diagnose.hypotheses import Explanation, Hypotheses
from tapgate.gates.judge.runs import Run
from tapgate.gates.oracle.graph.nodes import Key, Node, OpKind, Role
from tapgate.gates.oracle.taps import stages
from tapgate.model.errors import BadInput
from tapgate.refsets.foreign.open import apply_map
from tapgate.refsets.foreign.reorder import CHOICES
from tapgate.refsets.source import Edited

_PAIR = "an engine whose layers return (hidden, residual) has the layer's output in their sum: save that"
_RANKS = (2, 4, 8, 16)
_UNWRITTEN = 0.1  # a tap with this share of zeros lacks some of its values, not terms of each


def slip(hypotheses: Hypotheses, key: Key, failing: Collection[str]) -> Explanation | None:
    """Another reading of the taps under which this one passes, with the other failing taps that it mends."""
    for run, explanation in _readings(hypotheses, key):
        try:
            if hypotheses.mended([key[0]], run):
                return replace(explanation, taps=hypotheses.mended(failing, run))
        except BadInput:  # the steps themselves rule it out
            continue
    return _half_of_a_pair(hypotheses, key, failing) or _shard(hypotheses.right, key)


def other_convention(hypotheses: Hypotheses, key: Key, failing: Collection[str]) -> Explanation | None:
    """Where the references disagree about the draft, the engine may follow another one than it declares."""
    model, run = hypotheses.weights.model, hypotheses.right.run
    for other in model.spec.conventions.others() if model.spec.has_conventions and key[1].graph == "draft" else ():
        graph = stages(model.following([other]).spec)
        if hypotheses.mended([key[0]], run, graph):
            return Explanation(hypotheses.mended(failing, run, graph), hint=f"it fits --convention {other}")
    return None


def _readings(hypotheses: Hypotheses, key: Key) -> Iterator[tuple[Run, Explanation]]:
    (name, chunk), run, spec = key, hypotheses.right.run, hypotheses.weights.model.spec
    nodes = hypotheses.right.plan.nodes
    assert chunk.step is not None
    if chunk.graph == "draft":
        other = "shifted" if run.pairing == "zero-row" else "zero-row"
        yield replace(run, pairing=other), Explanation(hint=f"it fits --pairing {other}")

    saved = run.source.read(chunk.step, name).flatten().double()  # torch cannot compare FP8
    for option, (_, other) in CHOICES.items():
        reordered = apply_map(run.source, spec, {option: other})
        if not reordered.read(chunk.step, name).flatten().double().equal(saved):
            cure = f'the engine is right in another order: put "{option}": "{other}" in a name map, given with --names'
            yield replace(run, source=reordered), Explanation(advice=(cure,))

    node = nodes[name]
    if node.kind in (OpKind.L2_NORM, OpKind.ROPE) and not node.cached and node.head_dim:
        factor, scaled = math.sqrt(node.head_dim), {other for other in nodes if nodes[other].op == node.op}
        unscaled = Edited(run.source, {}, lambda name, tap: _times(tap, factor) if name in scaled else tap)
        cure = f"{node.op} already carries its 1/sqrt({node.head_dim}): save it before that scale, or multiply it back"
        yield replace(run, source=unscaled), Explanation(advice=(cure,))


def _times(tap: Tensor, factor: float) -> Tensor:
    return (tap.double() * factor).to(tap.dtype)


def _half_of_a_pair(hypotheses: Hypotheses, key: Key, failing: Collection[str]) -> Explanation | None:
    """A layer's output that is really one of its two terms."""
    run, nodes = hypotheses.right.run, hypotheses.right.plan.nodes
    node = nodes[key[0]]
    if not _is_layer_output(node):
        return None
    outputs = [other for other in nodes.values() if _is_layer_output(other)]
    for index, term in enumerate(node.inputs):
        as_term = replace(run, source=Edited(run.source, {other.name: other.inputs[index] for other in outputs}))
        if hypotheses.retry([term], as_term).passes(term):
            others = hypotheses.retry([*failing, *(other.inputs[index] for other in outputs)], as_term)
            taps = {
                name for name in failing if others.passes(nodes[name].inputs[index] if nodes[name] in outputs else name)
            }
            return Explanation(taps, advice=(f"{node.name} holds only {term}; {_PAIR}",))
    return None


def _is_layer_output(node: Node) -> bool:
    return node.kind is OpKind.SUM and node.role is Role.OUTPUT


def _shard(check: Check, key: Key) -> Explanation | None:
    """One tensor-parallel rank's part of a tap: some of its heads, or its terms of a sum."""
    name, chunk = key
    node, source = check.plan.nodes[name], check.run.source
    assert chunk.step is not None
    rows = 1 if node.state else source.steps[chunk.step].rows
    tap = source.read(chunk.step, name)
    saved, whole = tap.numel(), rows * math.prod(node.shape)
    if saved == 2 * whole and _is_layer_output(node):
        return Explanation(advice=(f"it holds twice the values; {_PAIR}",))
    if saved and whole / saved in _RANKS and whole / saved != rows:
        cure = f"it holds 1/{whole // saved} of the values, as one tensor-parallel rank does: gather the shards first"
        return Explanation(advice=(cure,))

    if saved == whole and (tap.double() == 0).sum() < _UNWRITTEN * whole and _is_partial_sum(check, node):
        cure = "it looks like part of a sum, such as one tensor-parallel rank's: save it after the all-reduce"
        return Explanation(advice=(cure,))
    return None


def _is_partial_sum(check: Check, node: Node) -> bool:
    """Some of a sum's independent terms fall short of it by as much, in gain, as their squared error."""
    score, pattern = check.totals[node.name], check.pooled[node.name].pattern if node.name in check.pooled else None
    is_reduced = node.part and node.shape == check.plan.stages[0].nodes[0].shape
    if not (is_reduced and pattern and score.value_squares and -0.95 < pattern.gain < -0.3):
        return False
    return abs(score.error_squares / score.value_squares / -pattern.gain - 1) < 0.2
