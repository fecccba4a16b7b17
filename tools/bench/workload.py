"""What is measured, on which prompts, and how often."""

import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice

SHALLOW_PROMPT = 64  # random tokens that stand for context 0
PREFILL_SECONDS = 3.0  # a long prompt is not repeated once it has taken this long in all


@dataclass(frozen=True)
class Workload:
    """The cases of one run."""

    vocab: int
    contexts: tuple[int, ...]  # tokens before decoding starts, ascending; 0 is a short prompt
    depths: tuple[int, ...]  # draft depths, ascending; plain decode is always measured
    prefill: int  # length of the prompt for the prefill ratios; 0 for none
    slots: int
    tokens: int  # decoded in each sample
    repeats: int
    texts: tuple[tuple[int, ...], ...] = ()  # the user's prompts; without any, tokens are random
    profile: bool = False
    auto: bool = False  # also measure `--mtp auto`, at context 0

    @property
    def lengths(self) -> list[int]:
        """Every prompt length to run, ascending."""
        return sorted({*self.contexts, self.prefill} if self.prefill else self.contexts)

    @property
    def longest(self) -> int:
        short = max(map(len, self.texts), default=SHALLOW_PROMPT)
        return max(length or short for length in self.lengths)

    @property
    def ctx(self) -> int:
        """Positions for the longest prompt and all that is decoded after it. A sample may overrun by two passes."""
        sample = self.tokens + 2 * (max(self.depths, default=0) + 1)
        return self.longest + max(len(self.depths), 1) * (self.repeats + 1) * sample + 1

    def prompt(self, length: int, variant: int = 0) -> list[int]:
        """A prompt of `length` tokens. The user's text is cut or repeated to that length, and kept whole for 0."""
        if self.texts:
            text = self.texts[variant % len(self.texts)]
            return list(islice(cycle(text), length or len(text)))
        return random.Random(variant).choices(range(self.vocab), k=length or SHALLOW_PROMPT)

    def prefill_repeats(self, length: int) -> Iterator[int]:
        """Count the repeats of a prefill, stopping early on a long prompt that is not the one for the ratios."""
        start = time.perf_counter()
        for repeat in range(self.repeats):
            yield repeat
            if length not in (0, self.prefill) and time.perf_counter() - start > PREFILL_SECONDS:
                return
