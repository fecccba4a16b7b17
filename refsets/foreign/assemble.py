"""Making one of our taps from an engine's arrays: a part of a fused tensor, shards, a pair, a scale."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tapgate.refsets.errors import TapSetError
from tapgate.refsets.foreign.reorder import Orders
from tapgate.refsets.foreign.widths import Dimensions, row_width, segments
from tapgate.refsets.source import STATES, WINDOWS, stem_of
from tapgate.refsets.store.containers import Reader

if TYPE_CHECKING:
    from torch import Tensor

_DELTA_PROJECTIONS = ("linear_attn_qkv_mixed", "z", "beta", "alpha")


@dataclass(frozen=True)
class MappedTap:
    """One of our taps, and the engine's arrays that it is made from."""

    name: str
    theirs: str
    shards: Sequence[Reader]  # one for each tensor-parallel rank
    fused: tuple[str, ...] = ()  # the taps that lie side by side in the array, this one among them
    merge: str | None = None  # "sum" or "join". By default heads are joined, and a whole tap is the first rank's
    addend: Reader | None = None
    scale: float = 1.0

    def read(self, rows: int, orders: Orders, spec: Dimensions) -> Tensor:
        """The tap for all `rows` of a pass, rows first."""
        ranks = len(self.shards)
        shards = [orders.rows_first(read(), self.name, spec, ranks) for read in self.shards]
        if self.fused:
            shards = [self._part(shard, rows, spec) for shard in shards]
        shards = [orders.gates_interleaved(shard, self.name, rows, spec, ranks) for shard in shards]
        tap = self._merged(shards, rows, spec)
        if self.addend:
            tap = self._sum([tap, self.addend()])
        return tap if self.scale == 1 else (self._widened(tap) * self.scale).to(tap.dtype)

    def _part(self, array: Tensor, rows: int, spec: Dimensions) -> Tensor:
        if unknown := [name for name in self.fused if not segments(name, spec)]:
            raise TapSetError(f"cannot split {self.theirs!r}: {unknown[0]} is no part of a fused projection")
        for ranks in (1, len(self.shards)):
            widths = [row_width(name, spec, ranks) for name in self.fused]
            if array.numel() == rows * sum(widths):
                side_by_side = _side_by_side(array.reshape(rows, -1), self.fused, spec, ranks)
                return side_by_side.split(widths, 1)[self.fused.index(self.name)]
        parts = " + ".join(f"{name} ({width})" for name, width in zip(self.fused, widths, strict=True))
        raise TapSetError(
            f"cannot split {self.theirs!r}: its shape is {list(array.shape)}, not {rows} rows of {parts}. "
            "Check the model, and that every tensor-parallel rank's file is given"
        )

    def _merged(self, shards: list[Tensor], rows: int, spec: Dimensions) -> Tensor:
        import torch

        first, ranks = shards[0], len(shards)
        if ranks == 1:
            return first
        if any(shard.shape != first.shape or shard.dtype != first.dtype for shard in shards):
            raise TapSetError(f"the ranks' shards of {self.theirs!r} differ in shape or type")
        if self.merge == "sum":
            return self._reduced(shards, rows)
        share = row_width(self.name, spec, ranks)
        carried = stem_of(self.name) in (*STATES, *WINDOWS) and share and first.numel() % share == 0
        if share and (carried or first.numel() == rows * share):
            return _joined([shard.reshape(-1, share) for shard in shards], self.name, spec)
        return torch.cat(shards, -1) if self.merge == "join" and first.ndim else first

    def _reduced(self, shards: list[Tensor], rows: int) -> Tensor:
        """A row that is equal on all ranks was reduced before the hook saw it. Rows of padding may hold anything."""
        import torch

        total = self._sum(shards)
        if not total.numel() or total.numel() % rows:
            return total
        copies = torch.stack(shards).reshape(len(shards), rows, -1)
        equal = (copies == copies[0]).all(0).all(-1, keepdim=True)
        return copies[0].where(equal, total.reshape(rows, -1)).reshape(total.shape)

    def _sum(self, terms: Sequence[Tensor]) -> Tensor:
        """Rounded to the terms' widest type, as the engine's own sum is."""
        if len({term.numel() for term in terms}) > 1:
            shapes = " and ".join(str(list(term.shape)) for term in terms)
            raise TapSetError(f"cannot add up {self.name}: its terms have the shapes {shapes}")
        total = self._widened(terms[0])
        for term in terms[1:]:
            total = total + self._widened(term).reshape(total.shape)
        return total.to(max(terms, key=lambda term: term.element_size()).dtype)

    def _widened(self, tap: Tensor) -> Tensor:
        if not tap.is_floating_point() or tap.element_size() == 1:
            raise TapSetError(
                f"cannot add or scale {self.theirs!r}: it holds {tap.dtype}, not floats of 16 bits or more"
            )
        return tap.double()


def _side_by_side(array: Tensor, fused: tuple[str, ...], spec: Dimensions, ranks: int) -> Tensor:
    """A model that keeps its value heads grouped also fuses its delta projections key head by key head."""
    import torch

    if not spec.grouped_value_heads or not all(stem_of(name) in _DELTA_PROJECTIONS for name in fused):
        return array
    groups = max(spec.key_heads // ranks, 1)
    sizes = [part.width(ranks) // groups for name in fused for part in segments(name, spec)]
    if groups * sum(sizes) != array.shape[1]:
        raise TapSetError(f"cannot split {fused[0]}: {spec.key_heads} key heads do not divide between {ranks} ranks")
    return torch.cat([part.flatten(1) for part in array.unflatten(1, (groups, -1)).split(sizes, 2)], 1)


def _joined(shards: list[Tensor], name: str, spec: Dimensions) -> Tensor:
    """Each rank holds its heads of every segment, so the segments are joined one by one."""
    import torch

    ranks, parts = len(shards), segments(name, spec)
    split = [shard.split([part.width(ranks) for part in parts], 1) for shard in shards]
    columns = []
    for index, part in enumerate(parts):
        repeats = max(ranks // part.heads, 1)
        columns += [of_rank[index] for of_rank in split[::repeats]]
    return torch.cat(columns, 1)
