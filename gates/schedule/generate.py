"""Makes sequences that reach every required case on any file, and random ones."""

import random
from dataclasses import dataclass, replace
from typing import Literal

from tapgate.gates.instrumented import InstrumentedDecoder
from tapgate.gates.schedule.baseline import plain_run
from tapgate.gates.schedule.schedules import NATURAL, PLAIN_PASS, Action, ScriptedSequence, keeping
from tapgate.model.engine.tile_edges import tile_edges
from tapgate.model.generate.sampling_params import GREEDY, MODEL_CARD, Sampling
from tapgate.model.generate.speculative import DRAFTED

REQUIRED = TOKEN_LIMIT, END_OF_TEXT, EDGE = "token limit", "end of text", "context's edge"

# No token comes twice, so any one of them can be made the end of text without ending the text earlier.
NO_REPEATS = Sampling(presence_penalty=1e6, repeat_last_n=-1)
EVERY_PENALTY = Sampling(
    1.2, top_p=0.9, repeat_penalty=1.2, frequency_penalty=0.3, presence_penalty=0.5, repeat_last_n=4
)


@dataclass(frozen=True)
class Composer:
    """Runs each sequence's baseline as it makes it."""

    decoder: InstrumentedDecoder
    corpus: list[int]
    search: int = 0  # most passes spent looking for a multi-row keep of the draft's own
    reference_draft: bool = True  # whether each baseline gets the reference draft run

    @property
    def depth(self) -> int:
        return self.decoder.engine.config.depth

    def sequence(
        self,
        name: str,
        prompt: list[int],
        sampling: Sampling,
        actions: list[Action],
        ending: Literal["stop", "limit"] | None = None,
        search: bool = False,
    ) -> ScriptedSequence:
        """With an `ending`, a last pass has all its proposals right, and the text ends in the middle of them."""
        depth = self.depth
        found, count = self._natural_keep(prompt, sampling) if search and depth else ([], 1)
        actions = [*actions, *[keeping(depth + 1)] * bool(ending)]
        actions = actions if depth else [PLAIN_PASS] * len(actions)
        count += sum(action.keep or (depth + 1 if action.kind is DRAFTED else 1) for action in actions)
        baseline = plain_run(self.decoder, prompt, sampling, count, reference_draft=self.reference_draft and depth > 0)
        last = len(baseline.tokens) - (depth + 1) // 2
        limit, stop = last if ending == "limit" else None, (baseline.tokens[last - 1],) if ending == "stop" else ()
        return ScriptedSequence(name, baseline, [*found, *actions], limit, stop)

    def required(self, name: str) -> ScriptedSequence:
        """The `REQUIRED` three hold a plain pass after every keep, two depths, both endings and both edges."""
        depth, ctx, text = self.depth, self.decoder.engine.config.ctx, self.corpus
        if name == TOKEN_LIMIT:
            whole = [keeping(depth + 1), PLAIN_PASS, keeping(1), *[keeping(2, depth=1)] * (depth > 1)]
            return self.sequence(name, text[:6], GREEDY, whole, "limit", search=True)
        if name == END_OF_TEXT:
            partial = [action for keep in range(2, depth) for action in (keeping(keep), PLAIN_PASS)]
            return self.sequence(name, text[:1], NO_REPEATS, partial, "stop", search=self.decoder.engine.device.is_gpu)
        return self.sequence(name, text[: ctx - max(depth, 1) - 1], MODEL_CARD, [keeping(depth), PLAIN_PASS])

    def further(self) -> list[ScriptedSequence]:
        """For a GPU: each keep count before each other, across attention's tiles; every depth; a keep at the edge."""
        depth, ctx = self.depth, self.decoder.engine.config.ctx
        keeps = range(1, depth + 2)
        pairs = [[action for second in keeps for action in (keeping(first), keeping(second))] for first in keeps]
        shallow = [keeping(keep, less) for less in range(1, depth) for keep in (1, less + 1)]
        tile = tile_edges(self.decoder.engine.spec).positions[0]
        crossings = range(tile, min(5 * tile, ctx), tile)
        return [
            *(
                self.sequence(f"across {length}", self.corpus[: length - 6], GREEDY, pairs[i % len(pairs)], search=True)
                for i, length in enumerate(crossings)
            ),
            self.sequence(
                "two tokens", self.corpus[:2], EVERY_PENALTY, [keeping(1), PLAIN_PASS] + [NATURAL] * 4, search=True
            ),
            self.sequence("every depth", self.corpus[:9], MODEL_CARD, [NATURAL, *shallow, NATURAL, *shallow[::-1]]),
            self.sequence("drafted to the edge", self.corpus[: ctx - depth - 1], GREEDY, [keeping(depth + 1)]),
        ]

    def drawn(self, name: str, rng: random.Random, most_actions: int) -> ScriptedSequence:
        """Any prompt, settings and actions; it may end early, at any token."""
        length = rng.randint(1, min(len(self.corpus), self.decoder.engine.config.ctx, 300))
        prompt = self.corpus[rng.randint(0, len(self.corpus) - length) :][:length]
        sampling = replace(rng.choice((GREEDY, MODEL_CARD, EVERY_PENALTY)), seed=rng.getrandbits(32))
        choices = [PLAIN_PASS, PLAIN_PASS, NATURAL, NATURAL, *map(keeping, range(1, self.depth + 2))]
        sequence = self.sequence(name, prompt, sampling, rng.choices(choices, k=rng.randint(1, most_actions)))
        at = rng.randrange(len(sequence.baseline.tokens))
        return rng.choice(
            (sequence, replace(sequence, limit=at + 1), replace(sequence, stop=(sequence.baseline.tokens[at],)))
        )

    def _natural_keep(self, prompt: list[int], sampling: Sampling) -> tuple[list[Action], int]:
        """Run the prompt alone up to the first pass that keeps several rows. Give those actions and a plain pass.

        Also give the count of tokens after them. If the search ends without such a pass, its first pass is kept.
        """
        decoder = self.decoder
        decoder.fill(0, 0.0)
        text = decoder.start(0, prompt, sampling)
        for passes in range(1, self.search + 1):
            if decoder.can_draft(0, self.depth) and len(decoder.step({0: DRAFTED})[0].tokens) > 1:
                return [*[NATURAL] * passes, PLAIN_PASS], len(text.tokens) + 1
        return [NATURAL, PLAIN_PASS], 3
