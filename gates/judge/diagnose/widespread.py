"""One cause that fails many ops: casts that truncate, a weight type's decoder, or other weights than the model's."""

from collections.abc import Collection, Iterable
from pathlib import Path

import torch

from tapgate.gates.judge.checks import Check
from tapgate.gates.judge.diagnose.hypotheses import Explanation, Hypotheses
from tapgate.gates.judge.diagnose.noise import looks_like_noise
from tapgate.gates.judge.diagnose.symptoms import ALIKE
from tapgate.gates.oracle.error.precision import unit
from tapgate.gates.oracle.graph.nodes import Key, OpKind
from tapgate.gates.oracle.taps import nodes_by_name

# These decide only which advice is given.
WIDESPREAD = 0.7  # of the ops, or of the layers, that could have the fault
LEAST_OPS = 3
CUT_SHORT = (0.5, 10.0)  # roundoffs by which truncation shrinks a tap: 0.7 for each cast on the way

_MATMULS = (OpKind.EMBEDDING, OpKind.PROJECTION, OpKind.ROUTER, OpKind.EXPERTS)


def truncation(hypotheses: Hypotheses, key: Key, failing: Collection[str]) -> Explanation | None:
    """Most ops fall short by a roundoff or a few."""
    right = hypotheses.right
    if (dtype := right.run.precision.working) == torch.float32:
        return None
    gains = {name: pooled.pattern.gain / unit(dtype) for name, pooled in right.pooled.items() if pooled.pattern}
    short = {name for name, gain in gains.items() if CUT_SHORT[0] < -gain < CUT_SHORT[1]}
    if key[0] not in short or not _are_most_ops(right, short, (name for name in gains if gains[name])):
        return None
    advice = f"most results are a little too small: casts to {right.run.precision.activations} may truncate, not round"
    return Explanation(_alike_in_size(right, key[0], short.intersection(failing)), advice=(advice,))


def wrong_weights(hypotheses: Hypotheses, key: Key, failing: Collection[str]) -> Explanation | None:
    """Most taps that read one type of weights fail, or those that read any have noise that no rounding explains."""
    right, types = hypotheses.right, _types_read(hypotheses)
    spoilt = _alike_in_size(right, key[0], (name for name in failing if types.get(name)))
    if key[0] not in spoilt:
        return None
    file = Path(hypotheses.weights.model.path).name
    cure = f"the engine may run other weights than those of {file}, such as the original checkpoint"
    for kind in sorted(set.intersection(*(types[name] for name in spoilt))):
        if _are_most_ops(right, spoilt, (name for name in types if kind in types[name])):
            advice = f"most ops that read {kind} weights fail: check that decoder. Or {cure}: give -m what it loaded"
            return Explanation(spoilt, advice=(advice,))
    if _is_noise_throughout(right, key[0], spoilt):
        advice = f"noise that no rounding explains, wherever weights are read: {cure}, or decode them wrongly"
        return Explanation(spoilt, advice=(f"{advice}. Give -m what it loaded",))
    return None


def _types_read(hypotheses: Hypotheses) -> dict[str, set[str]]:
    """For each tap, the stored types of the matrices that it is computed through."""
    plan, model = hypotheses.right.plan, hypotheses.weights.model
    stored = {}
    for name, (node, stage) in nodes_by_name(model.spec).items():
        tensor = model.tensors.get(f"blk.{stage.layer}.{node.weight}") or model.tensors.get(node.weight or "")
        if tensor and node.kind in _MATMULS:
            stored[name] = tensor.type
    keys = _first_keys(hypotheses.right)
    return {name: {stored[op] for op, _ in plan.own_span(key) if op in stored} for name, key in keys.items()}


def _is_noise_throughout(check: Check, first: str, spoilt: Collection[str]) -> bool:
    """In the embedding, or in most layers. A wrong state or cache is noise too, but only in one mixer's layers."""
    nodes, keys = check.plan.nodes, _first_keys(check)
    noisy = {name for name in spoilt if looks_like_noise(check, name)}
    alike = [name for name in check.totals if nodes[name].op == nodes[first].op]
    mixers = {node.part for node in nodes.values() if node.reach and node.part}
    spanned = [nodes[name] for tap in noisy for name, _ in check.plan.own_span(keys[tap])]
    one_mixer = len(mixers) > 1 and len({node.part for node in spanned if node.reach and node.part}) == 1
    in_most_layers = len(alike) > 1 and len(noisy.intersection(alike)) > max(1, WIDESPREAD * len(alike))
    return first in noisy and (nodes[first].kind is OpKind.EMBEDDING or (in_most_layers and not one_mixer))


def _first_keys(check: Check) -> dict[str, Key]:
    return {name: (name, chunk) for name, chunk in reversed(check.scores)}


def _are_most_ops(check: Check, some: Iterable[str], every: Iterable[str]) -> bool:
    found, possible = ({check.plan.nodes[name].op for name in names} for names in (some, every))
    return len(found) >= max(LEAST_OPS, WIDESPREAD * len(possible))


def _alike_in_size(check: Check, first: str, names: Iterable[str]) -> set[str]:
    return {name for name in names if check.totals[name].relative <= ALIKE * check.totals[first].relative}
