"""Prompts through an engine's slots, their text onto stdout, and the figures at the end."""

import re
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tapgate.gates.report.text import printable
from tapgate.model.engine.engine import Engine
from tapgate.model.generate.auto_depth import AutoDepth
from tapgate.model.generate.sampling_params import Sampling
from tapgate.model.generate.sequence import Generation
from tapgate.model.generate.speculative import Decoder
from tapgate.model.text.tokenizer import TextStream, Tokenizer

_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class TextJob:
    prompts: Sequence[Sequence[int]]
    sampling: Sampling
    limit: int | None
    stop: Sequence[int]
    auto: AutoDepth | None = None  # without it, every pass has the engine's depth


def _spoken(text: Generation) -> list[int]:
    return text.tokens[:-1] if text.finish == "stop" else text.tokens


class Printer:
    """Streams texts in the order of their prompts. One that is not yet at the front waits."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._stream = TextStream(tokenizer)
        self._front = 0
        self._shown: int | None = None  # tokens of the front text; None before its heading

    def __call__(self, texts: list[Generation], total: int) -> None:
        while self._front < len(texts):
            text, tokens = texts[self._front], _spoken(texts[self._front])
            heading = f"--- prompt {self._front + 1} ---\n" if self._shown is None and total > 1 else ""
            fresh = self._stream.push(tokens[self._shown :], last=bool(text.finish))
            if sys.stdout.isatty():  # the model's text must not drive the terminal
                fresh = _CONTROLS.sub(lambda match: printable(match[0]), fresh)
            sys.stdout.write(heading + fresh + "\n" * bool(text.finish))
            sys.stdout.flush()
            if not text.finish:
                self._shown = len(tokens)
                return
            self._front, self._shown = self._front + 1, None


@dataclass
class Result:
    """The texts, in the order of their prompts. Each one's first token counts as the prompt's work."""

    texts: list[Generation] = field(default_factory=list)
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0

    @property
    def by_depth(self) -> list[tuple[int, int]]:
        """Accepted and drafted at each depth."""
        accepted = map(sum, zip(*(text.accepted_by_depth for text in self.texts), strict=True))
        drafted = map(sum, zip(*(text.drafted_by_depth for text in self.texts), strict=True))
        return list(zip(accepted, drafted, strict=True))

    @property
    def figures(self) -> dict[str, Any]:
        decoded = sum(len(text.tokens) - 1 for text in self.texts)
        return {
            "drafted": sum(text.drafted for text in self.texts),
            "accepted": sum(text.accepted for text in self.texts),
            "acceptance_by_depth": [accepted / drafted if drafted else None for accepted, drafted in self.by_depth],
            "tokens_per_second": decoded / self.decode_seconds if decoded else None,
            "prompt_tokens_per_second": sum(len(text.prompt) for text in self.texts) / self.prefill_seconds,
        }

    def document(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """`tokens` and `text` are the first prompt's, the figures are of all, and `results` has each prompt's own."""
        results = [
            {
                "prompt_tokens": text.prompt,
                "tokens": text.tokens,
                "text": tokenizer.decode(_spoken(text)),
                "finish": text.finish,
                "passes": text.passes,
                "drafted": text.drafted,
                "accepted": text.accepted,
            }
            for text in self.texts
        ]
        return {"tokens": results[0]["tokens"], "text": results[0]["text"], **self.figures, "results": results}

    def closing_lines(self) -> list[str]:
        lines = []
        for number, text in enumerate(self.texts, 1):
            which = f"prompt {number}: " if len(self.texts) > 1 else ""
            if text.finish == "context":
                lines.append(f"{which}stopped because the context of {text.ctx} is full; -c sets it")
            if text.drafted_by_depth and not text.drafted:
                lines.append(f"{which}draft: no proposals, because {_why_no_proposals(text)}")
        figures = self.figures
        drafts = f"drafted {figures['drafted']}, accepted {figures['accepted']}"
        if figures["drafted"]:
            depths = ", ".join(f"{accepted}/{drafted}" for accepted, drafted in self.by_depth)
            drafts += f" ({figures['accepted'] / figures['drafted']:.0%}); by depth {depths}"
        rate = f"{figures['tokens_per_second']:,.1f} tokens/s" if figures["tokens_per_second"] else "no decode pass"
        tokens = sum(len(text.tokens) for text in self.texts)
        return [
            *lines,
            drafts,
            f"generated {tokens}, {rate}; prompt {figures['prompt_tokens_per_second']:,.1f} tokens/s",
        ]


def _why_no_proposals(text: Generation) -> str:
    if text.finish == "stop" and not text.passes:
        return "the first token ended the text"
    if text.limit is not None and text.limit <= 2:
        return f"-n {text.limit} leaves no token for the draft to propose"
    rows = len(text.drafted_by_depth) + 1
    if (left := text.ctx - len(text.prompt)) < rows:
        return f"a drafted pass takes {rows} positions, and the prompt leaves {left} of the context"
    return "--mtp auto chose only plain passes"


def decode(engine: Engine, job: TextJob, show: Callable[[list[Generation], int], None] | None, warm_up: bool) -> Result:
    """Run every prompt. When there are more prompts than slots, each waits for a free one."""
    decoder, result = Decoder(engine), Result()
    slots = range(min(engine.config.slots, len(job.prompts)))
    if warm_up:
        decoder.warm_up(job.sampling, len(slots), job.auto)

    def attend() -> None:
        for slot in slots:
            while len(result.texts) < len(job.prompts) and decoder.is_free(slot):
                began = time.perf_counter()
                prompt = job.prompts[len(result.texts)]
                result.texts.append(decoder.start(slot, prompt, job.sampling, job.limit, job.stop))
                result.prefill_seconds += time.perf_counter() - began
        if show:
            show(result.texts, len(job.prompts))

    began = time.perf_counter()
    attend()
    for _ in decoder.run(job.auto):
        attend()
    result.decode_seconds = time.perf_counter() - began - result.prefill_seconds
    return result
