"""The steps that a dump takes, and the tokens that it gives them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tapgate.refsets.steps import Graph, Step

DEPTH = 3  # chained draft steps
KEPT = 2  # of the multi-row step's DEPTH + 1 rows, so that the step after it follows a rollback
MAX_CHUNK = 512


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

    The draft walks each trunk step's rows straight after it. Tokens after the prompt are llama.cpp's greedy choices.
    """

    def __init__(self, prompt: Sequence[int], draft: bool, chunk: int | None = None) -> None:
        super().__init__([])
        self._prompt = list(prompt)
        self._text = list(prompt)
        self._walked: tuple[int, ...] = ()
        self._draft = draft
        end = len(prompt)
        chunk = chunk or min(MAX_CHUNK, end // 2 + 1, max(1, end - 1))
        for start in range(0, end, chunk):
            self._pass(start, min(chunk, end - start))
        self._pass(end, 1)
        for link in range(DEPTH if draft else 0):
            self._add("draft", end + 1 + link, 1, keep=0, chained=link > 0)
        self._pass(end + 1, DEPTH + 1, KEPT)
        self._pass(end + 1 + KEPT, 1)

    def _pass(self, start: int, rows: int, keep: int | None = None) -> None:
        self._add("trunk", start, rows, keep or rows)
        if self._draft:
            self._add("draft", start, rows, keep or rows)

    def _add(self, graph: Graph, start: int, rows: int, keep: int, chained: bool = False) -> None:
        self.steps.append(Step(graph, 0, (0,) * rows, tuple(range(start, start + rows)), keep, chained))

    def filled(self, step: Step) -> Step:
        if step.graph == "draft" and step.keep:
            return replace(step, tokens=self._walked)
        # With no draft to propose them, the multi-row step's later rows repeat the prompt.
        tokens = self._text[step.start : step.start + step.rows] + self._prompt[:DEPTH] * DEPTH
        return replace(step, tokens=tuple(tokens[: step.rows]))

    def saw(self, step: Step, logits: np.ndarray) -> None:
        if step.graph == "trunk":
            self._walked = step.tokens
            if step.start + step.keep >= len(self._prompt):
                chosen = int(logits[step.keep - step.rows - 1].argmax())
                self._text[step.start :] = [*step.tokens[: step.keep], chosen]
        elif not step.keep:
            self._text[step.start + 1 :] = [int(logits[-1].argmax())]
