"""An engine's pass, which may pack several sequences and padding, cut into steps with our names and orders."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from tapgate.refsets.errors import TapSetError
from tapgate.refsets.foreign.assemble import MappedTap
from tapgate.refsets.foreign.reorder import Orders
from tapgate.refsets.foreign.widths import Dimensions
from tapgate.refsets.source import LOGITS, STATES, WINDOWS, stem_of
from tapgate.refsets.steps import Packing, Step
from tapgate.refsets.store.containers import Arrays

if TYPE_CHECKING:
    from torch import Tensor

TOKENS = {"trunk": "tokens", "draft": "draft.tokens"}

_TAPS_HELD = 32  # about one layer's taps of one pass, which its sequences read in turn


@dataclass(frozen=True, eq=False)
class MappedPass:
    """One forward pass, as taps under our names."""

    taps: dict[str, MappedTap]
    steps: Sequence[Step]  # one for each sequence
    packing: Packing | None = None


class PassReader:
    """Gives each step of a pass its own rows of the pass's taps."""

    def __init__(self, orders: Orders, spec: Dimensions) -> None:
        self._orders, self._spec = orders, spec
        self._whole = lru_cache(_TAPS_HELD)(self._read_whole)

    def arrays(self, found: MappedPass) -> list[Arrays]:
        """The taps of each of its steps."""
        names = [name for name in found.taps if name not in TOKENS.values()]
        return [
            {name: partial(self._read, found, index, name) for name in names if _has(found, index, name)}
            for index in range(len(found.steps))
        ]

    def _read(self, found: MappedPass, index: int, name: str) -> Tensor:
        rows = found.steps[index].rows
        if found.packing is None:
            tap = found.taps[name].read(rows, self._orders, self._spec)
        else:
            tap = self._cut(self._whole(found, name, found.packing.rows), name, found.packing, index, rows)
        return self._orders.reordered(tap, name, rows, self._spec)

    def _read_whole(self, found: MappedPass, name: str, rows: int) -> Tensor:
        return found.taps[name].read(rows, self._orders, self._spec)

    def _cut(self, tap: Tensor, name: str, packing: Packing, index: int, rows: int) -> Tensor:
        first, sequences = packing.offsets[index], len(packing.offsets)
        is_logits = name in LOGITS.values()
        if is_logits and packing.logit_rows is not None:
            chosen = _logit_rows(packing.logit_rows[first : first + rows])
            if tap.ndim != 2 or max(chosen) >= len(tap):
                raise TapSetError(f"{name} has the shape {list(tap.shape)}, but its pass uses row {max(chosen)} of it")
            return tap[chosen]
        count, wanted = packing.rows, slice(first, first + rows)
        if stem_of(name) in (*STATES, *WINDOWS) or (is_logits and tap.numel() == sequences * self._spec.vocab):
            count, wanted = sequences, slice(index, index + 1)
        if not tap.numel() or tap.numel() % count:
            raise TapSetError(f"{name} has the shape {list(tap.shape)}, which does not divide into {count} packed rows")
        return tap.reshape(count, -1)[wanted]


def _has(found: MappedPass, index: int, name: str) -> bool:
    packing = found.packing
    if name not in LOGITS.values() or packing is None or packing.logit_rows is None:
        return True
    return packing.logit_rows[packing.offsets[index] + found.steps[index].rows - 1] >= 0


def _logit_rows(of_step: Sequence[int]) -> list[int]:
    """A step has the logits of all its rows, or of the last."""
    return list(of_step if min(of_step) >= 0 else of_step[-1:])
