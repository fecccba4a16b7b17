"""The fixed gain error that a right engine gets from an untapped norm with a loud channel.

A 16-bit engine rounds each of a norm's gains. Over many channels those errors cancel. Where one channel holds most of a
row, its error is the same in every row, and scales all that is computed from it.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from tapgate.gates import pins
from tapgate.gates.judge.dependencies import OraclePlan
from tapgate.gates.judge.runs import Run
from tapgate.gates.oracle.error.estimate import Estimate
from tapgate.gates.oracle.error.precision import unit
from tapgate.gates.oracle.graph.nodes import Node, OpKind
from tapgate.gates.oracle.graph.timeline import RowChunk


class RoundedGains:
    def __init__(self, run: Run, plan: OraclePlan) -> None:
        self._run, self._taps = run, plan.taps
        self._energy: dict[str, Tensor] = {}  # of each channel of a norm, over its untapped rows
        self._carried: dict[str, float] = {}  # by untapped node

    def observe(self, node: Node, results: Mapping[RowChunk, Estimate]) -> None:
        """Take the oracle's values. A tap stops the error, since later ops are judged from it."""
        if untapped := {chunk: x.value for chunk, x in results.items() if not self._taps.has(node.name, chunk)}:
            self._carried[node.name] = max(self.reaching(node), self._own(node, untapped))

    def reaching(self, node: Node) -> float:
        """The gain error that the node's inputs may have."""
        return max((self._carried.get(name, 0.0) for name in node.inputs), default=0.0)

    def _own(self, node: Node, values: Mapping[RowChunk, Tensor]) -> float:
        if node.kind is not OpKind.NORM or node.weight is None or (roundoff := self._roundoff(node, values)) is None:
            return 0.0
        energy = torch.cat(list(values.values())).flatten(1).square().sum(0) + self._energy.get(node.name, 0)
        self._energy[node.name] = energy
        return pins.FIXED_LOUD_GAIN_UNITS * roundoff * float((energy.norm() / energy.sum()).nan_to_num())

    def _roundoff(self, node: Node, chunks: Iterable[RowChunk]) -> float | None:
        """None in f32."""
        types = {self._run.precision_of(chunk).of_op(node.name).working for chunk in chunks} - {torch.float32}
        return max(map(unit, types), default=None)
