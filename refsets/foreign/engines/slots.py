"""From a serving engine's batches to steps: which slot each sequence is in, and what was rolled back or reused."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from tapgate.refsets import limits
from tapgate.refsets.errors import TapSetError
from tapgate.refsets.source import Info
from tapgate.refsets.steps import Graph, Packing, Step, check_order
from tapgate.refsets.store.containers import Arrays


@dataclass(frozen=True)
class PackedBatch:
    """One forward pass as an engine saw it: the rows of its sequences, one after another, and then any padding."""

    name: str
    graph: Graph
    shards: list[Arrays]  # one for each tensor-parallel rank
    tokens: Sequence[int]
    positions: Sequence[int]
    lengths: Sequence[int]  # the rows of each sequence
    requests: Sequence[Hashable] | None = None
    prompts: dict[Hashable, Sequence[int]] = field(default_factory=dict)  # of requests, where the dump has them
    speculative: bool = False  # it verifies proposals. This matters only where requests have no ids
    logit_rows: Sequence[int] | None = None


@dataclass(frozen=True)
class DumpedPass:
    """A batch's arrays, under the engine's names, with its steps."""

    shards: list[Arrays]
    steps: Sequence[Step]
    packing: Packing


@dataclass(frozen=True)
class Dump:
    """What an engine's folder holds."""

    engine: str  # its preset
    info: Info
    passes: list[DumpedPass]
    notices: list[str] = field(default_factory=list)


@dataclass(eq=False)
class _Slot:
    index: int
    tokens: list[int]
    trunk: int = -1  # its last trunk step
    draft: int | None = None  # the draft forward over that step
    speculative: bool = False


def passes_of(batches: Sequence[PackedBatch]) -> list[DumpedPass]:
    """Follow the requests through the batches. How much of a step was kept shows in where the next one starts."""
    if not batches:
        raise TapSetError("it holds no pass")
    follower, firsts = _Follower(), []
    for batch in batches:
        firsts.append(len(follower.steps))
        try:
            follower.take(batch)
        except TapSetError as error:
            raise TapSetError(f"{batch.name}: {error}") from None
    check_order(follower.steps)
    return [
        DumpedPass(batch.shards, follower.steps[first : first + len(batch.lengths)], _packing(batch))
        for batch, first in zip(batches, firsts, strict=True)
    ]


def _packing(batch: PackedBatch) -> Packing:
    logit_rows = None if batch.logit_rows is None else tuple(batch.logit_rows)
    return Packing(len(batch.positions), (0, *accumulate(batch.lengths[:-1])), logit_rows)


class _Follower:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._slots: list[_Slot] = []
        self._requests: dict[Hashable, _Slot] = {}
        self._running: list[_Slot] = []  # where requests have no ids: those that may go on, oldest first

    def take(self, batch: PackedBatch) -> None:
        _check(batch)
        if len(self.steps) + len(batch.lengths) > limits.STEPS:
            raise TapSetError(f"the dump has more than {limits.STEPS:,} steps, the limit")
        steps = []
        for offset, rows in zip(_packing(batch).offsets, batch.lengths, strict=True):
            span = slice(offset, offset + rows)
            steps.append(Step(batch.graph, 0, tuple(batch.tokens[span]), tuple(batch.positions[span]), rows))
        if batch.requests is None:
            self._take_anonymous(steps, batch.speculative)
            return
        for request, step in zip(batch.requests, steps, strict=True):
            if batch.graph == "trunk":
                self._requests[request] = self._trunk(step, self._requests.get(request), batch.prompts.get(request))
            elif request in self._requests:
                self._draft(step, self._requests[request])
            else:
                raise TapSetError(f"the draft runs for the request {request!r}, which the trunk has not seen")

    def _trunk(self, step: Step, slot: _Slot | None, prompt: Sequence[int] | None = None) -> _Slot:
        source = None
        if slot and step.start and self.steps[slot.trunk].start <= step.start <= len(slot.tokens):
            self._commit(slot, step.start)
        else:
            if step.start:
                known = slot.tokens if slot and len(slot.tokens) >= step.start else prompt
                source = self._holder_of_prefix(step.start, known)
            slot = _Slot(len(self._slots), source.tokens[: step.start] if source else [])
            self._slots.append(slot)
        slot.tokens += step.tokens
        slot.trunk, slot.draft = len(self.steps), None
        self.steps.append(replace(step, slot=slot.index, prefix_from=source.index if source else None))
        return slot

    def _commit(self, slot: _Slot, length: int) -> None:
        del slot.tokens[length:]
        for index in (slot.trunk, slot.draft):
            if index is not None:
                step = self.steps[index]
                self.steps[index] = replace(step, keep=max(min(length - step.start, step.rows), 0))

    def _draft(self, step: Step, slot: _Slot) -> None:
        """The first draft step after the trunk's takes its hidden rows, and later ones take the draft's own."""
        chained = slot.draft is not None
        if not chained:
            slot.draft = len(self.steps)
        self.steps.append(replace(step, slot=slot.index, keep=0, chained=chained))

    def _holder_of_prefix(self, rows: int, tokens: Sequence[int] | None) -> _Slot:
        """The first slot that computed the rows that a prefix cache gave to a new request."""
        wanted = list(tokens[:rows]) if tokens is not None and len(tokens) >= rows else None
        holders = [s for s in self._slots if len(s.tokens) >= rows and wanted in (None, s.tokens[:rows])]
        if not holders:
            raise TapSetError(
                f"a sequence starts at position {rows}, and no earlier pass has its rows before that: "
                "dump from the engine's first request on, or turn its prefix cache off"
            )
        if any(slot.tokens[:rows] != holders[0].tokens[:rows] for slot in holders):
            raise TapSetError(
                f"a sequence starts at position {rows}, and the dump does not say which of {len(holders)} earlier "
                "sequences it resumes: turn the engine's prefix cache off, or send fewer prompts"
            )
        return holders[0]

    def _take_anonymous(self, steps: list[Step], speculative: bool) -> None:
        """Without ids, a sequence is known by its length and by its place: a batch keeps its requests in order."""
        oldest_first = self._matched(steps, self._running)
        newest_first = self._matched(steps[::-1], self._running[::-1])[::-1]
        for step, one, other in zip(steps, oldest_first, newest_first, strict=True):
            if one is not other and (not one or not other or one.tokens != other.tokens):
                raise TapSetError(
                    f"several sequences could go on at position {step.start}, and this format has no request ids: "
                    "send prompts of clearly different lengths, or one at a time"
                )
        slots = [self._trunk(step, slot) for step, slot in zip(steps, oldest_first, strict=True)]
        for slot in slots:
            slot.speculative = speculative
        decoding = all(oldest_first) and (speculative or all(step.rows == 1 for step in steps))
        self._running = slots if decoding else list(dict.fromkeys([*self._running, *slots]))

    def _matched(self, steps: list[Step], running: list[_Slot]) -> list[_Slot | None]:
        found: list[_Slot | None] = []
        for step in steps:
            index = next((i for i, slot in enumerate(running) if self._goes_on(slot, step.start)), None)
            found.append(None if index is None else running[index])
            running = running if index is None else running[index + 1 :]
        return found

    def _goes_on(self, slot: _Slot, start: int) -> bool:
        first = self.steps[slot.trunk].start + 1 if slot.speculative else len(slot.tokens)
        return first <= start <= len(slot.tokens)


def _check(batch: PackedBatch) -> None:
    if not batch.lengths or min(batch.lengths) < 1 or sum(batch.lengths) > min(len(batch.tokens), len(batch.positions)):
        raise TapSetError(
            f"sequences of {list(batch.lengths[:8])} rows do not fit its {len(batch.tokens)} tokens "
            f"and {len(batch.positions)} positions"
        )
    if batch.requests is not None and len(batch.requests) != len(batch.lengths):
        raise TapSetError(f"it has {len(batch.requests)} requests but {len(batch.lengths)} sequences")
    if batch.logit_rows is not None and len(batch.logit_rows) != len(batch.positions):
        raise TapSetError("its logits' rows are not given for each of its rows")
