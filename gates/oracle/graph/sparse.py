"""Block-sparse attention's ops that look at earlier rows. Block b holds the `size` positions from b * size."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tapgate.gates.oracle.error.estimate import Estimate, concat
from tapgate.gates.oracle.error.selection import Selection
from tapgate.gates.oracle.graph.history import Attention, kept_rows, last_rows, so_far
from tapgate.gates.oracle.graph.nodes import Context, Key
from tapgate.gates.oracle.graph.timeline import History, RowChunk, RowSpan


@dataclass(frozen=True)
class BlockKeys:
    """In a row that completes a block, that block's key. Other rows hold zeros."""

    raw: str
    size: int
    key: Callable[[Context, Estimate, Tensor], Estimate]  # from raw keys [blocks, size, D] and first positions
    earlier: Callable[[RowChunk], History] = kept_rows

    def _begun(self, chunk: RowChunk) -> History:
        """The earlier rows of the block that this chunk starts in."""
        return last_rows(self.earlier(chunk), chunk.start % self.size)

    def reach(self, chunk: RowChunk) -> list[Key]:
        return [(self.raw, rows.chunk) for rows in self._begun(chunk)]

    def __call__(self, c: Context, own: Estimate, *earlier: Estimate) -> Estimate:
        chunk, zeros = c.chunks[0], c.zeros(*own.value.shape)
        raw = concat([*(x[rows.start : rows.stop] for x, rows in zip(earlier, self._begun(chunk), strict=True)), own])
        if not (blocks := len(raw.value) // self.size):
            return zeros
        first = (chunk.start // self.size + torch.arange(blocks, device=own.value.device)) * self.size
        whole = c.math.cached(raw[: blocks * self.size]).map(lambda x: x.unflatten(0, (blocks, self.size)))
        completing = first + self.size - 1 - chunk.start
        return self.key(c, whole, first).map(lambda x: zeros.value.index_copy(0, completing, x))


@dataclass(frozen=True)
class BestBlocks:
    """The `used` whole blocks that score best against each row's query. -1 fills the places of blocks yet to come."""

    keys: str
    size: int
    used: int

    def reach(self, chunk: RowChunk) -> list[Key]:
        return [(self.keys, rows.chunk) for rows in so_far(chunk)]

    def __call__(self, c: Context, q: Estimate, *cached: Estimate) -> Estimate:
        parts = zip(cached, so_far(c.chunks[0]), strict=True)
        keys = concat([x[rows.start : rows.stop] for x, rows in parts])[self.size - 1 :: self.size]
        seen = (c.positions + 1) // self.size
        return c.math.choose_blocks(q.heads(keys.value.shape[1]), c.math.cached(keys), seen, self.used)


def _tail_start(positions: Tensor, size: int) -> Tensor:
    return (positions + 1) // size * size


@dataclass(frozen=True, kw_only=True)
class SparseAttention(Attention):
    """Attention over each row's chosen blocks, and over the tail of positions that fill no block yet."""

    blocks: str
    size: int
    chain_reuses: bool = False  # a chained row keeps the choice of the row that began its chain, and the tail grows
    tail_start: Callable[[Tensor, int], Tensor] = _tail_start

    def _choosers(self, chunk: RowChunk) -> RowSpan:
        if self.chain_reuses and chunk.chained:
            first = next(rows for rows in reversed(chunk.earlier) if not rows.chunk.chained)
            return RowSpan(first.chunk, first.stop - 1, first.stop)
        return RowSpan(chunk, 0, chunk.rows)

    def reach(self, chunk: RowChunk) -> list[Key]:
        return [*super().reach(chunk), (self.blocks, self._choosers(chunk).chunk)]

    def __call__(self, c: Context, q: Estimate, *given: Estimate) -> Estimate:
        *cached, chosen = given
        chunk, device = c.chunks[0], q.value.device
        positions = torch.cat([rows.positions for rows in self.cache(chunk)]).to(device)
        choosers = self._choosers(chunk)
        tail = positions >= self.tail_start(choosers.positions.to(device), self.size)[:, None]
        selection = Selection.of(chosen, slice(choosers.start, choosers.stop), positions // self.size, tail, chunk.rows)
        return self.attend(c, q, cached, selection)
