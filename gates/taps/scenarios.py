"""Steps for the engine to take."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tapgate.model.engine.config import MAX_DEPTH
from tapgate.model.engine.tile_edges import TileEdges
from tapgate.model.errors import BadInput
from tapgate.model.spec import Spec
from tapgate.refsets.source import TapSource
from tapgate.refsets.steps import Cursor, Step

CHAIN = 3  # proposals in a chain of drafts
PREFILL_PRECISION = "f16"  # of the operands of its matmuls


@dataclass(frozen=True)
class EngineStep(Step):
    """A step, and the way that our engine takes it."""

    prefill: bool = False  # through the prefill kernels
    fill_kv: bool = False  # a draft forward that stops once the KV cache is written


@dataclass(frozen=True)
class Scenario:
    title: str
    steps: Sequence[EngineStep]
    layers: tuple[int, ...] | None = None  # to tap; None is all
    reference: TapSource | None = None  # if given, each layer and draft step starts from its input and state


class StepWriter:
    """Steps of one slot over seeded tokens. If `draft`, a draft forward over the same rows follows each trunk step."""

    def __init__(self, spec: Spec, seed: int = 0, slot: int = 0, draft: bool = True) -> None:
        self.steps: list[EngineStep] = []
        self.length = 0
        self._vocab, self._slot, self._draft = spec.vocab, slot, draft and spec.has_draft
        self._random = random.Random(seed)

    def tokens(self, count: int) -> tuple[int, ...]:
        return tuple(self._random.randrange(self._vocab) for _ in range(count))

    def restart(self) -> None:
        self.length = 0

    def prefill(self, rows: int, tapped: bool = True, repeated: int = 0, fill_kv: bool = False) -> None:
        """The first `repeated` rows take one token, which sends them to the same experts."""
        if rows > 0:
            step = self._trunk(self.tokens(1) * repeated + self.tokens(rows - repeated), rows)
            self._add(replace(step, prefill=True, precision=PREFILL_PRECISION, tapped=tapped), fill_kv)

    def decode(self, rows: int = 1, keep: int | None = None) -> None:
        self._add(self._trunk(self.tokens(rows), keep or rows))

    def propose(self, count: int = CHAIN) -> None:
        for ahead, token in enumerate(self.tokens(count) if self._draft else ()):
            self.steps.append(EngineStep("draft", self._slot, (token,), (self.length + ahead,), 0, chained=ahead > 0))

    def _trunk(self, tokens: tuple[int, ...], keep: int) -> EngineStep:
        return EngineStep("trunk", self._slot, tokens, tuple(range(self.length, self.length + len(tokens))), keep)

    def _add(self, trunk: EngineStep, fill_kv: bool = False) -> None:
        self.steps.append(trunk)
        if self._draft:
            self.steps.append(replace(trunk, graph="draft", fill_kv=fill_kv))
        self.length += trunk.keep


def like_a_set(writer: StepWriter) -> list[EngineStep]:
    """Each kind of step that a reference set has, for a model that has none."""
    writer.prefill(6)
    writer.prefill(5)
    writer.decode()
    writer.propose()
    writer.decode(CHAIN + 1, keep=2)
    writer.decode()
    return writer.steps


def across_boundaries(writer: StepWriter, edges: TileEdges) -> list[EngineStep]:
    """Steps shorter than the conv's window, chunks longer than every tile, and decode rows astride every split."""
    wide, (first_split, *later_splits) = edges.decode_rows + 1, edges.positions

    def astride(position: int) -> None:
        writer.propose(1)
        writer.decode(wide, keep=position + 1 - writer.length)

    writer.decode()
    writer.prefill(2)
    writer.prefill(first_split - 2 - writer.length, fill_kv=True)
    astride(first_split)
    writer.restart()
    rows = tile_crossing_rows(edges)
    writer.prefill(rows, repeated=min(rows - 4, edges.expert_rows + edges.expert_rows // 4 + 1))
    for position in later_splits:
        if writer.length > position - 2:
            writer.restart()
        writer.prefill(position - 2 - writer.length - edges.query_rows - 3, tapped=False)
        writer.prefill(position - 2 - writer.length, fill_kv=True)
        astride(position)
    return writer.steps


def tile_crossing_rows(edges: TileEdges) -> int:
    """Rows of a chunk that ends part of the way into a further tile."""
    return edges.prefill_rows + edges.query_rows // 4 + 1


def at_the_end_of(writer: StepWriter, edges: TileEdges, length: int) -> list[EngineStep]:
    """A prompt that is tapped only at its end, then decode rows up to the last position of `length`."""
    wide = edges.decode_rows + 1
    writer.prefill(length - wide - edges.query_rows - 3, tapped=False)
    writer.prefill(length - wide - writer.length)
    writer.propose()
    writer.decode(wide)
    return writer.steps


def end_of(steps: Sequence[Step]) -> int:
    """The context that the steps need."""
    return max(step.start + step.rows for step in steps)


def depth_of(steps: Sequence[EngineStep]) -> int:
    """The depth that the steps need. A trunk step that keeps no row must not overwrite the state before it."""
    return max((step.rows - bool(step.keep) for step in steps if step.graph == "trunk" and not step.prefill), default=0)


def is_draft_forward(step: Step, before: Step | None) -> bool:
    """Whether a step is the draft forward over the rows of the step before it."""
    if before is None or (before.graph, step.graph) != ("trunk", "draft") or step.chained or not step.keep:
        return False
    return (step.slot, step.tokens, step.positions) == (before.slot, before.tokens, before.positions)


def steps_of_set(reference: TapSource) -> list[EngineStep]:
    """A set's steps as our engine takes them: several rows that are all kept go through prefill."""
    steps: list[EngineStep] = []
    cursor, drafts = Cursor(), any(step.graph == "draft" for step in reference.steps)
    for index, step in enumerate(reference.steps):
        before, following = steps[-1] if steps else None, reference.steps[index + 1 : index + 2]
        if step.graph == "trunk":
            prefill = 1 < step.rows == step.keep
            drafted = not (drafts and following and step.keep) or is_draft_forward(following[0], step)
            fits = prefill or step.rows - bool(step.keep) <= MAX_DEPTH
            possible = drafted and fits and step.prefix_from is None
        elif before and is_draft_forward(step, before):
            prefill, possible = before.prefill, reference.info.pairing != "shifted"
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
        declared = replace(step, precision=PREFILL_PRECISION if prefill else None)
        steps.append(EngineStep(**vars(declared), prefill=prefill))
    return steps
