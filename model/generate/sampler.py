"""Each slot's settings and penalty history on the device, and the draw."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tapgate.kernels.sampling.full_vocab import pick_wide
from tapgate.kernels.sampling.top_k import LIST, Tables, pick, score
from tapgate.model.engine.batch import host_ints
from tapgate.model.generate.sampling_params import Sampling
from tapgate.model.memory.scratch_plan import BLOCK

MAX_INV_TEMPERATURE = 1e6  # so that 1 / temperature cannot overflow a score


class Sampler:
    """Draws in the buffers of `sampler_buffers`, and allocates nothing on the device."""

    def __init__(self, buffers: Mapping[str, Tensor], lengths: Tensor) -> None:
        own = {name.removeprefix("sampling."): buffers[name] for name in buffers if name.startswith("sampling.")}
        self.tables = Tables(lengths=lengths, **own)
        self.wide_slots: set[int] = set()  # those whose top-k is off or long; their passes launch one kernel more

    def configure(self, slot: int, sampling: Sampling, tokens: Sequence[int]) -> None:
        """Set a slot up for a text whose committed `tokens` are these."""
        tables = self.tables
        vocab, span = tables.counts.shape[1], tables.history.shape[1]
        top_k = 1 if sampling.greedy else min(sampling.top_k, vocab) if sampling.top_k > 0 else vocab
        window = min(sampling.repeat_last_n, span) if sampling.repeat_last_n >= 0 else span
        window *= sampling.penalises
        reals = (
            1 / max(sampling.temperature, 1 / MAX_INV_TEMPERATURE),
            sampling.top_p,
            math.log(sampling.min_p) if sampling.min_p else -math.inf,
            sampling.repeat_penalty,
            sampling.frequency_penalty,
            sampling.presence_penalty,
        )
        history = host_ints(tokens)
        tables.reals[slot].copy_(torch.tensor(reals, dtype=torch.float32))
        tables.integers[slot].copy_(torch.tensor((top_k, window, sampling.seed)))
        tables.history[slot, : len(tokens)].copy_(history)
        if window:
            tables.counts[slot].copy_(torch.bincount(history[-window:], minlength=vocab).int())
        self.wide_slots.discard(slot)
        if top_k > LIST.value:
            self.wide_slots.add(slot)

    def draw(self, logits: Tensor, slots: Tensor, positions: Tensor, wide: bool) -> None:
        """Fill `tables.picked`, a token for each row. `wide` must be set if any of `slots` is in `wide_slots`."""
        score(self.tables, logits, slots, positions, BLOCK)
        pick(self.tables, len(logits), slots, positions, BLOCK)
        if wide:
            pick_wide(self.tables, len(logits), slots, positions)
