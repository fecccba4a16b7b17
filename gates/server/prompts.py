"""Seeded prompts."""

import argparse
import difflib
import inspect
import random
import textwrap

from tapgate.gates.server.queries import Tokens
from tapgate.model.errors import BadInput
from tapgate.model.file import ModelFile
from tapgate.model.text.tokenizer import Tokenizer

RUN_LINES = 3


class Prompts:
    """Splices a few lines at a time from Python's own library, so that no model knows a prompt by heart.

    If the file's tokenizer cannot be used, the tokens are random.
    """

    def __init__(self, model: ModelFile, seed: int) -> None:
        self._random, self._vocab = random.Random(seed), model.spec.vocab
        self._tokenizer = Tokenizer(model.metadata)
        source = "".join(inspect.getsource(module) for module in (argparse, difflib, textwrap))
        self._lines = [line for line in source.splitlines(keepends=True) if line.strip() and line.isascii()]

    def take(self, length: int) -> Tokens:
        tokens: list[int] = []
        while len(tokens) < length:
            tokens += self._run() or [self._random.randrange(self._vocab)]
        return tuple(tokens[:length])

    def _run(self) -> list[int]:
        first = self._random.randrange(len(self._lines) - RUN_LINES)
        try:
            tokens = self._tokenizer.encode("".join(self._lines[first : first + RUN_LINES]).lstrip(" "))
        except BadInput:
            return []
        return [token for token in tokens if token < self._vocab]
