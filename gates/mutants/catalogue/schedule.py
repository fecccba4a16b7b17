"""Faults of rollback, slots and stopping, which the schedule gate must catch."""

import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tapgate.gates.mutants import schedule_trials as trials
from tapgate.gates.mutants.mutant import Mutant, Plant, wrapping
from tapgate.gates.schedule.clauses import ALONE, CACHE, PROPOSALS
from tapgate.model.engine import draft
from tapgate.model.engine.engine import Engine
from tapgate.model.generate.sequence import Completion
from tapgate.model.generate.speculative import PLAIN, Decoder, Kind

Original = Callable[..., Any]
ROLLBACK = "every_keep_count_rolls_back"
PLAIN_PASS = "plain_pass_follows_multirow_keep"
SLOTS = "slots_share_passes"


class Rings:
    """A copy of one kind of a slot's memory, from which rows can be put back at any position."""

    def __init__(self, tensors: Mapping[int, Tensor], slot: int) -> None:
        self.live = [tensor[slot] for tensor in tensors.values()]
        self.saved = [ring.clone() for ring in self.live]

    def put(self, position: int, source: int) -> None:
        for live, saved in zip(self.live, self.saved, strict=True):
            live[position % len(live)] = saved[source % len(saved)]


def _draft_rows(decoder: Decoder, slot: int) -> list[Tensor]:
    """The draft's keys and values, as views [position, head, channel]."""
    caches, layer = decoder.engine.caches, decoder.engine.spec.layers
    return [cache[layer][slot].transpose(0, 1) for cache in (caches.keys, caches.values)]


def _after_rejection(fault: Callable[[Decoder, int, int, int], None]) -> Plant:
    """Call `fault(decoder, slot, last kept position, rows rejected)` after each pass that rejected some."""

    def step(original: Original, decoder: Decoder, *args: Any) -> list[Completion]:
        outcomes: list[Completion] = original(decoder, *args)
        for slot, tokens, proposals in outcomes:
            if rejected := len(proposals) + 1 - len(tokens):
                fault(decoder, slot, decoder.generations[slot].position - 1, rejected)
        return outcomes

    return wrapping(Decoder, "step", step)


def _state_not_rolled_back(decoder: Decoder, slot: int, last: int, rejected: int) -> None:
    Rings(decoder.engine.caches.state, slot).put(last, last + rejected)


def _conv_not_rolled_back(decoder: Decoder, slot: int, last: int, rejected: int) -> None:
    rings = Rings(decoder.engine.caches.conv, slot)
    for position in range(last, last - decoder.engine.spec.conv_width + 1, -1):
        rings.put(position, position + rejected)


def _drop_committed_draft_row(decoder: Decoder, slot: int, last: int, rejected: int) -> None:
    for rows in _draft_rows(decoder, slot):
        rows[last:] = 0


def _never_commit_state(original: Original, decoder: Decoder, kinds: Mapping[int, Kind]) -> list[Completion]:
    before = {slot: Rings(decoder.engine.caches.state, slot) for slot in kinds}
    outcomes: list[Completion] = original(decoder, kinds)
    for slot, tokens, proposals in outcomes:
        if proposals:
            last = decoder.generations[slot].position - 1
            before[slot].put(last, last - len(tokens))
    return outcomes


def _skip_last_draft_row(when: Callable[[Completion], bool], original: Original, decoder: Decoder, kinds: Any) -> Any:
    before = {slot: [rows.clone() for rows in _draft_rows(decoder, slot)] for slot in kinds}
    outcomes = original(decoder, kinds)
    for outcome in filter(when, outcomes):
        last = decoder.generations[outcome.slot].position - 1
        for rows, saved in zip(_draft_rows(decoder, outcome.slot), before[outcome.slot], strict=True):
            rows[last] = saved[last]
    return outcomes


@contextmanager
def _plain_reads_first_snapshot() -> Iterator[None]:
    kept: dict[int, int] = {}

    def step(original: Original, decoder: Decoder, kinds: Mapping[int, Kind]) -> list[Completion]:
        for slot, kind in kinds.items():
            text = decoder.generations[slot]
            if kind is PLAIN and text.passes:
                Rings(decoder.engine.caches.state, slot).put(text.position - 1, text.position - kept[slot])
        outcomes: list[Completion] = original(decoder, kinds)
        kept.update({outcome.slot: len(outcome.tokens) for outcome in outcomes})
        return outcomes

    with wrapping(Decoder, "step", step)():
        yield


@contextmanager
def _cursor_too_far() -> Iterator[None]:
    """The excess lives on the device, where a graph's replay reads it."""
    excess: dict[int, Tensor] = {}

    def skew(engine: Engine) -> Tensor:
        return excess.setdefault(id(engine), torch.zeros_like(engine.caches.lengths))

    def step(original: Original, decoder: Decoder, kinds: Mapping[int, Kind]) -> list[Completion]:
        for slot in kinds:
            skew(decoder.engine)[slot] *= decoder.generations[slot].passes > 0
        outcomes: list[Completion] = original(decoder, kinds)
        for slot, tokens, proposals in outcomes:
            skew(decoder.engine)[slot] = len(tokens) <= len(proposals)
        return outcomes

    def propose(original: Original, engine: Engine, link: int, **given: Any) -> Any:
        if given:  # the straight walk places its own steps
            return original(engine, link, **given)
        engine.caches.lengths += excess[id(engine)]
        logits: Tensor = original(engine, link)
        engine.caches.lengths -= excess[id(engine)]
        return logits

    with wrapping(Decoder, "step", step)(), wrapping(Engine, "propose", propose)():
        yield


def _inherit_state(original: Original, engine: Engine, slot: int, tokens: list[int]) -> Tensor:
    old = Rings(engine.caches.state, slot)
    logits: Tensor = original(engine, slot, tokens)
    for live, saved in zip(old.live, old.saved, strict=True):
        live[(len(tokens) - 1) % len(live)] += saved[0] * 0.9 ** len(tokens)
    return logits


def _short_prompt_stores_no_window(original: Original, engine: Engine, slot: int, tokens: list[int]) -> Tensor:
    old = Rings(engine.caches.conv, slot)
    logits: Tensor = original(engine, slot, tokens)
    if len(tokens) < engine.spec.conv_width - 1:
        for position in range(len(tokens)):
            old.put(position, position)
    return logits


def _pad_into_first_slot(original: Original, decoder: Decoder, kinds: Mapping[int, Kind]) -> Any:
    outcomes = original(decoder, kinds)
    if 0 not in kinds and not decoder.is_free(0):
        for ring in decoder.engine.caches.conv.values():
            ring[0, (decoder.generations[0].position - 1) % ring.shape[1]] = 0
    return outcomes


def _stale_offset(original: Original, decoder: Decoder, kinds: Mapping[int, Kind]) -> Any:
    rows = decoder.engine.rows.layout
    counts = [1 if kind is PLAIN else decoder.engine.setup.depth + 1 for kind in kinds.values()]
    if sorted(counts) == sorted(count for _, count in rows):
        for (stale, _), slot in zip(rows, sorted(kinds, key=lambda slot: kinds[slot] is PLAIN), strict=True):
            for ring in decoder.engine.caches.state.values():
                ring[slot] = ring[stale].clone()
    return original(decoder, kinds)


def _accept_without(name: str, value: int) -> Plant:
    def accept(original: Original, *args: Any, **tensors: Any) -> None:
        original(*args, **tensors | {name: torch.full_like(tensors[name], value)})

    return wrapping(pkgutil.resolve_name("tapgate.kernels.sampling.accept"), "accept", accept)


def _timid_at_the_edge(original: Original, decoder: Decoder, slot: int, depth: int) -> bool:
    return bool(original(decoder, slot, depth + 1))


MUTANTS = (
    Mutant(
        "draft_cursor_too_far", "draft cursor one too far after a rejection",
        PROPOSALS, _cursor_too_far, trials.draft_rows, "ohdearquant/lattice#1360",
        equivalent="the draft has no cursor of its own; its chain is placed one position late after a rejection",
    ),
    Mutant(
        "accepted_token_has_no_draft_row", "accepted token gets no draft cache row",
        CACHE, wrapping(Decoder, "step", partial(_skip_last_draft_row, lambda outcome: len(outcome.tokens) > 1)),
        trials.draft_rows, "ohdearquant/lattice#1396",
    ),
    Mutant(
        "cleanup_drops_draft_row", "clean-up also drops a committed draft row",
        CACHE, _after_rejection(_drop_committed_draft_row), trials.draft_rows, "ikawrakow/ik_llama.cpp#1757",
        equivalent="nothing is cleaned up here; a clean-up that starts one row early is added",
    ),
    Mutant(
        "rejected_rows_stay_in_state", "rejected rows stay in the recurrent state",
        ROLLBACK, _after_rejection(_state_not_rolled_back), trials.rejection, "z-lab/dflash#172",
    ),
    Mutant(
        "conv_window_not_rolled_back", "state rolled back, conv window not",
        ROLLBACK, _after_rejection(_conv_not_rolled_back), trials.rejection, "ggml-org/llama.cpp#28123",
    ),
    Mutant(
        "plain_pass_reads_first_snapshot", "plain pass after a multi-row keep reads the first snapshot",
        PLAIN_PASS, _plain_reads_first_snapshot, trials.plain_after_keep, "vllm-project/vllm#56531",
    ),
    Mutant(
        "verified_state_never_committed", "verified state never committed",
        PLAIN_PASS, wrapping(Decoder, "step", _never_commit_state), trials.plain_after_keep,
        "sgl-project/sglang#26351",
    ),
    Mutant(
        "reused_slot_inherits_state", "a reused slot inherits its old state",
        "reused_slot_forgets_its_past", wrapping(Engine, "prefill", _inherit_state), trials.reuse,
        "vllm-project/vllm#51565",
        equivalent="position 0 reads no state, so there is no reset to forget; the old state, decayed, is added back",
    ),
    Mutant(
        "padding_writes_into_slot_0", "graph padding writes into slot 0",
        SLOTS, wrapping(Decoder, "step", _pad_into_first_slot), trials.absence, "vllm-project/vllm#39064",
        equivalent="graphs have no padding; a pass without slot 0 writes a row of zeros into its conv window",
    ),
    Mutant(
        "graph_keeps_another_slots_offset", "a reused graph keeps another slot's offset",
        SLOTS, wrapping(Decoder, "step", _stale_offset), trials.absence, "ikawrakow/ik_llama.cpp#2260",
        equivalent="graphs hold no offsets; a pass of the same shape as the last reads that pass's slots' states",
    ),
    Mutant(
        "end_of_text_passed_over", "end of text in the middle of accepted drafts is passed over",
        "end_of_text_ends_the_text", _accept_without("stops", -1), trials.stop, "huggingface/transformers#47931",
    ),
    Mutant(
        "token_limit_overshot", "accepted drafts run past the token limit",
        "token_limit_ends_the_text", _accept_without("ends", 2**30), trials.limit,
    ),
    Mutant(
        "plain_pass_skips_the_draft", "a plain pass leaves no draft cache row",
        CACHE, wrapping(Decoder, "step", partial(_skip_last_draft_row, lambda outcome: not outcome.proposals)),
        trials.draft_rows,
    ),
    Mutant(
        "chain_fed_another_slots_output", "a chained draft step is fed another slot's output",
        ALONE, wrapping(draft, "chained_feed", lambda original, p: original(p).flip(0)), trials.together,
    ),
    Mutant(
        "short_prompt_stores_no_window", "a prompt shorter than the conv window does not store it",
        "very_short_prompt_runs", wrapping(Engine, "prefill", _short_prompt_stores_no_window), trials.reuse,
    ),
    Mutant(
        "drafting_stops_short_of_the_edge", "the last drafted pass that fits the context is not made",
        "context_fills_to_its_edge", wrapping(Decoder, "can_draft", _timid_at_the_edge), trials.edge,
    ),
)  # fmt: skip
