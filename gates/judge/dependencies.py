"""Which nodes the oracle must compute for a source's taps, and where each input comes from."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from tapgate.gates.judge.tap_reader import Taps
from tapgate.gates.oracle.graph.nodes import Key, Node, Role, Stage
from tapgate.gates.oracle.graph.timeline import RowChunk

Input = tuple[str, RowChunk, Taps | None]  # read from those taps, or else computed

_ANCHORS = (Role.CARRIED, Role.CHOICE, Role.BLOCKS)


class OraclePlan:
    """By default every tap is an input to what follows it.

    With `starts`, only a layer's input, state and choices are, and the layer's input is read from `starts`:
    errors are then carried through each layer.
    """

    def __init__(
        self, stages: Sequence[Stage], chunks: Sequence[RowChunk], taps: Taps, spans: bool, starts: Taps | None = None
    ) -> None:
        self.stages, self.taps = stages, taps
        self._spans, self._starts = spans, starts
        self.nodes = {node.name: node for stage in stages for node in stage.nodes}
        self.inputs: dict[Key, list[Input]] = {}  # of all that can be computed, in an order that works
        self.unjudged: list[Key] = []  # taps that should be judged, but whose inputs are not there
        self.targets: set[Key] = set()
        self.computed: set[Key] = set()
        self.uses: Counter[Input] = Counter()
        self._unordered: set[Key] = set()
        self._history: set[Key] = set()  # not judged, but computed where later rows need it and it has no tap
        for stage in stages:
            for chunk in chunks:
                if chunk.graph == stage.graph and (spans or taps.judges(stage, chunk)):
                    self._add(stage, chunk)

    def judgeable(self) -> list[Key]:
        return [key for key in self.inputs if key not in self._history and self.taps.has(*key)]

    def is_history(self, key: Key) -> bool:
        """Whether these rows are computed only because later ones need them."""
        step = key[1].step
        return key in self._history or (step is not None and not self.taps.source.names(step))

    def own_span(self, key: Key) -> set[Key]:
        """A node and the untapped ones that it is computed from, without those that its graph's earlier steps ran."""
        own, judged = key[1], itertools.filterfalse(self.is_history, self.needed_for([key]))
        if self.nodes[key[0]].role is Role.CARRIED:  # it is nothing but what they handed on
            return set(judged)
        return {(name, chunk) for name, chunk in judged if chunk.step == own.step or chunk.graph != own.graph}

    def unordered(self, name: str, chunk: RowChunk) -> bool:
        """Whether this is a tap of each expert, where the choice of experts has no tap."""
        return (name, chunk) in self._unordered

    def aim(self, targets: Iterable[Key], also: Iterable[Key] = ()) -> None:
        """Settle on these taps, on any nodes that are `also` wanted, and on all that they need."""
        self.targets = set(targets)
        self.computed = self.needed_for(self.targets.union(also))
        self.uses = Counter(item for key in self.computed for item in self.inputs[key])

    def needed_for(self, targets: Iterable[Key]) -> set[Key]:
        """These nodes, and the untapped ones that they are computed from."""
        needed = set(targets)
        pending = list(needed)
        while pending:
            for name, chunk, taps in self.inputs[pending.pop()]:
                if taps is None and (name, chunk) not in needed:
                    needed.add((name, chunk))
                    pending.append((name, chunk))
        return needed

    def depending_on(self, names: Collection[str]) -> set[Key]:
        """These nodes, and those that are computed from them with no tap between."""
        reached: set[Key] = set()
        for key, inputs in self.inputs.items():
            if key[0] in names or any(taps is None and (name, chunk) in reached for name, chunk, taps in inputs):
                reached.add(key)
        return reached

    def _add(self, stage: Stage, chunk: RowChunk) -> None:
        routed, judged = True, self.taps.judges(stage, chunk)
        if not judged:
            self._history.update((node.name, chunk) for node in stage.nodes)
        for node in stage.nodes:
            if node.role is Role.CHOICE:
                routed = self.taps.has(node.name, chunk)
            elif node.role is Role.PER_EXPERT and not routed:
                self._unordered.add((node.name, chunk))
            inputs = []
            for key in node.needs(chunk):
                if not (found := self.resolve(key, node)):
                    if judged and self.taps.has(node.name, chunk):
                        self.unjudged.append((node.name, chunk))
                    break
                inputs.append(found)
            else:
                self.inputs[node.name, chunk] = inputs

    def resolve(self, key: Key, consumer: Node) -> Input | None:
        """Where `consumer` takes this input from; None if it is neither tapped nor computable."""
        role = self.nodes[key[0]].role
        crossing = role is Role.OUTPUT and consumer.role is not Role.HEAD
        computable = key in self.inputs and (self._spans or not crossing)
        prefers_tap = not computable or key in self._history
        if self._starts and (crossing or prefers_tap) and self._starts.has(*key):
            return (*key, self._starts)
        anchors = key not in self._unordered if self._starts is None else role in _ANCHORS
        if (anchors or prefers_tap) and self.taps.has(*key):
            return (*key, self.taps)
        return (*key, None) if computable else None
