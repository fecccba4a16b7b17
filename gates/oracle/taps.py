"""A model's taps. Their properties are the fields of `Node`: ask here, and keep no list of tap names elsewhere."""

from collections.abc import Callable
from functools import cache

from tapgate.gates.oracle import qwen4exp, qwen35
from tapgate.gates.oracle.graph.nodes import Node, Role, Stage
from tapgate.model.errors import BadInput
from tapgate.model.spec import Spec

ARCHITECTURES: dict[str, Callable[[Spec], tuple[Stage, ...]]] = {
    "qwen35": qwen35.stages,
    "qwen35moe": qwen35.stages,
    "qwen3next": qwen35.stages,
    "qwen4exp": qwen4exp.stages,
}


def stages(spec: Spec) -> tuple[Stage, ...]:
    """The whole graph of the model's architecture, in order."""
    if spec.architecture not in ARCHITECTURES:
        raise BadInput(f"the oracle has no definition of {spec.architecture}, only of {' and '.join(ARCHITECTURES)}")
    return ARCHITECTURES[spec.architecture](spec)


@cache
def nodes_by_name(spec: Spec) -> dict[str, tuple[Node, Stage]]:
    """Every node with its stage, in graph order."""
    return {node.name: (node, stage) for stage in stages(spec) for node in stage.nodes}


def tap_nodes(spec: Spec, graph: str) -> list[Node]:
    """The nodes of the trunk or of the draft that have a tap, in graph order."""
    nodes = nodes_by_name(spec).values()
    return [node for node, stage in nodes if stage.graph == graph and node.role is not Role.HIDDEN]


def tap_names(spec: Spec, graph: str) -> list[str]:
    return [node.name for node in tap_nodes(spec, graph)]


def head_input(spec: Spec, graph: str) -> str:
    """The tap whose rows `Oracle.logits` takes."""
    return next(node.inputs[0] for node in tap_nodes(spec, graph) if node.role is Role.HEAD)


def layer_stage(spec: Spec, layer: int) -> Stage:
    """A trunk layer or, at `spec.layers`, the draft."""
    return next(stage for stage in stages(spec) if stage.layer == layer)


def cache_taps(stage: Stage) -> list[str]:
    """The taps that a stage must compute to fill its KV cache, in graph order."""
    needed: set[str] = set()
    for node in reversed(stage.nodes):
        if node.cached or node.name in needed:
            needed |= {node.name, *node.inputs}
    return [node.name for node in stage.nodes if node.name in needed]
