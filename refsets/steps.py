"""A step: one pass of the trunk or of the draft over consecutive rows of one slot."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tapgate.refsets.errors import TapSetError

Graph = Literal["trunk", "draft"]

ACTIVATION_PRECISIONS = ("f32", "f16", "bf16", "ggml")


@dataclass(frozen=True)
class Step:
    """What a pass was given, and how much of it was committed.

    A step that starts at position 0 starts its graph of the slot afresh. One that starts at position p sees, for each
    earlier position, the row that its graph last wrote there. With `prefix_from`, its slot first takes over another
    slot's earlier rows, the draft's included, as on a hit in a prefix cache.
    """

    graph: Graph
    slot: int
    tokens: tuple[int, ...]
    positions: tuple[int, ...]
    keep: int  # leading rows that were committed; 0 for a draft's proposals
    chained: bool = False  # a draft step fed the output of the slot's previous draft step
    precision: str | None = None  # of activations, where it differs from the declared one
    tapped: bool = True  # False: it holds only history that later steps need, and is not judged
    prefix_from: int | None = None  # the slot whose kept rows below `start` this trunk step resumes from

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokens", tuple(int(token) for token in self.tokens))
        object.__setattr__(self, "positions", tuple(int(position) for position in self.positions))
        if problem := self._problem():
            raise TapSetError(problem)

    @property
    def rows(self) -> int:
        return len(self.tokens)

    @property
    def start(self) -> int:
        return self.positions[0]

    def _problem(self) -> str | None:
        if self.graph not in ("trunk", "draft"):
            return f"graph is {self.graph!r}, not 'trunk' or 'draft'"
        if not self.tokens:
            return "a step needs at least one token"
        if len(self.positions) != self.rows:
            return f"{self.rows} tokens but {len(self.positions)} positions"
        if min(self.slot, self.start, *self.tokens) < 0:
            return "a slot, position or token is negative"
        if self.positions != tuple(range(self.start, self.start + self.rows)):
            return "positions are not consecutive"
        if not 0 <= self.keep <= self.rows:
            return f"keep is {self.keep}, but the step has {self.rows} rows"
        if self.chained and (self.graph != "draft" or self.rows != 1):
            return "only a draft step of one row can be chained"
        if self.prefix_from is not None and (self.graph != "trunk" or self.start == 0):
            return "only a trunk step that starts past position 0 can take a prefix from a slot"
        if self.precision not in (None, *ACTIVATION_PRECISIONS):
            return f"precision is {self.precision!r}, not one of {', '.join(ACTIVATION_PRECISIONS)}"
        return None


@dataclass(frozen=True)
class Packing:
    """Where the steps of one pass lie in its arrays. Rows that belong to no step are padding."""

    rows: int
    offsets: tuple[int, ...]  # of each step's first row
    logit_rows: tuple[int, ...] | None = None  # each row's place in the logits, or -1. Else they are told by their size


class Cursor:
    """Follows steps in order, and knows where each slot's next step starts."""

    def __init__(self) -> None:
        self._committed: dict[tuple[str, int], int] = {}
        self._after_draft: dict[int, int] = {}

    def next_start(self, graph: str, slot: int, chained: bool = False) -> int:
        """The position after the committed rows or, for a chained step, after the previous draft step's rows."""
        return self._after_draft.get(slot, 0) if chained else self._committed.get((graph, slot), 0)

    def advance(self, step: Step) -> None:
        """Take the next step, or refuse one that cannot follow those before it."""
        self.check(step)
        self.take(step)

    def check(self, step: Step) -> None:
        if step.prefix_from is not None:
            if step.start > (kept := self.next_start("trunk", step.prefix_from)):
                raise TapSetError(f"it takes {step.start} rows from slot {step.prefix_from}, which has kept {kept}")
        elif step.graph == "trunk" and step.start not in (0, kept := self.next_start("trunk", step.slot)):
            raise TapSetError(f"it starts at position {step.start}, but slot {step.slot} has kept {kept} rows")
        if step.chained and step.slot not in self._after_draft:
            raise TapSetError(f"it is chained, but slot {step.slot} has had no draft step")

    def take(self, step: Step) -> None:
        if step.prefix_from is not None:
            self._committed["draft", step.slot] = min(step.start, self.next_start("draft", step.prefix_from))
        if step.graph == "draft":
            self._after_draft[step.slot] = step.start + (step.keep or step.rows)
        if step.keep or not step.chained:
            self._committed[step.graph, step.slot] = step.start + step.keep


def check_order(steps: Sequence[Step]) -> None:
    """Refuse steps that no engine could have taken in this order."""
    cursor = Cursor()
    for index, step in enumerate(steps):
        try:
            cursor.advance(step)
        except TapSetError as error:
            raise TapSetError(f"step {index}: {error}") from None
