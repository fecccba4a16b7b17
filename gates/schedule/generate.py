"""Makes tracks that reach every required case on any file, and random ones."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tapgate.gates.instrumented import InstrumentedDecoder
from tapgate.gates.schedule.baseline import plain_run
from tapgate.gates.schedule.schedules import NATURAL, STEP, Move, Track, keeping
from tapgate.model.engine.tile_edges import boundaries
from tapgate.model.generate.sampling_params import GREEDY, MODEL_CARD, Sampling
from tapgate.model.generate.speculative import DRAFTED

# No token comes twice, so any one of them can be made the end of text without ending the text earlier.
NO_REPEATS = Sampling(presence_penalty=1e6, repeat_last_n=-1)
EVERY_PENALTY = Sampling(
    1.2, top_p=0.9, repeat_penalty=1.2, frequency_penalty=0.3, presence_penalty=0.5, repeat_last_n=4
)


@dataclass(frozen=True)
class Composer:
    """`search` bounds the passes spent looking for a natural multi-row keep. `walk` adds the straight walk."""

    decoder: InstrumentedDecoder
    corpus: list[int]
    search: int = 0
    walk: bool = True

    @property
    def depth(self) -> int:
        return self.decoder.engine.setup.depth

    def track(
        self,
        name: str,
        prompt: list[int],
        sampling: Sampling,
        moves: Sequence[Move],
        ending: Literal["stop", "limit"] | None = None,
        search: bool = False,
    ) -> Track:
        """With an `ending`, a last pass has all its proposals right, and the text ends in the middle of them."""
        depth = self.depth
        found, count = self._natural_keep(prompt, sampling) if search and depth else ([], 1)
        moves = [*moves, *[keeping(depth + 1)] * bool(ending)]
        moves = moves if depth else [STEP] * len(moves)
        count += sum(move.keep or (depth + 1 if move.kind is DRAFTED else 1) for move in moves)
        truth = plain_run(self.decoder, prompt, sampling, count, walk=self.walk and depth > 0)
        last = len(truth.tokens) - (depth + 1) // 2
        limit, stop = last if ending == "limit" else None, (truth.tokens[last - 1],) if ending == "stop" else ()
        return Track(name, truth, [*found, *moves], limit, stop)

    def required(self, search_all: bool) -> list[Track]:
        """Between them: every keep count followed by a plain pass, both endings, a short prompt and the edge."""
        depth, ctx, text = self.depth, self.decoder.engine.setup.ctx, self.corpus
        whole = [keeping(depth + 1), STEP, keeping(1)]
        partial = [move for keep in range(2, depth) for move in (keeping(keep), STEP)]
        return [
            self.track("token limit", text[:6], GREEDY, whole, "limit", search=True),
            self.track("end of text", text[:1], NO_REPEATS, partial, "stop", search=search_all),
            self.track("context's edge", text[: ctx - max(depth, 1) - 1], MODEL_CARD, [keeping(depth), STEP]),
        ]

    def further(self) -> list[Track]:
        """For a GPU: each keep count before each other, across attention's tiles, and a full keep at the edge."""
        depth, ctx = self.depth, self.decoder.engine.setup.ctx
        keeps = range(1, depth + 2)
        pairs = [[move for second in keeps for move in (keeping(first), keeping(second))] for first in keeps]
        tile = boundaries(self.decoder.engine.spec).positions[0]
        crossings = range(tile, min(5 * tile, ctx), tile)
        return [
            *(
                self.track(f"across {length}", self.corpus[: length - 6], GREEDY, pairs[i % len(pairs)], search=True)
                for i, length in enumerate(crossings)
            ),
            self.track("two tokens", self.corpus[:2], EVERY_PENALTY, [keeping(1), STEP] + [NATURAL] * 4, search=True),
            self.track("drafted to the edge", self.corpus[: ctx - depth - 1], GREEDY, [keeping(depth + 1)]),
        ]

    def drawn(self, name: str, rng: random.Random, most_moves: int) -> Track:
        """Any prompt, settings and moves; it may end early, at any token."""
        length = rng.randint(1, min(len(self.corpus), self.decoder.engine.setup.ctx, 300))
        prompt = self.corpus[rng.randint(0, len(self.corpus) - length) :][:length]
        sampling = replace(rng.choice((GREEDY, MODEL_CARD, EVERY_PENALTY)), seed=rng.getrandbits(32))
        choices = [STEP, STEP, NATURAL, NATURAL, *map(keeping, range(1, self.depth + 2))]
        track = self.track(name, prompt, sampling, rng.choices(choices, k=rng.randint(1, most_moves)))
        at = rng.randrange(len(track.truth.tokens))
        return rng.choice((track, replace(track, limit=at + 1), replace(track, stop=(track.truth.tokens[at],))))

    def _natural_keep(self, prompt: list[int], sampling: Sampling) -> tuple[list[Move], int]:
        """Run the prompt alone up to the first pass that keeps several rows. Give those moves and then a plain one.

        Also give the count of tokens after them. If the search ends without such a pass, its first pass is kept.
        """
        decoder = self.decoder
        decoder.fill(0, 0.0)
        text = decoder.start(0, prompt, sampling)
        for passes in range(1, self.search + 1):
            if decoder.can_draft(0, self.depth) and len(decoder.step({0: DRAFTED})[0].tokens) > 1:
                return [*[NATURAL] * passes, STEP], len(text.tokens) + 1
        return [NATURAL, STEP], 3
