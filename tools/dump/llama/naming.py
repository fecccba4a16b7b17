"""Turning the nodes of llama.cpp's graph into taps. `rules.py` says how, for each architecture."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from tapgate.model.spec import Spec
from tapgate.refsets.steps import Step
from tapgate.tools.dump.catalog import tap_of
from tapgate.tools.dump.llama.node import GgmlNode

Found = tuple[str, Callable[[], np.ndarray]]  # a tap's name, and a way to read it in any shape that keeps its order


@dataclass(frozen=True)
class NodeSizes:
    """What it takes to find a tap inside a node."""

    spec: Spec
    start: int  # the step's first position
    rows: int
    sequences: int  # of the context


Reader = Callable[[GgmlNode, NodeSizes], np.ndarray]


def whole(node: GgmlNode, sizes: NodeSizes) -> np.ndarray:
    return node.read()


@dataclass(frozen=True)
class NodeRule:
    """A node that fits gives the tap of the oracle's `op`, in the node's layer.

    `name`, `first` and `second` are regular expressions for the stems of the node and of its operands. A node that
    fits a rule with a `name` does not also give the tap of that name, so a rule with no `op` drops it.
    """

    op: str | None
    name: str = ""
    ggml_op: str = ""
    first: str = ""
    second: str = ""
    after: str = ""  # the stem of a node of the same layer that must have come before
    nth: int | None = None  # among the layer's nodes that fit, from 0
    when: Callable[[GgmlNode, NodeSizes], bool] = lambda node, sizes: True
    read: Reader = whole

    def fits(self, node: GgmlNode, sizes: NodeSizes) -> bool:
        patterns = (self.name, self.ggml_op, self.first, self.second)
        texts = (node.stem, node.op, node.first.stem, node.second.stem)
        matched = all(not pattern or re.fullmatch(pattern, text) for pattern, text in zip(patterns, texts, strict=True))
        return matched and self.when(node, sizes)


@dataclass(frozen=True)
class GraphRules:
    """How to read one graph. A node that no rule names gives the tap of its own name, if there is one."""

    rules: tuple[NodeRule, ...]
    all_logits: bool = False  # some taps are computed only for the rows that give logits


class Namer:
    """Names one step's nodes, in the order that they are computed."""

    def __init__(self, spec: Spec, graph: GraphRules, step: Step, sequences: int) -> None:
        self._rules, self._sizes = graph.rules, NodeSizes(spec, step.start, step.rows, sequences)
        self._draft = step.graph == "draft"
        self._layer = -1  # of the last node
        self._seen: set[tuple[str, int]] = set()  # stems, with their layers
        self._fitted: Counter[tuple[NodeRule, int]] = Counter()

    def taps_of(self, node: GgmlNode) -> Iterator[Found]:
        self._layer, renamed = self._layer_of(node), False
        for rule in self._rules:
            if rule.fits(node, self._sizes) and (not rule.after or (rule.after, self._layer) in self._seen):
                renamed |= bool(rule.name)
                if rule.op and rule.nth in (None, self._fitted[rule, self._layer]):
                    yield from self._found(rule.op, rule.read, node)
                self._fitted[rule, self._layer] += 1
        self._seen.add((node.stem, self._layer))
        if not renamed:
            yield from self._found(node.stem, whole, node)

    def _layer_of(self, node: GgmlNode) -> int:
        if self._draft:
            return self._sizes.spec.layers
        if node.layer is not None:
            return node.layer
        return max(self._layer, *(related.layer or 0 for related in (node.first, node.second, node.viewed)))

    def _found(self, op: str, reader: Reader, node: GgmlNode) -> Iterator[Found]:
        if name := tap_of(self._sizes.spec, op, self._layer):
            yield name, partial(reader, node, self._sizes)
