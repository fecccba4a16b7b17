"""A fault, and the usual ways in which one changes an op."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from tapgate.gates.judge.diagnose.signatures.known import KNOWN_FAULTS
from tapgate.gates.oracle import taps
from tapgate.gates.oracle.error.estimate import Estimate
from tapgate.gates.oracle.graph.nodes import Context, Node, Op, Stage
from tapgate.gates.oracle.graph.timeline import RowChunk
from tapgate.model.file import ModelFile
from tapgate.model.spec import Spec

Change = Callable[[Node, Stage, ModelFile], Node | None]  # None leaves the node as it is

_ROW_NORMS = ("attn_norm", "attn_post_norm", "Qcur_normed", "Kcur_normed", "h_nextn", "mtp_enorm", "mtp_hnorm")
STREAM_NORMS = ("hc_attn_norm", "hc_ffn_norm", "hc_head_norm", "ple_key_normed", "ple_query_normed", "ple_conv_normed")
NORMS = (*_ROW_NORMS, *STREAM_NORMS, "indexer_q_normed", "indexer_pool_k_new")
ROPES = ("Qcur", "Kcur")


@dataclass(frozen=True)
class Fault:
    """One form of a known fault. Forms of the same fault share an id."""

    id: str  # a key of `KNOWN_FAULTS`
    ops: tuple[str, ...]
    change: Change
    graph: str | None = None  # only the trunk's ops, or only the draft's
    possible: Callable[[Spec], bool] = lambda spec: True
    applies: Callable[[RowChunk], bool] = lambda chunk: True  # false where it is sure to change nothing
    shows_at: str | None = None  # the op to name if it fails too, though an earlier one fails first
    rounds: bool = False  # it only rounds, as a right engine of a coarser precision also does
    silences: bool = False  # it zeroes quiet channels, as quantizing them beside a loud one also does
    selects: bool = False  # it changes which keys are attended to, as a right engine on a tie also does

    @property
    def title(self) -> str:
        return KNOWN_FAULTS[self.id].title

    def changed_nodes(self, model: ModelFile) -> dict[str, Node]:
        """The faulty nodes: none if the model cannot have the fault."""
        if not self.possible(model.spec):
            return {}
        nodes = taps.nodes_by_name(model.spec).values()
        own = ((node, stage) for node, stage in nodes if node.op in self.ops and self.graph in (None, stage.graph))
        return {node.name: faulty for node, stage in own if (faulty := self.change(node, stage, model))}

    def inject(self, model: ModelFile) -> tuple[tuple[Stage, ...], set[str]]:
        """The faulty graph, and the names of the nodes that differ."""
        changed = self.changed_nodes(model)
        return with_nodes(taps.stages(model.spec), changed), set(changed)

    def together_with(self, other: "Fault", model: ModelFile) -> "Fault":
        """Both in one engine. Where both change a node, one that sets the op's fields goes before one that wraps it."""
        changed = {fault: fault.changed_nodes(model) for fault in (self, other)}

        def change(node: Node, stage: Stage, model: ModelFile) -> Node | None:
            own = [fault for fault in changed if node.name in changed[fault]]
            for fault in sorted(own, key=lambda f: type(changed[f][node.name].compute) is not type(node.compute)):
                node = fault.change(node, stage, model) or node
            return node if own else None

        return Fault(self.id, self.ops + other.ops, change)


def with_nodes(stages: Sequence[Stage], changed: Mapping[str, Node]) -> tuple[Stage, ...]:
    """The graph with these nodes in place of their namesakes."""
    return tuple(replace(s, nodes=tuple(changed.get(node.name, node) for node in s.nodes)) for s in stages)


def instead(wrong: Op) -> Change:
    """Replace an op by wrong(the right op, context, *inputs)."""
    return lambda node, stage, model: replace(node, compute=lambda c, *inputs: wrong(node.compute, c, *inputs))


def then(wrong: Callable[[Tensor], Tensor]) -> Change:
    """Spoil an op's result."""

    def spoilt(right: Op, c: Context, *inputs: Estimate) -> Estimate:
        y = right(c, *inputs)
        return Estimate(wrong(y.value), y.variance)

    return instead(spoilt)


def rewired(fields: Callable[[Spec], dict[str, Any]]) -> Change:
    """Give one of the history's ops other fields, and so other inputs."""

    def change(node: Node, stage: Stage, model: ModelFile) -> Node:
        right: Any = node.compute
        wrong = replace(right, **fields(model.spec))
        return replace(node, compute=wrong, reach=wrong.reach)

    return change


def gains_plus(shift: float) -> Change:
    class Shifted(Context):
        def weight(self, name: str) -> Tensor:
            return super().weight(name) + shift

    return instead(
        lambda right, c, *inputs: right(Shifted(c.weights, c.layer, c.precision, c.chunks, c.arithmetic), *inputs)
    )


def rope_of(other: Callable[[Spec], Spec]) -> Change:
    return instead(lambda right, c, x: c.rope(x, other(c.spec)))
