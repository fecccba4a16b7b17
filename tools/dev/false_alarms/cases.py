"""What one seeded run is: its prompt, and which of its taps the judge gets to see."""

import argparse
import inspect
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

from tapgate.gates.oracle.graph.nodes import Role
from tapgate.gates.oracle.taps import stages
from tapgate.model.file import ModelFile
from tapgate.model.spec import Spec
from tapgate.model.text.tokenizer import Tokenizer
from tapgate.refsets.source import MemoryTaps, TapSource

TEXTS = ("source", "random tokens", "source", "one token", "source", "a few tokens")
SHORT_ROWS = 128
LONG_EVERY = 23  # every so many seeds take a longer prompt than that
LONGEST_SHARE = 1 / 3  # of those, the share that take the longest
PROMPT_CHUNKS = (None, None, 7, 64, 100)  # None lets the script choose
MOST_STEPS = 20


@dataclass(frozen=True)
class SeededCase:
    seed: int
    text: str  # one of TEXTS
    prompt: tuple[int, ...]
    chunk: int | None
    level: str  # one of LEVELS
    bare_prompt: bool  # the prompt's steps give only their tokens

    @staticmethod
    def drawn(model: ModelFile, seed: int, max_rows: int, min_rows: int = 1) -> "SeededCase":
        rng = random.Random(seed)
        rows = _rows(seed % LONG_EVERY == LONG_EVERY - 1 or min_rows >= SHORT_ROWS, min_rows, max_rows, rng)
        text, chunk = TEXTS[seed % len(TEXTS)], rng.choice(PROMPT_CHUNKS)
        chunk = chunk if chunk and rows <= MOST_STEPS * chunk else None
        return SeededCase(
            seed, text, _prompt(model, text, rows, rng), chunk, rng.choice(list(LEVELS)), rng.random() < 0.25
        )

    def seen(self, source: TapSource, spec: Spec) -> TapSource:
        """The taps that this case hands to the judge."""
        names, seen = LEVELS[self.level](spec, random.Random(self.seed)), MemoryTaps(source.info)
        for index, step in enumerate(source.steps):
            if self.bare_prompt and step.start < len(self.prompt):
                seen.add(replace(step, tapped=False), {})
            else:
                seen.add(step, {name: source.read(index, name) for name in names.intersection(source.names(index))})
        return seen


def _rows(long: bool, min_rows: int, max_rows: int, rng: random.Random) -> int:
    """Log-uniform. Most prompts are short, as they are cheap and leave the least to average over."""
    short = min(SHORT_ROWS, max_rows)
    if long and rng.random() < LONGEST_SHARE:
        return max_rows
    least, most = (max(short, min_rows), max_rows) if long else (min_rows, short)
    return round(least * math.pow(most / least, rng.random()))


def _prompt(model: ModelFile, text: str, rows: int, rng: random.Random) -> tuple[int, ...]:
    if text == "source":
        source = source_tokens(model)
        start = rng.randrange(len(source))
        return tuple(source[(start + row) % len(source)] for row in range(rows))
    period = {"one token": 1, "a few tokens": rng.randint(2, 12)}.get(text, rows)
    tokens = [rng.randrange(model.spec.vocab) for _ in range(period)]
    return tuple(tokens[row % period] for row in range(rows))


@cache
def source_tokens(model: ModelFile) -> list[int]:
    """Real text that every machine has."""
    return Tokenizer(model.metadata).encode(inspect.getsource(argparse))


def _layers(spec: Spec, rng: random.Random) -> set[str]:
    return {name for stage in stages(spec) for name in stage.outputs}


def _modules(spec: Spec, rng: random.Random) -> set[str]:
    """What goes into and comes out of each mixer and FFN."""
    around = [node for stage in stages(spec) for node in stage.nodes if not node.part]
    return {name for node in around for name in (node.name, *node.inputs)}


def _some(spec: Spec, rng: random.Random) -> set[str]:
    """Each layer's output, and a random half of the other ops."""
    nodes = [node for stage in stages(spec) for node in stage.nodes if node.role is not Role.HIDDEN]
    ops = {op for op in sorted({node.op for node in nodes}) if rng.random() < 0.5}
    return _layers(spec, rng) | {node.name for node in nodes if node.op in ops}


def _all(spec: Spec, rng: random.Random) -> set[str]:
    return {node.name for stage in stages(spec) for node in stage.nodes}


LEVELS: dict[str, Callable[[Spec, random.Random], set[str]]] = {
    "all taps": _all,
    "some taps": _some,
    "module taps": _modules,
    "layer outputs": _layers,
}
