"""Faults of sampling with a draft, which the sampling gate must catch."""

from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from tapgate.gates.mutants.gate_parts import sampled_texts, sampler_distribution, sampler_filters
from tapgate.gates.mutants.inject import Injection, Original, wrap_method
from tapgate.gates.mutants.mutant import Mutant
from tapgate.gates.sampling.gate import DRAFTS, PROPOSED, SAME_TOKENS, VERIFIED
from tapgate.kernels.sampling import top_k
from tapgate.model.generate import sampler
from tapgate.model.generate.sampler import Sampler
from tapgate.model.generate.sequence import Completion
from tapgate.model.generate.speculative import Decoder, Shape


def _overriding(part: str, table: str, column: Any, value: float) -> Injection:
    """In a drafted pass, `part` of the decoder sees one setting changed."""

    def changed(original: Original, decoder: Decoder, shape: Shape, *args: Any) -> Any:
        settings = getattr(decoder.sampler.tables, table).clone()
        if shape.drafted:
            settings[:, column.value].fill_(value)
        with mock.patch.object(decoder.sampler, "tables", replace(decoder.sampler.tables, **{table: settings})):
            return original(decoder, shape, *args)

    return wrap_method(Decoder, part, changed)


def _draft_only_when_greedy(original: Original, decoder: Decoder, slot: int, depth: int) -> bool:
    return decoder.generations[slot].sampling.greedy and original(decoder, slot, depth)


def _count_rejected(original: Original, decoder: Decoder, entries: Any) -> list[Completion]:
    completions: list[Completion] = original(decoder, entries)
    for slot, tokens, proposals in completions:
        for token in proposals[len(tokens) - 1 :]:
            decoder.sampler.tables.counts[slot, token] += 1
    return completions


def _forget_uncommitted(
    original: Original, tables: Any, logits: Tensor, slots: Tensor, positions: Tensor, block: int
) -> None:
    original(tables, logits, slots, torch.zeros_like(positions), block)


def _one_noise(original: Original, self: Sampler, logits: Tensor, slots: Tensor, positions: Tensor, wide: bool) -> None:
    original(self, logits, slots, positions // 16 * 16, wide)


_MUTANTS = (
    Mutant(
        "sampling_turns_drafting_off", "default sampling silently turns drafting off",
        DRAFTS, wrap_method(Decoder, "can_draft", _draft_only_when_greedy), sampled_texts, "kekzl/imp#1538",
    ),
    Mutant(
        "verification_takes_argmax", "verification takes the argmax at any temperature",
        SAME_TOKENS, _overriding("verify", "integers", top_k.TOP_K, 1), sampled_texts, "sgl-project/sglang#37134",
    ),
    Mutant(
        "acceptance_ignores_temperature", "acceptance test ignores the temperature",
        SAME_TOKENS, _overriding("verify", "reals", top_k.INV_TEMPERATURE, 1), sampled_texts,
        "ohdearquant/lattice#974",
        equivalent="acceptance is equality with the trunk's draw; that draw is made at temperature 1",
    ),
    Mutant(
        "penalties_dropped_on_verified_rows", "penalties dropped on verified rows",
        VERIFIED, _overriding("verify", "integers", top_k.WINDOW, 0), sampled_texts, "NVIDIA/TensorRT-LLM#17701",
    ),
    Mutant(
        "rejected_tokens_stay_in_history", "rejected tokens stay in the penalty history",
        VERIFIED, wrap_method(Decoder, "_collect", _count_rejected), sampled_texts, "ml-explore/mlx-lm#1175",
    ),
    Mutant(
        "draft_proposes_greedily", "the draft ignores the sampling settings, so fewer proposals land",
        PROPOSED, _overriding("propose", "integers", top_k.TOP_K, 1), sampled_texts,
    ),
    Mutant(
        "penalties_miss_uncommitted_tokens", "penalties see only the committed tokens",
        "filters_match_the_reference", wrap_method(sampler, "score", _forget_uncommitted), sampler_filters,
    ),
    Mutant(
        "noise_repeats", "sixteen positions in a row share their noise",
        "draws_follow_the_distribution", wrap_method(Sampler, "draw", _one_noise), sampler_distribution,
    ),
)  # fmt: skip
MUTANTS = tuple(replace(mutant, model="dense") for mutant in _MUTANTS)
