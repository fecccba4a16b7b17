"""Which taps a dump keeps, and their shapes. All of it follows from the oracle's graph."""

from collections.abc import Collection, Sequence
from functools import cache

from tapgate.gates.oracle.graph.nodes import Role
from tapgate.gates.oracle.taps import stages, tap_nodes
from tapgate.model.spec import Spec
from tapgate.refsets.source import stem_of
from tapgate.refsets.steps import Step
from tapgate.tools.dump.script import fed_positions

ROWS = -1  # a shape's first axis, when it counts rows


@cache
def all_taps(spec: Spec, graph: str) -> dict[str, tuple[int, ...]]:
    """The shape of every tap of the trunk, or of the draft."""
    nodes = tap_nodes(spec, graph)
    if graph == "draft":  # llama.cpp has never named the draft's attention gate, so no set holds it
        nodes = [node for node in nodes if node.op != "gate_sigmoid"]
    return {node.name: node.shape if node.state else (ROWS, *node.shape) for node in nodes}


def tap_of(spec: Spec, op: str, layer: int) -> str | None:
    """The tap of this op in a trunk layer or the draft, or else outside the layers. The op may be a tap's own stem."""
    names = _taps_by_op(spec)
    return names.get((op, layer)) or (names.get((op, -1)) if layer < spec.layers else None)


@cache
def _taps_by_op(spec: Spec) -> dict[tuple[str, int], str]:
    nodes = [(node, stage.layer) for stage in stages(spec) for node in stage.nodes if node.role is not Role.HIDDEN]
    return {(op, layer): node.name for node, layer in nodes for op in (node.op, stem_of(node.name))}


class _Chosen:
    """One graph's taps in the chosen layers, the embedding and the head."""

    def __init__(self, spec: Spec, graph: str, layers: Collection[int]) -> None:
        chosen = [stage for stage in stages(spec) if stage.graph == graph and stage.layer in (-1, *layers)]
        taps = all_taps(spec, graph)
        nodes = [node for stage in chosen for node in stage.nodes if node.name in taps]
        inputs = {name for stage in chosen for name in stage.inputs if name in taps}
        self.whole = {node.name for node in nodes} | inputs
        self.cached = {node.name for node in nodes if node.cached}
        self.outgoing = {node.name for node in nodes if node.state and node.role is not Role.CARRIED}


def wanted_taps(steps: Sequence[Step], spec: Spec, layers: Collection[int], pairing: str) -> list[set[str]]:
    """For each step, its own taps if it is tapped, and the history that later tapped steps need from it."""
    chosen = {graph: _Chosen(spec, graph, layers) for graph in ("trunk", "draft")}
    wanted: list[set[str]] = []
    following: dict[tuple[str, int], Step] = {}  # each graph's next step in each slot
    attended: set[tuple[str, int]] = set()  # where a tapped step is still to come
    fed: set[tuple[int, int]] = set()  # the slot and position of each hidden row that a tapped draft step takes
    for step in reversed(steps):
        key, taps = (step.graph, step.slot), chosen[step.graph]
        names = set(taps.whole if step.tapped else taps.cached if key in attended else ())
        after = following.get(key)
        if after and after.tapped and after.chained:
            names.add("draft.h_nextn")
        if step.graph == "trunk":
            if after and after.tapped and after.start > 0:
                names |= taps.outgoing
            if rows := fed & {(step.slot, position) for position in step.positions}:
                names.add("h_nextn")
                fed -= rows
        elif step.tapped:
            fed |= {(step.slot, position) for position in fed_positions(step, pairing)}
        if step.start == 0:
            attended.discard(key)
        elif step.tapped:
            attended.add(key)
        following[key] = step
        wanted.append(names)
    return wanted[::-1]
