"""The steps that a dump takes, and the tokens that it gives them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tapgate.model.spec import Spec
from tapgate.refsets.steps import Graph, Step
from tapgate.tools.dump.engine import ForeignEngine

DEPTH = 3  # chained draft steps
KEPT = 2  # of the multi-row step's DEPTH + 1 rows, so that the step after it follows a rollback
MAX_CHUNK = 512

# A row of 35B-A3B's taps takes about 15 MB, so each use takes only the tokens that it needs from this text.
DEFAULT_PROMPT = '''def read_lines(path, encoding="utf-8"):
    """Return the lines of a file, without their endings."""
    with open(path, encoding=encoding) as file:
        for line in file:
            yield line.rstrip("\\r\\n")


class WordCounter:
    """Count how often each word appears, ignoring case and any word shorter than `shortest`."""

    def __init__(self, shortest=3):
        self.shortest = shortest
        self.counts = {}

    def update(self, lines):
        for word in (word.lower() for line in lines for word in line.split()):
            if len(word) >= self.shortest:
                self.counts[word] = self.counts.get(word, 0) + 1

    def most_common(self, limit=10):
        return sorted(self.counts.items(), key=lambda item: -item[1])[:limit]
'''
SET_TOKENS = 32  # for a reference set
VERDICT_TOKENS = 128  # for judging the engine itself: tests that pool over rows sharpen with their number


def describe(step: Step) -> str:
    where = f"position {step.start}" if step.rows == 1 else f"positions {step.start}-{step.positions[-1]}"
    notes = [f"slot {step.slot}"] * (step.slot > 0) + ["chained"] * step.chained
    return ", ".join([step.graph, where, *notes, *[f"keeps {step.keep}"] * (step.keep < step.rows)])


def fed_positions(step: Step, pairing: str) -> range:
    """The trunk's hidden rows that a draft step is fed. Row -1 is zeros."""
    first = step.start - (pairing == "zero-row")
    return range(0) if step.chained else range(first, first + step.rows)


class Script:
    """Steps whose tokens are known beforehand."""

    def __init__(self, steps: Sequence[Step], pairing: str = "zero-row") -> None:
        self.steps = list(steps)
        self.pairing = pairing

    def filled(self, step: Step) -> Step:
        """The step with its real tokens."""
        return step

    def saw(self, step: Step, logits: np.ndarray) -> None:
        """Take note of the logits of a step's last rows."""


class Greedy(Script):
    """A prompt in chunks, a single row, a chain of proposals, a multi-row step that is partly kept, and a single row.

    The draft runs over each trunk step's rows straight after it. Tokens after the prompt are the engine's greedy
    choices. With no `rollback`, the multi-row step is kept whole. With `replay`, it is dropped whole, and another
    step runs its accepted rows again.
    """

    def __init__(
        self, prompt: Sequence[int], draft: bool, chunk: int | None = None, rollback: bool = True, replay: bool = False
    ) -> None:
        super().__init__([])
        self._prompt = list(prompt)
        self._text = list(prompt)
        self._trunk_tokens: tuple[int, ...] = ()
        self._draft = draft
        end = len(prompt)
        chunk = chunk or min(MAX_CHUNK, end // 2 + 1, max(1, end - 1))
        for start in range(0, end, chunk):
            self._pass(start, min(chunk, end - start))
        self._pass(end, 1)
        for draft_step in range(DEPTH if draft else 0):
            self._add("draft", end + 1 + draft_step, 1, keep=0, chained=draft_step > 0)
        kept = KEPT if rollback else DEPTH + 1
        if replay:
            self._add("trunk", end + 1, DEPTH + 1, keep=0)
        self._pass(end + 1, kept if replay else DEPTH + 1, kept)
        self._pass(end + 1 + kept, 1)

    def _pass(self, start: int, rows: int, keep: int | None = None) -> None:
        self._add("trunk", start, rows, keep or rows)
        if self._draft:
            self._add("draft", start, rows, keep or rows)

    def _add(self, graph: Graph, start: int, rows: int, keep: int, chained: bool = False) -> None:
        self.steps.append(Step(graph, 0, (0,) * rows, tuple(range(start, start + rows)), keep, chained))

    def filled(self, step: Step) -> Step:
        if step.graph == "draft" and step.keep:
            return replace(step, tokens=self._trunk_tokens)
        # With no draft to propose them, the multi-row step's later rows repeat the prompt.
        tokens = self._text[step.start : step.start + step.rows] + self._prompt[:DEPTH] * DEPTH
        return replace(step, tokens=tuple(tokens[: step.rows]))

    def saw(self, step: Step, logits: np.ndarray) -> None:
        if step.graph == "trunk":
            self._trunk_tokens = step.tokens
            if step.keep and step.start + step.keep >= len(self._prompt):
                chosen = int(logits[step.keep - step.rows - 1].argmax())
                self._text[step.start :] = [*step.tokens[: step.keep], chosen]
        elif not step.keep:
            self._text[step.start + 1 :] = [int(logits[-1].argmax())]


def script_for(engine: ForeignEngine, spec: Spec, prompt: Sequence[int], chunk: int | None = None) -> Greedy:
    """Every kind of step that this engine can take with this model."""
    return Greedy(prompt, spec.has_draft and engine.drafts(spec), chunk, engine.rolls_back, engine.replays(spec))
