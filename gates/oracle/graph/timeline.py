"""The history that a run of steps implies: which rows each row comes after, and which hidden row feeds the draft.

Long steps are cut into chunks, so that the memory for judging does not grow with a step's length.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from tapgate.model.errors import BadInput
from tapgate.refsets.steps import Step

CHUNK_ROWS = 64
UNTAPPED_CHUNK_ROWS = 512


@dataclass(frozen=True)
class RowSpan:
    """Rows start to stop of a chunk."""

    chunk: "RowChunk"
    start: int
    stop: int

    @property
    def end(self) -> int:
        """The position after them."""
        return self.chunk.start + self.stop

    @property
    def positions(self) -> torch.Tensor:
        return torch.arange(self.chunk.start + self.start, self.end)

    @property
    def token_ids(self) -> torch.Tensor:
        return self.chunk.token_ids[self.start : self.stop]


History = tuple[RowSpan, ...]  # consecutive positions


@dataclass(frozen=True, eq=False, repr=False)
class RowChunk:
    """Consecutive rows of one step."""

    index: int
    step: int | None  # None for draft rows that the engine should have written, and no step did
    offset: int  # of its first row in the step
    last: bool  # it ends the step
    graph: str
    slot: int
    tokens: tuple[int, ...]
    start: int  # position
    earlier: History  # the slot's rows below `start`
    feed: History  # of a draft: the hidden rows that it takes. One short where the first row takes zeros
    chained: bool
    replaces: RowSpan | None  # the rows last kept in the slot's previous use, if this chunk starts it afresh

    @property
    def rows(self) -> int:
        return len(self.tokens)

    @cached_property
    def token_ids(self) -> torch.Tensor:
        return torch.tensor(self.tokens)


def _between(history: History, start: int, stop: int) -> History:
    """The rows of a history from position `start` to `stop`."""
    first = bisect_right(history, start, key=lambda rows: rows.end)
    last = bisect_left(history, stop, key=lambda rows: rows.chunk.start + rows.start)
    if start >= stop or first >= last:
        return ()

    def clipped(rows: RowSpan) -> RowSpan:
        return RowSpan(rows.chunk, max(rows.start, start - rows.chunk.start), min(rows.stop, stop - rows.chunk.start))

    ends = clipped(history[first]), clipped(history[last - 1])
    return ends[:1] if last - first == 1 else (ends[0], *history[first + 1 : last - 1], ends[1])


def _length(history: History) -> int:
    return history[-1].end - history[0].chunk.start - history[0].start if history else 0


def _tokens(history: History) -> tuple[int, ...]:
    return tuple(token for rows in history for token in rows.chunk.tokens[rows.start : rows.stop])


class Timeline:
    """The chunks of a run, in order."""

    def __init__(self, steps: Sequence[Step], pairing: str, vocab: int) -> None:
        self.steps = steps
        self.chunks: list[RowChunk] = []
        self._shift = int(pairing == "shifted")
        self._written: dict[tuple[str, int], History] = defaultdict(tuple)
        self._kept: dict[int, int] = defaultdict(int)  # trunk rows of each slot
        for index, step in enumerate(steps):
            if max(step.tokens) >= vocab:
                raise BadInput(f"step {index}: token {max(step.tokens)} is outside the model's vocabulary of {vocab}")
            if step.graph == "trunk":
                self._trunk(index, step)
            else:
                self._draft(index, step)

    def _trunk(self, index: int, step: Step) -> None:
        if step.prefix_from is not None:
            self._take_prefix(index, step.slot, step.prefix_from, step.start)
        if step.start not in (0, self._kept[step.slot]):
            raise BadInput(
                f"step {index} starts at position {step.start}, but its slot has kept {self._kept[step.slot]} rows"
            )
        if step.start == 0:
            self._written["draft", step.slot] = ()
        self._add(index, step, ())
        self._kept[step.slot] = step.start + step.keep

    def _take_prefix(self, index: int, slot: int, source: int, rows: int) -> None:
        if rows > self._kept[source]:
            raise BadInput(f"step {index} takes {rows} rows from slot {source}, which has kept {self._kept[source]}")
        for graph in ("trunk", "draft"):
            self._written[graph, slot] = _between(self._written[graph, source], 0, rows)
        self._kept[slot] = rows

    def _draft(self, index: int, step: Step) -> None:
        written = _length(self._written["draft", step.slot])
        if step.chained:
            if not 0 < step.start <= written:
                raise BadInput(f"step {index} is chained at position {step.start}, but no draft row comes before it")
            self._add(index, step, _between(self._written["draft", step.slot], step.start - 1, step.start))
            return
        trunk = self._written["trunk", step.slot]
        if (needed := step.start + step.rows - 1 + self._shift) > _length(trunk):
            raise BadInput(
                f"step {index}: the draft needs the trunk's hidden row at position {needed - 1}, but slot {step.slot} "
                f"has had {_length(trunk)} rows. Check the pairing, and that chained steps are marked"
            )
        if written < step.start:
            tokens = _tokens(_between(trunk, written + self._shift, step.start + self._shift))
            tokens += step.tokens[: step.start - written - len(tokens)]
            missing = Step("draft", step.slot, tokens, tuple(range(written, step.start)), len(tokens))
            self._add(None, missing, self._hidden(missing))
        self._add(index, replace(step, tokens=self._known_tokens(index, step)), self._hidden(step))

    def _hidden(self, step: Step) -> History:
        first = step.start - 1 + self._shift
        return _between(self._written["trunk", step.slot], first, first + step.rows)

    def _known_tokens(self, index: int, step: Step) -> tuple[int, ...]:
        """A draft row that is kept takes the token that the trunk kept there, whatever the step says."""
        first, kept = step.start + self._shift, self._kept[step.slot]
        known = _tokens(_between(self._written["trunk", step.slot], first, min(first + step.keep, kept)))
        if self._shift and step.keep > 1 and first + step.keep == kept + 1:  # the next prompt chunk's first token
            rest = (self.steps[i] for i in range(index, len(self.steps)))
            later = (s for s in rest if s.graph == "trunk" and s.slot == step.slot)
            if (following := next(later, None)) and following.start == kept:
                known += following.tokens[:1]
        return known + step.tokens[len(known) :]

    def _add(self, index: int | None, step: Step, feed: History) -> None:
        written = self._written[step.graph, step.slot]
        history = _between(written, 0, step.start)
        replaced = () if history else _between(written, 0, self._kept[step.slot])
        size = CHUNK_ROWS if step.tapped else UNTAPPED_CHUNK_ROWS
        fed = feed[-1].end - step.rows if feed else 0  # the position of the hidden row that feeds the first row
        for offset in range(0, step.rows, size):
            chunk = RowChunk(
                index=len(self.chunks),
                step=index,
                offset=offset,
                last=offset + size >= step.rows,
                graph=step.graph,
                slot=step.slot,
                tokens=step.tokens[offset : offset + size],
                start=step.start + offset,
                earlier=history,
                feed=_between(feed, fed + offset, fed + offset + size),
                chained=step.chained,
                replaces=replaced[-1] if replaced and not offset else None,
            )
            self.chunks.append(chunk)
            history += (RowSpan(chunk, 0, chunk.rows),)
        self._written[step.graph, step.slot] = history
