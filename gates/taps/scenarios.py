"""Steps for the engine to take. A step whose precision is `PREFILL` goes through the prefill kernels."""

import random
from collections.abc import Sequence
from dataclasses import replace

from tapgate.model.engine.config import MAX_DEPTH
from tapgate.model.engine.tile_edges import Boundaries
from tapgate.model.errors import BadInput
from tapgate.model.spec import Spec
from tapgate.refsets.source import TapSource
from tapgate.refsets.steps import Cursor, Step

PREFILL = "f16"
CHAIN = 3  # proposals in a chain of drafts


class StoreOnly(Step):
    """A walk that stops once the draft's cache is written."""


class Script:
    """Steps of one slot over seeded tokens. If `draft`, it walks the rows of each trunk step straight after it."""

    def __init__(self, spec: Spec, seed: int = 0, slot: int = 0, draft: bool = True) -> None:
        self.steps: list[Step] = []
        self.length = 0
        self._vocab, self._slot, self._draft = spec.vocab, slot, draft and spec.has_draft
        self._random = random.Random(seed)

    def tokens(self, count: int) -> list[int]:
        return [self._random.randrange(self._vocab) for _ in range(count)]

    def restart(self) -> None:
        self.length = 0

    def prefill(self, rows: int, tapped: bool = True, repeated: int = 0, store_only: bool = False) -> None:
        """The first `repeated` rows take one token, which sends them to the same experts."""
        if rows > 0:
            self._pass(self.tokens(1) * repeated + self.tokens(rows - repeated), rows, PREFILL, tapped, store_only)

    def decode(self, rows: int = 1, keep: int | None = None) -> None:
        self._pass(self.tokens(rows), keep or rows, None)

    def propose(self, links: int = CHAIN) -> None:
        for link, token in enumerate(self.tokens(links) if self._draft else ()):
            self.steps.append(Step("draft", self._slot, (token,), (self.length + link,), 0, chained=link > 0))

    def _pass(
        self, tokens: Sequence[int], keep: int, precision: str | None, tapped: bool = True, store_only: bool = False
    ) -> None:
        positions = tuple(range(self.length, self.length + len(tokens)))
        fields = (self._slot, tuple(tokens), positions, keep, False, precision, tapped)
        self.steps.append(Step("trunk", *fields))
        if self._draft:
            self.steps.append((StoreOnly if store_only else Step)("draft", *fields))
        self.length += keep


def like_a_set(script: Script) -> list[Step]:
    """Each kind of step that a reference set has, for a model that has none."""
    script.prefill(6)
    script.prefill(5)
    script.decode()
    script.propose()
    script.decode(CHAIN + 1, keep=2)
    script.decode()
    return script.steps


def across_boundaries(script: Script, edges: Boundaries) -> list[Step]:
    """Steps shorter than the conv's window, chunks longer than every tile, and decode rows astride every split."""
    wide, (first_split, *later_splits) = edges.decode_rows + 1, edges.positions

    def astride(position: int) -> None:
        script.propose(1)
        script.decode(wide, keep=position + 1 - script.length)

    script.decode()
    script.prefill(2)
    script.prefill(first_split - 2 - script.length, store_only=True)
    astride(first_split)
    script.restart()
    rows = tile_crossing_rows(edges)
    script.prefill(rows, repeated=min(rows - 4, 2 * edges.expert_rows))
    for position in later_splits:
        if script.length > position - 2:
            script.restart()
        script.prefill(position - 2 - script.length - edges.expert_rows - 3, tapped=False)
        script.prefill(position - 2 - script.length, store_only=True)
        astride(position)
    return script.steps


def tile_crossing_rows(edges: Boundaries) -> int:
    """Rows of a chunk that ends part of the way into a further tile."""
    return edges.prefill_rows + edges.expert_rows // 4 + 1


def at_the_end_of(script: Script, edges: Boundaries, length: int) -> list[Step]:
    """A prompt that is tapped only at its end, then decode rows up to the last position of `length`."""
    wide = edges.decode_rows + 1
    script.prefill(length - wide - edges.expert_rows - 3, tapped=False)
    script.prefill(length - wide - script.length)
    script.propose()
    script.decode(wide)
    return script.steps


def end_of(steps: Sequence[Step]) -> int:
    """The context that the steps need."""
    return max(step.start + step.rows for step in steps)


def depth_of(steps: Sequence[Step]) -> int:
    """The depth that the steps need."""
    return max((step.rows - 1 for step in steps if step.precision != PREFILL), default=0)


def is_walk(step: Step, before: Step | None) -> bool:
    """Whether a step is the draft's walk over the rows of the step before it."""
    if before is None or (before.graph, step.graph) != ("trunk", "draft") or step.chained or not step.keep:
        return False
    return (step.slot, step.tokens, step.positions) == (before.slot, before.tokens, before.positions)


def steps_of_set(reference: TapSource) -> list[Step]:
    """A set's steps as our engine takes them: several rows that are all kept go through prefill."""
    steps: list[Step] = []
    cursor, drafts = Cursor(), any(step.graph == "draft" for step in reference.steps)
    for index, step in enumerate(reference.steps):
        before, following = steps[-1] if steps else None, reference.steps[index + 1 : index + 2]
        if step.graph == "trunk":
            prefill = 1 < step.rows == step.keep
            walked = not drafts or not following or is_walk(following[0], step)
            possible = walked and (prefill or (step.keep > 0 and step.rows <= MAX_DEPTH + 1))
        elif before and is_walk(step, before):
            prefill, possible = before.precision == PREFILL, reference.info.pairing != "shifted"
        else:
            start = cursor.next_start("draft" if step.chained else "trunk", step.slot, step.chained)
            follows = not step.chained or (before is not None and (before.slot, before.keep) == (step.slot, 0))
            prefill, possible = False, follows and (step.rows, step.keep, step.start) == (1, 0, start)
        if not possible:
            raise BadInput(
                f"our engine does not take step {index} of this set as the set does: "
                "dump one without --like, or use this one with `tapgate compare`"
            )
        cursor.advance(step)
        steps.append(replace(step, precision=PREFILL if prefill else None))
    return steps
