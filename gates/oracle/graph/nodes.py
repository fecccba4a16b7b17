"""What the oracle's graph is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, StrEnum, auto
from functools import cached_property

import torch
from torch import Tensor

from tapgate.gates.oracle.arithmetic.estimated import Estimated
from tapgate.gates.oracle.arithmetic.exact import Exact
from tapgate.gates.oracle.error.estimate import Estimate
from tapgate.gates.oracle.error.precision import Precision
from tapgate.gates.oracle.graph.timeline import RowChunk
from tapgate.gates.oracle.weights import Weights
from tapgate.model.spec import Spec

Key = tuple[str, RowChunk]  # a node's name, and the rows that it is taken at
Arithmetic = Callable[[Precision], Exact]


@dataclass(frozen=True)
class Context:
    """What an op sees besides its inputs: the rows at hand, the layer's weights, and the arithmetic to use."""

    weights: Weights
    layer: int
    precision: Precision
    chunks: Sequence[RowChunk]
    arithmetic: Arithmetic = Estimated

    @property
    def spec(self) -> Spec:
        return self.weights.model.spec

    @cached_property
    def math(self) -> Exact:
        return self.arithmetic(self.precision)

    @cached_property
    def tokens(self) -> Tensor:
        return torch.cat([chunk.token_ids for chunk in self.chunks])

    @cached_property
    def positions(self) -> Tensor:
        positions = [chunk.start + row for chunk in self.chunks for row in range(chunk.rows)]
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
        return self.look_up(self.named(table), self.tokens)

    def look_up(self, table: str, index: Tensor) -> Estimate:
        return self.math.embedding(self.weights.rows(table, index), self.weights.rounded_terms(table, index))

    def norm(self, x: Estimate, gain: Tensor) -> Estimate:
        """RMS norm of each head, or of the whole row: whichever is as wide as the gains' last axis."""
        return self.math.rms_norm(x.heads(gain.shape[-1]), gain, self.spec.eps).flat()

    def scaled(self, x: Estimate, factor: float) -> Estimate:
        return self.math.multiply(x, Estimate.exact(x.value.new_tensor(factor)))

    def mean(self, x: Estimate) -> Estimate:
        """Of a few vectors in each row: [R, n, D] -> [R, D]."""
        return self.math.mix(x, Estimate.exact(x.value.new_ones(x.value.shape[:2])), 1 / x.value.shape[1])

    def rope(self, x: Estimate, spec: Spec | None = None) -> Estimate:
        return self.math.rope(x.heads(self.spec.head_dim), self.positions, spec or self.spec).flat()

    def linear(self, x: Estimate, matrix: str) -> Estimate:
        return self.math.linear(x, self.weights, self.named(matrix))

    def routed(self, x: Estimate, chosen: Tensor, matrices: str) -> Estimate:
        return self.math.routed(x, chosen, self.weights, self.named(matrices))


@dataclass(frozen=True)
class Matmul:
    """An op that is one matmul: with a matrix, or with that of each chosen expert."""

    matrix: str

    def __call__(self, c: Context, x: Estimate, chosen: Estimate | None = None) -> Estimate:
        return c.linear(x, self.matrix) if chosen is None else c.routed(x, chosen.value, self.matrix)


class Role(Enum):
    """How a node's tap is read and judged."""

    PLAIN = auto()
    HIDDEN = auto()  # has no tap
    CARRIED = auto()  # what a step takes over from earlier ones
    OUTPUT = auto()  # what later layers and steps start from
    CHOICE = auto()  # the chosen experts
    BLOCKS = auto()  # the chosen blocks of keys
    PER_EXPERT = auto()  # in the order of the chosen experts
    HEAD = auto()  # logits, of every row or of a step's last

    @property
    def is_choice(self) -> bool:
        return self in (Role.CHOICE, Role.BLOCKS)


class OpKind(StrEnum):
    """What a node computes, in the words of a report."""

    EMBEDDING = "embedding"
    NORM = "norm"
    L2_NORM = "L2 norm"
    PROJECTION = "projection"
    POINTWISE = "pointwise op"
    DECAY = "decay gate"
    CONV = "conv"
    DELTA_RULE = "delta rule"
    ROPE = "RoPE"
    ATTENTION = "attention"
    INDEXER = "indexer"
    STREAM_MIX = "mix of streams"
    ROUTER = "router"
    EXPERTS = "routed experts"
    SUM = "sum"
    COPY = "copy"  # of a state, or of other rows


Op = Callable[..., Estimate]  # (Context, *inputs)
Reach = Callable[[RowChunk], list[Key]]


@dataclass(frozen=True)
class Node:
    """A tap, as a function of earlier ones."""

    name: str
    op: str  # the name that it has in the trunk, without the layer
    shape: tuple[int, ...]  # of one row; for a state, of the whole tap
    compute: Op
    inputs: tuple[str, ...] = ()
    reach: Reach | None = None  # further inputs, from other rows. The node then runs a chunk at a time
    role: Role = Role.PLAIN
    state: bool = False  # there is one for a step, not one for each row
    for_band: int = 0  # trailing inputs that the value does not depend on
    kind: OpKind = OpKind.POINTWISE
    part: str = ""  # "deltanet", "attention", "ffn" or "ngram"; empty for the norms and sums around them
    weight: str | None = None  # the tensor that it reads, without `blk.N.`
    head_dim: int | None = None  # its last axis is whole heads of this width
    cached: bool = False  # it goes into the KV cache
    waypoint: int = 0  # how evenly a tap here splits a layer, from 1, the best, to 4; 0 if it does not
    aliases: tuple[str, ...] = ()  # other taps of the same kernel: a precision that is declared for them holds here too

    def needs(self, chunk: RowChunk) -> list[Key]:
        return [(name, chunk) for name in self.inputs] + (self.reach(chunk) if self.reach else [])

    def evaluate(self, c: Context, *inputs: Estimate) -> Estimate:
        """`compute`, in this op's own precision."""
        c, inputs = self.in_own_precision(c, inputs)
        return self.compute(c, *inputs)

    def in_own_precision(self, c: Context, inputs: tuple[Estimate, ...]) -> tuple[Context, tuple[Estimate, ...]]:
        """What `compute` is given. An op whose type differs from the rest first casts its inputs."""
        if (own := c.precision.of_op(self.name, *self.aliases)) is c.precision:
            return c, inputs
        c = replace(c, precision=own)
        return c, tuple(c.math.cast(x) if type(x) is Estimate and x.value.is_floating_point() else x for x in inputs)

    def shows_at(self, chunk: RowChunk) -> bool:
        """Whether a step's tap covers this chunk. A state's tap is at the step's first chunk or at its last."""
        if self.state:
            return chunk.offset == 0 if self.role is Role.CARRIED else chunk.last
        return self.role is not Role.HIDDEN


@dataclass(frozen=True)
class Stage:
    """The embedding, one layer, the final norm and head, or the whole draft."""

    title: str
    graph: str
    layer: int  # -1 outside the layers
    nodes: tuple[Node, ...]
    inputs: tuple[str, ...] = ()  # the taps of earlier stages that it reads, at its own rows
    outputs: tuple[str, ...] = ()  # the taps that it hands on: residual streams, normed hidden rows and logits
