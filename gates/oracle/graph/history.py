"""The ops that look at earlier rows. They take them from earlier taps, never from an engine's own cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tapgate.gates.oracle import ops
from tapgate.gates.oracle.error.delta_rule import Scan
from tapgate.gates.oracle.error.estimate import Estimate, concat
from tapgate.gates.oracle.error.selection import Selection
from tapgate.gates.oracle.graph.nodes import Context, Key
from tapgate.gates.oracle.graph.timeline import History, RowChunk, RowSpan
from tapgate.model.spec import Ngram


def committed(chunk: RowChunk) -> RowSpan | None:
    """The rows that were last kept before this chunk. None at the start of a slot."""
    return chunk.earlier[-1] if chunk.earlier else None


@dataclass(frozen=True)
class DeltaRule:
    """The delta rule from a state, on the rows of q, k, the conv's output (which ends in v), the gate and beta."""

    share_heads: Callable[[Tensor, int], Tensor]  # gives each value head its key head
    update: ops.Update | None = None  # in place of `ops.delta_step`

    def __call__(self, c: Context, state: Estimate, *rows: Estimate) -> Scan:
        heads, width = c.spec.value_heads, c.spec.delta_dim
        q, k, qkv, gate, beta = rows
        q, k = (x.heads(width).map(lambda t: self.share_heads(t, heads)) for x in (q, k))
        return c.math.delta_rule(state, q, k, qkv.heads(width)[:, -heads:], gate, beta, update=self.update)


def slide(c: Context, window: Estimate, x: Estimate) -> Estimate:
    """The conv window after these rows."""
    return c.math.stored_window(concat([window, x])[-len(window.value) :])


@dataclass(frozen=True)
class Carried:
    """A state as a step must find it: zeros in a fresh slot, else the state after the last row that was kept."""

    shape: tuple[int, ...]
    incoming: str
    outgoing: str
    inputs: tuple[str, ...]
    advance: Callable[..., Estimate]  # (Context, state, *rows of the inputs)
    before: Callable[[RowChunk], RowSpan | None] = committed

    def reach(self, chunk: RowChunk) -> list[Key]:
        if not (rows := self.before(chunk)):
            return []
        if rows.stop == rows.chunk.rows:
            return [(self.outgoing, rows.chunk)]
        return [(name, rows.chunk) for name in (self.incoming, *self.inputs)]

    def __call__(self, c: Context, *given: Estimate) -> Estimate:
        if not (rows := self.before(c.chunks[0])):
            return c.zeros(*self.shape)
        state, *inputs = given
        if inputs:
            return self.advance(c, state, *(x[: rows.stop] for x in inputs))
        return c.math.loaded_state(state)


def kept_rows(chunk: RowChunk) -> History:
    return chunk.earlier


def so_far(chunk: RowChunk) -> History:
    """The slot's rows, to the end of this chunk."""
    return (*chunk.earlier, RowSpan(chunk, 0, chunk.rows))


def last_rows(history: History, count: int) -> History:
    if not count or not history:
        return ()
    last = history[-1]
    start = max(last.start, last.stop - count)
    return (*last_rows(history[:-1], count - (last.stop - start)), RowSpan(last.chunk, start, last.stop))


@dataclass(frozen=True)
class Ngrams:
    """The table's rows for each token's n-grams, which reach back into earlier steps. Only those rows are read."""

    ngram: Ngram
    table: str
    earlier: Callable[[RowChunk], History] = kept_rows
    rows: Callable[[Tensor, Ngram], Tensor] = ops.ngram_rows

    def reach(self, chunk: RowChunk) -> list[Key]:
        return []  # it takes only tokens from earlier rows

    def __call__(self, c: Context) -> Estimate:
        chunk = c.chunks[0]
        before = last_rows(self.earlier(chunk), self.ngram.size - 1)
        tokens = torch.cat([*(rows.token_ids for rows in before), chunk.token_ids])
        rows = self.rows(ops.ngram_windows(tokens, self.ngram)[-chunk.rows :], self.ngram)
        return c.look_up(self.table, rows.flatten()).map(lambda x: x.reshape(chunk.rows, -1))


@dataclass(frozen=True)
class Attention:
    """Attention over every key and value of the slot so far."""

    keys: str
    values: str
    cache: Callable[[RowChunk], History] = so_far

    def reach(self, chunk: RowChunk) -> list[Key]:
        return [(name, rows.chunk) for rows in self.cache(chunk) for name in (self.keys, self.values)]

    def __call__(self, c: Context, q: Estimate, *cached: Estimate) -> Estimate:
        return self.attend(c, q, cached)

    def attend(
        self, c: Context, q: Estimate, cached: Sequence[Estimate], selection: Selection | None = None
    ) -> Estimate:
        width, history = c.spec.head_dim, self.cache(c.chunks[0])
        keys, values = (
            [x[rows.start : rows.stop].heads(width) for x, rows in zip(cached[part::2], history, strict=True)]
            for part in (0, 1)
        )
        tokens = torch.cat([rows.token_ids for rows in history])
        return c.math.attention(q.heads(width), keys, values, tokens, c.spec.attention_scale, selection).flat()


@dataclass(frozen=True)
class Feed:
    """The hidden rows that a draft step takes: the trunk's or, in a chain, the draft's own."""

    width: int
    trunk: str
    chain: str

    def reach(self, chunk: RowChunk) -> list[Key]:
        return [(self.chain if chunk.chained else self.trunk, rows.chunk) for rows in chunk.feed]

    def __call__(self, c: Context, *hidden: Estimate) -> Estimate:
        chunk = c.chunks[0]
        parts = [x[rows.start : rows.stop] for x, rows in zip(hidden, chunk.feed, strict=True)]
        zeros = c.zeros(chunk.rows - sum(len(part.value) for part in parts), self.width)
        return c.math.handed_over(concat([zeros, *parts]))
