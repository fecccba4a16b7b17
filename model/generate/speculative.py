"""Speculative decoding over slots. A whole pass is one CUDA graph, and one line a slot comes back from it."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from enum import Enum
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from tapgate.kernels.sampling.accept import accept, feed
from tapgate.model.engine.batch import host_ints
from tapgate.model.engine.engine import Engine
from tapgate.model.errors import BadInput
from tapgate.model.generate.auto_depth import AutoDepth
from tapgate.model.generate.sampler import Sampler
from tapgate.model.generate.sampling_params import GREEDY, Sampling
from tapgate.model.generate.sequence import Completion, Generation
from tapgate.model.memory.scratch_plan import MAX_STOPS
from tapgate.model.text.prompts import check_prompt, check_tokens


class Kind(Enum):
    """How a slot takes part in a pass. A slot that is left out is absent."""

    DRAFTED = "drafted"
    PLAIN = "plain"


DRAFTED, PLAIN = Kind.DRAFTED, Kind.PLAIN


class Shape(NamedTuple):
    """All that a pass's launches depend on. Which slots take part is in device memory."""

    entries: int
    drafted: int  # the first entries
    depth: int
    wide: bool


class NotFinite(BadInput):
    """The model gave logits from which no token can be drawn."""

    def __init__(self, slot: int, position: int) -> None:
        super().__init__(f"slot {slot}'s logits at or after position {position} are not finite")
        self.slot = slot


class _Mailbox:
    """Host memory that the accept kernel writes directly, so the readback needs no copy."""

    def __init__(self, slots: int, depth: int, device: torch.device) -> None:
        self._gpu = device if device.type == "cuda" else None
        self.tensor = torch.zeros((slots, 2 + depth), dtype=torch.int32, pin_memory=self._gpu is not None)
        self._lines = self.tensor.numpy()

    def read(self) -> list[list[int]]:
        if self._gpu is not None:
            torch.cuda.synchronize(self._gpu)
        return self._lines.tolist()


class Decoder:
    """Runs texts in an engine's slots.

    Trunk and draft draw with the same settings and the same noise, which depends on the seed and the position alone.
    A proposal is accepted when it is the token that the trunk draws, so the draft cannot change the text.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.sampler = Sampler(engine.buffers, engine.caches.lengths)
        self.generations: dict[int, Generation] = {}
        self.ends, self.stops, self.scripts, self.keeps, self._opening = (
            engine.buffers[f"decoder.{name}"] for name in ("ends", "stops", "script", "keep", "opening")
        )
        self._mailbox = _Mailbox(engine.config.slots, engine.config.depth, self.keeps.device)

    def start(
        self,
        slot: int,
        prompt: Sequence[int],
        sampling: Sampling = GREEDY,
        limit: int | None = None,
        stop: Collection[int] = (),
    ) -> Generation:
        """Begin a text in `slot`, whatever it held: run the prompt and draw the first of at most `limit` tokens."""
        config, tables = self.engine.config, self.sampler.tables
        check_prompt(prompt, tables.counts.shape[1], config.ctx)
        if not 0 <= slot < config.slots:
            raise BadInput(f"there is no slot {slot}: the engine has {config.slots}")
        if limit is not None and limit < 1:
            raise BadInput(f"the token limit must be 1 or more, not {limit}")
        if len(stop) > MAX_STOPS:
            raise BadInput(f"at most {MAX_STOPS} tokens can end a text, not {len(stop)}")
        text = Generation(
            list(prompt), sampling, limit, frozenset(stop), config.ctx, [0] * config.depth, [0] * config.depth
        )
        self.generations.pop(slot, None)

        self.sampler.configure(slot, sampling, prompt)
        self.ends[slot].fill_(text.end)
        self.scripts[slot].fill_(-1)
        self.stops[slot].copy_(host_ints([*stop, *[-1] * (MAX_STOPS - len(stop))]))
        self._opening[0].fill_(slot)
        self._opening[1].fill_(len(prompt) - 1)
        self.engine.reset(slot)
        self.open(slot, text.prompt)
        token = int(tables.picked[0])
        if not tables.kept[0].item():
            raise NotFinite(slot, len(prompt) - 1)
        tables.history[slot, len(prompt)].fill_(token)
        text.extend([token])
        self.generations[slot] = text
        return text

    def script(self, slot: int, position: int, tokens: Sequence[int]) -> None:
        """Propose `tokens` for the positions from `position`, in place of the draft's own. -1 leaves one to it."""
        check_tokens([token for token in tokens if token != -1], self.sampler.tables.counts.shape[1])
        places = self.scripts[slot, position : position + len(tokens)]
        places.copy_(host_ints(tokens[: len(places)]))

    def is_free(self, slot: int) -> bool:
        return slot not in self.generations or self.generations[slot].finish is not None

    def can_draft(self, slot: int, depth: int) -> bool:
        """Whether a drafted pass fits in the slot's context. Nothing else turns the draft off."""
        return depth > 0 and self.generations[slot].position + depth < self.engine.config.ctx

    def kind_for(self, slot: int, depth: int) -> Kind:
        return DRAFTED if self.can_draft(slot, depth) else PLAIN

    def step(self, kinds: Mapping[int, Kind], depth: int | None = None) -> list[Completion]:
        """One pass. Each drafted slot gets `depth` proposals, by default as many as the engine allows."""
        depth = self._depth(depth)
        for slot, kind in kinds.items():
            if self.is_free(slot):
                raise BadInput(f"slot {slot} has no text under way")
            if kind is DRAFTED and not self.can_draft(slot, depth):
                raise BadInput(f"slot {slot} has too little context left for a drafted pass of depth {depth}")
        return self._collect(self._launch(kinds, depth))

    def run(self, depth: int | AutoDepth | None = None) -> Iterator[list[Completion]]:
        """Take every text to its end, drafting wherever the context allows.

        The next pass runs on the GPU while the caller handles this one. The caller may `start` a finished slot anew.
        """
        completions: list[Completion] = []
        while True:
            live = [slot for slot, text in self.generations.items() if not text.finish]
            chosen = self._depth(depth.choose(len(live)) if isinstance(depth, AutoDepth) else depth)
            began = time.perf_counter()
            queued = self._launch({slot: self.kind_for(slot, chosen) for slot in live}, chosen)
            if not (queued or completions):
                return
            try:
                if completions:
                    yield completions
            finally:
                completions = self._collect(queued)
                if completions and isinstance(depth, AutoDepth):
                    depth.observe(completions, time.perf_counter() - began)

    def warm_up(self, sampling: Sampling, slots: int, auto: AutoDepth | None = None) -> None:
        """Compile and capture the passes that `run` makes with up to `slots` texts, so that timing leaves that out."""
        depths = range(auto.deepest + 1) if auto else [self._depth(None)]
        for count, depth in product(range(1, slots + 1), depths):
            texts = [self.start(slot, [0], sampling) for slot in range(count)]
            if not texts[0].finish:
                self.step(dict.fromkeys(range(count), self.kind_for(0, depth)), depth)
        self.generations.clear()

    # The parts of a pass. They only launch kernels, so a graph can capture them.

    def open(self, slot: int, prompt: list[int]) -> Tensor:
        logits = self.engine.prefill(slot, prompt)
        self.sampler.draw(logits, self._opening[0], self._opening[1], slot in self.sampler.wide_slots)
        return logits

    def feed(self, shape: Shape, draft_step: int) -> None:
        rows = self.engine.rows
        feed(
            self.sampler.tables, self.scripts, rows.starts, rows.slots, rows.tokens, self.engine.chain.tokens,
            entries=shape.entries, drafted=shape.drafted, draft_step=draft_step,
        )  # fmt: skip

    def propose(self, shape: Shape, draft_step: int) -> Tensor:
        logits = self.engine.propose(draft_step)
        self.sampler.draw(logits, self.engine.chain.slots, self.engine.chain.positions, shape.wide)
        return logits

    def verify(self, shape: Shape) -> Tensor:
        logits = self.engine.forward()
        self.sampler.draw(logits, self.engine.rows.slots, self.engine.rows.positions, shape.wide)
        return logits

    def accept(self, shape: Shape) -> None:
        rows = self.engine.rows
        accept(
            self.sampler.tables, rows.starts, rows.slots, rows.tokens,
            entries=shape.entries, ends=self.ends, stops=self.stops, keeps=self.keeps, report=self._mailbox.tensor,
        )  # fmt: skip

    def commit(self, shape: Shape) -> None:
        """Rewrite the draft's rows from the trunk's hidden rows, in a plain pass too, and move each slot on."""
        if self.engine.draft:
            self.engine.draft_forward(fill_kv=True)
        self.engine.commit(self.keeps[: shape.entries])

    def _cycle(self, shape: Shape) -> None:
        self.feed(shape, 0)
        for draft_step in range(shape.depth):
            self.propose(shape, draft_step)
            self.feed(shape, draft_step + 1)
        self.verify(shape)
        self.accept(shape)
        self.commit(shape)

    def _depth(self, depth: int | None) -> int:
        most = self.engine.config.depth if self.engine.draft else 0
        if depth is not None and not 0 <= depth <= most:
            raise BadInput(f"the engine was loaded for depths up to {most}, not {depth}")
        return most if depth is None else depth

    def _launch(self, kinds: Mapping[int, Kind], depth: int) -> list[tuple[int, int]]:
        """Queue a pass, and return its entries: each slot with its rows."""
        drafted = [slot for slot, kind in kinds.items() if kind is DRAFTED]
        entries = [(slot, depth + 1) for slot in drafted] + [(slot, 1) for slot, kind in kinds.items() if kind is PLAIN]
        if entries:
            wide = not self.sampler.wide_slots.isdisjoint(kinds)
            shape = Shape(len(entries), len(drafted), depth if drafted else 0, wide)
            self.engine.rows.arrange(entries)
            if drafted:
                self.engine.chain.arrange([(slot, 1) for slot in drafted])
            self.engine.graphs.run((self._mailbox, shape), lambda: self._cycle(shape))
        return entries

    def _collect(self, entries: list[tuple[int, int]]) -> list[Completion]:
        completions = []
        for (slot, rows), (keep, last, *proposals) in zip(entries, self._mailbox.read(), strict=False):
            if not keep:
                raise NotFinite(slot, self.generations.pop(slot).position)
            completions.append(Completion(slot, [*proposals[: keep - 1], last], proposals[: rows - 1]))
            self.generations[slot].record(completions[-1])
        return completions
