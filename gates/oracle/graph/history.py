"""The ops that look at earlier rows. They take them from earlier taps, never from an engine's own cache."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tapgate.gates.oracle import ops
from tapgate.gates.oracle.error import delta_rule as delta
from tapgate.gates.oracle.error.attention import attention
from tapgate.gates.oracle.error.estimate import Estimate, concat
from tapgate.gates.oracle.error.precision import FLOATS, rounding
from tapgate.gates.oracle.graph.nodes import Context, Key
from tapgate.gates.oracle.graph.timeline import History, RowChunk, Rows


def committed(piece: RowChunk) -> Rows | None:
    """The rows that were last kept before this piece. None at the start of a slot."""
    return piece.earlier[-1] if piece.earlier else None


def scan(c: Context, state: Estimate, *rows: Estimate, update: delta.Update = ops.delta_step) -> delta.Scan:
    """The delta rule from `state`, on the rows of q, k, the conv's output, the gate and beta."""
    spec = c.spec
    q, k, mixed, gate, beta = rows
    q, k = (x.heads(spec.delta_dim).map(lambda t: ops.tile_heads(t, spec.value_heads)) for x in (q, k))
    v = mixed.heads(spec.delta_dim)[:, 2 * spec.key_heads :]
    return delta.delta_rule(state, q, k, v, gate, beta, c.precision, update)


def slide(c: Context, window: Estimate, mixed: Estimate) -> Estimate:
    """The conv window after these rows."""
    kept = concat([window, mixed])[1 - c.spec.conv_width :]
    return kept.widened(
        rounding(kept.value.square(), FLOATS[c.precision.state]) + c.precision.result(kept.value.square())
    )


@dataclass(frozen=True)
class Carried:
    """A state as a step must find it: zeros in a fresh slot, else the state after the last row that was kept."""

    shape: tuple[int, ...]
    incoming: str
    outgoing: str
    inputs: tuple[str, ...]
    advance: Callable[..., Estimate]  # (Context, state, *rows of the inputs)
    before: Callable[[RowChunk], Rows | None] = committed

    def reach(self, piece: RowChunk) -> list[Key]:
        if not (rows := self.before(piece)):
            return []
        if rows.stop == rows.piece.rows:
            return [(self.outgoing, rows.piece)]
        return [(name, rows.piece) for name in (self.incoming, *self.inputs)]

    def __call__(self, c: Context, *given: Estimate) -> Estimate:
        if not (rows := self.before(c.pieces[0])):
            return c.zeros(*self.shape)
        state, *inputs = given
        if inputs:
            return self.advance(c, state, *(x[: rows.stop] for x in inputs))
        if isinstance(state, delta.State):
            return state
        return state.widened(rounding(state.value.square(), FLOATS[c.precision.state]))


def _cache(piece: RowChunk) -> History:
    return (*piece.earlier, Rows(piece, 0, piece.rows))


@dataclass(frozen=True)
class Attention:
    """Attention over every key and value of the slot so far."""

    keys: str
    values: str
    cache: Callable[[RowChunk], History] = _cache

    def reach(self, piece: RowChunk) -> list[Key]:
        return [(name, rows.piece) for rows in self.cache(piece) for name in (self.keys, self.values)]

    def __call__(self, c: Context, q: Estimate, *cached: Estimate) -> Estimate:
        width, history = c.spec.head_dim, self.cache(c.pieces[0])
        keys, values = (
            [x[rows.start : rows.stop].heads(width) for x, rows in zip(cached[part::2], history, strict=True)]
            for part in (0, 1)
        )
        return attention(q.heads(width), keys, values, c.spec.attention_scale, c.precision).flat()


@dataclass(frozen=True)
class Feed:
    """The hidden rows that a draft step takes: the trunk's or, in a chain, the draft's own. Both are normed."""

    trunk: str = "h_nextn"
    chain: str = "draft.h_nextn"

    def reach(self, piece: RowChunk) -> list[Key]:
        return [(self.chain if piece.chained else self.trunk, rows.piece) for rows in piece.feed]

    def __call__(self, c: Context, *hidden: Estimate) -> Estimate:
        piece = c.pieces[0]
        parts = [x[rows.start : rows.stop] for x, rows in zip(hidden, piece.feed, strict=True)]
        fed = concat([c.zeros(piece.rows - sum(len(part.value) for part in parts), c.spec.width), *parts])
        if c.precision.working == torch.float32:
            return fed
        return fed.widened(c.precision.result(fed.value.square()))
