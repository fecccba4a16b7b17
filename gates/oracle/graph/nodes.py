"""What the oracle's graph is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import torch
from torch import Tensor

from tapgate.gates.oracle.error import estimate, matmul
from tapgate.gates.oracle.error.estimate import Estimate
from tapgate.gates.oracle.error.precision import Precision
from tapgate.gates.oracle.graph.timeline import RowChunk
from tapgate.gates.oracle.weights.gguf import Weights
from tapgate.model.spec import Spec

Key = tuple[str, RowChunk]  # a node's name, and the rows that it is taken at


@dataclass(frozen=True)
class Context:
    """What an op sees besides its inputs: the rows at hand, the layer's weights and the declared precision."""

    weights: Weights
    layer: int
    precision: Precision
    pieces: Sequence[RowChunk]

    @property
    def spec(self) -> Spec:
        return self.weights.model.spec

    @cached_property
    def tokens(self) -> Tensor:
        return torch.tensor([token for piece in self.pieces for token in piece.tokens])

    @cached_property
    def positions(self) -> Tensor:
        positions = [piece.start + row for piece in self.pieces for row in range(piece.rows)]
        return torch.tensor(positions, device=self.weights.device)

    def named(self, weight: str) -> str:
        """The full name of a tensor of this layer, or of one outside the layers."""
        own = f"blk.{self.layer}.{weight}"
        return own if own in self.weights.model.tensors else weight

    def weight(self, name: str) -> Tensor:
        return self.weights.whole(self.named(name))

    def zeros(self, *shape: int) -> Estimate:
        return Estimate.exact(torch.zeros(shape, dtype=torch.float64, device=self.weights.device))

    def embed(self, table: str) -> Estimate:
        rows = self.weights.rows(self.named(table), self.tokens)
        return Estimate(rows, self.precision.result(rows.square(), f32_units=1))

    def norm(self, x: Estimate, gain: Tensor) -> Estimate:
        """RMS norm of each head, or of the whole row: whichever is as wide as the gains."""
        return estimate.rms_norm(x.heads(len(gain)), gain, self.spec.eps, self.precision).flat()

    def linear(self, x: Estimate, matrix: str) -> Estimate:
        return matmul.linear(x, self.weights, self.named(matrix), self.precision)

    def routed(self, x: Estimate, chosen: Tensor, matrices: str) -> Estimate:
        return matmul.routed(x, chosen, self.weights, self.named(matrices), self.precision)


class Role(Enum):
    PLAIN = auto()
    HIDDEN = auto()  # has no tap
    CARRIED = auto()  # what a step takes over from earlier ones
    OUTPUT = auto()  # what later layers and steps start from
    CHOICE = auto()  # the chosen experts
    PER_EXPERT = auto()  # in the order of the chosen experts
    HEAD = auto()  # logits, of every row or of a step's last


Op = Callable[..., Estimate]  # (Context, *inputs)


@dataclass(frozen=True)
class Node:
    """A tap, as a function of earlier ones."""

    name: str
    op: str  # the name that it has in the trunk, without the layer
    shape: tuple[int, ...]  # of one row; for a state, of the whole tap
    compute: Op
    inputs: tuple[str, ...] = ()
    reach: Callable[[RowChunk], list[Key]] | None = (
        None  # further inputs, from other rows. It then runs a piece at a time
    )
    role: Role = Role.PLAIN
    state: bool = False  # there is one for a step, not one for each row
    for_band: int = 0  # trailing inputs that the value does not depend on

    def needs(self, piece: RowChunk) -> list[Key]:
        return [(name, piece) for name in self.inputs] + (self.reach(piece) if self.reach else [])


@dataclass(frozen=True)
class Stage:
    """The embedding, one layer, the final norm and head, or the whole draft."""

    title: str
    graph: str
    layer: int  # -1 outside the layers
    nodes: tuple[Node, ...]
