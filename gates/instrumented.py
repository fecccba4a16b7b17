"""A decoder whose every pass can be inspected, for the schedule and sampling gates."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tapgate.gates.request import Request
from tapgate.model.engine.config import EngineConfig
from tapgate.model.engine.engine import Engine
from tapgate.model.errors import BadInput
from tapgate.model.file import ModelFile
from tapgate.model.generate.speculative import Decoder, Shape
from tapgate.model.memory.placement import MemoryBudget, place
from tapgate.model.text.tokenizer import Tokenizer

TEXT = """for i in range(len(self.items)):
    if not isinstance(self.items[i], str):
        raise TypeError("expected a string, got %r" % (self.items[i],))

def read(self, size=-1):
    \"\"\"Read and return up to size bytes from the file.\"\"\"
    if self.closed:
        raise ValueError("I/O operation on closed file")
    return self.buffer.read(size)

"""
RESERVE = 64 << 20  # GPU bytes for the gates' own tensors, beside the copies of the logits


@dataclass(frozen=True)
class Drawn:
    """Copies of one sampler call's rows."""

    logits: Tensor
    scores: Tensor
    kept: Tensor
    picked: Tensor


class InstrumentedDecoder(Decoder):
    """The decoder that `generate` runs, with copies taken after each draw, inside the same graph."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        config = engine.config
        self.opened = self._space(1)
        self.proposed = [self._space(config.slots) for _ in range(config.depth)]
        self.verified = self._space(config.slots * (config.depth + 1))

    def open(self, slot: int, prompt: list[int]) -> Tensor:
        return self._copy(super().open(slot, prompt), self.opened)

    def propose(self, shape: Shape, draft_step: int) -> Tensor:
        return self._copy(super().propose(shape, draft_step), self.proposed[draft_step])

    def verify(self, shape: Shape) -> Tensor:
        return self._copy(super().verify(shape), self.verified)

    def fill(self, slot: int, value: float) -> None:
        """Overwrite all that a slot remembers. NaN also leaves a penalty on every token."""
        self.engine.caches.fill(slot, value)
        self.sampler.tables.counts[slot].fill_(math.isnan(value))

    def draft_cache(self, slot: int, length: int) -> Tensor:
        """The draft's keys and values, on the host, as [position, channel]."""
        caches, layer = self.engine.caches, self.engine.spec.layers
        if not self.engine.config.depth:
            return torch.empty(length, 0, dtype=torch.float16)
        parts = [cache[layer][slot, :, :length].cpu().transpose(0, 1) for cache in (caches.keys, caches.values)]
        return torch.cat(parts, 1).flatten(1)

    def _space(self, rows: int) -> Drawn:
        scores, picked = self.sampler.tables.scores, self.sampler.tables.picked
        wide = (rows, scores.shape[1])
        return Drawn(scores.new_zeros(wide), scores.new_zeros(wide), picked.new_zeros(rows), picked.new_zeros(rows))

    def _copy(self, logits: Tensor, into: Drawn) -> Tensor:
        tables, rows = self.sampler.tables, len(logits)
        into.logits[:rows].copy_(logits)
        into.scores[:rows].copy_(tables.scores[:rows])
        into.kept[:rows].copy_(tables.kept[:rows])
        into.picked[:rows].copy_(tables.picked[:rows])
        return logits


@contextmanager
def load(request: Request, config: EngineConfig) -> Iterator[InstrumentedDecoder]:
    """An engine placed as the user's flags ask, for as long as the context lasts."""
    copies = 8 * request.model.spec.vocab * (1 + config.slots * (2 * config.depth + 1))
    reserve = RESERVE + copies if request.device.is_gpu else 0
    placed = place(request.model, config, MemoryBudget.of(request), request.device, reserve)
    if placed.notice:
        request.progress(placed.notice)
    engine = Engine(request.model, placed.config, request.device)
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # the interpreter's, on meeting NaN
            yield InstrumentedDecoder(engine)
    finally:
        engine.close()


def corpus(model: ModelFile, length: int) -> list[int]:
    """Tokens to cut prompts from: some Python, over and over, or seeded ones if the file's tokenizer cannot be used."""
    try:
        tokens = [token for token in Tokenizer(model.metadata).encode(TEXT) if token < model.spec.vocab]
    except BadInput:
        tokens = []
    tokens = tokens or np.random.default_rng(0).integers(model.spec.vocab, size=100).tolist()
    return (tokens * (length // len(tokens) + 1))[:length]


def host_copy(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True)
