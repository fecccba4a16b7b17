"""Faults of rollback, slots and stopping, which the schedule gate must catch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tapgate.gates import awkward
from tapgate.gates.mutants import models
from tapgate.gates.mutants.gate_parts import SchedulePart
from tapgate.gates.mutants.inject import (
    Injection,
    Original,
    Snapshot,
    keep_rejected_state,
    keep_rejected_window,
    wrap_method,
)
from tapgate.gates.mutants.kernel_edit import edit_kernel
from tapgate.gates.mutants.mutant import Mutant
from tapgate.gates.request import Request
from tapgate.gates.schedule import gate
from tapgate.gates.schedule.clauses import ALONE, CACHE, PLAIN_RUN, PROPOSALS
from tapgate.gates.schedule.coverage import DEPTH_CHANGES
from tapgate.gates.schedule.generate import EDGE, END_OF_TEXT, REQUIRED, TOKEN_LIMIT
from tapgate.gates.verdict import Clause
from tapgate.model.engine import forward
from tapgate.model.engine.engine import Engine
from tapgate.model.generate import speculative
from tapgate.model.generate.sequence import Completion
from tapgate.model.generate.speculative import PLAIN, Decoder, Kind

ROLLS_BACK = "every_keep_count_rolls_back"
PLAIN_PASS = "plain_pass_follows_multirow_keep"
SLOTS = "slots_share_passes"

LIMIT_ALONE = SchedulePart((TOKEN_LIMIT,))
STOP_ALONE = SchedulePart((END_OF_TEXT,))
EDGE_ALONE = SchedulePart((EDGE,))  # a pass that rejects only its last proposal, and then a plain pass
EDGE_WITH_DRAFT_RUN = SchedulePart((EDGE,), reference_draft=True)
LIMIT_WITH_DRAFT_RUN = SchedulePart((TOKEN_LIMIT,), reference_draft=True)
MIXED = SchedulePart(mixed=True)
ALONE_AND_MIXED = SchedulePart(REQUIRED, mixed=True)


def _draft_rows(engine: Engine, slot: int) -> list[Tensor]:
    """The draft's keys and values, as views [position, head, channel]."""
    caches, layer = engine.caches, engine.spec.layers
    return [cache[layer][slot].transpose(0, 1) for cache in (caches.keys, caches.values)]


def _after_rejection(fault: Callable[[Engine, int, int, int], None]) -> Injection:
    """Call `fault(engine, slot, last kept position, rows rejected)` after each pass that rejected some."""

    def step(original: Original, decoder: Decoder, *args: Any) -> list[Completion]:
        completions: list[Completion] = original(decoder, *args)
        for slot, tokens, proposals in completions:
            if rejected := len(proposals) + 1 - len(tokens):
                fault(decoder.engine, slot, decoder.generations[slot].position - 1, rejected)
        return completions

    return wrap_method(Decoder, "step", step)


def _drop_committed_draft_row(engine: Engine, slot: int, last: int, rejected: int) -> None:
    for rows in _draft_rows(engine, slot):
        rows[last:] = 0


def _never_commit_state(
    original: Original, decoder: Decoder, kinds: Mapping[int, Kind], *depth: int
) -> list[Completion]:
    ring, texts = decoder.engine.caches.state_at, decoder.generations
    before = {slot: Snapshot(ring, slot, texts[slot].position - 1) for slot in kinds}
    completions: list[Completion] = original(decoder, kinds, *depth)
    for slot, _, proposals in completions:
        if proposals:
            before[slot].put(texts[slot].position - 1)
    return completions


def _skip_last_draft_row(
    when: Callable[[Completion], bool], original: Original, decoder: Decoder, kinds: Any, *depth: int
) -> Any:
    before = {slot: [rows.clone() for rows in _draft_rows(decoder.engine, slot)] for slot in kinds}
    completions = original(decoder, kinds, *depth)
    for completion in filter(when, completions):
        last = decoder.generations[completion.slot].position - 1
        for rows, saved in zip(_draft_rows(decoder.engine, completion.slot), before[completion.slot], strict=True):
            rows[last] = saved[last]
    return completions


@contextmanager
def _plain_reads_first_snapshot() -> Iterator[None]:
    kept: dict[int, int] = {}

    def step(original: Original, decoder: Decoder, kinds: Mapping[int, Kind], *depth: int) -> list[Completion]:
        for slot, kind in kinds.items():
            text = decoder.generations[slot]
            if kind is PLAIN and text.passes:
                Snapshot(decoder.engine.caches.state_at, slot, text.position - kept[slot]).put(text.position - 1)
        completions: list[Completion] = original(decoder, kinds, *depth)
        kept.update({completion.slot: len(completion.tokens) for completion in completions})
        return completions

    with wrap_method(Decoder, "step", step)():
        yield


@contextmanager
def _cursor_too_far() -> Iterator[None]:
    """The excess lives on the device, where a graph's replay reads it."""
    excess: dict[int, Tensor] = {}

    def skew(engine: Engine) -> Tensor:
        return excess.setdefault(id(engine), torch.zeros_like(engine.caches.lengths))

    def step(original: Original, decoder: Decoder, kinds: Mapping[int, Kind], *depth: int) -> list[Completion]:
        for slot in kinds:
            skew(decoder.engine)[slot] *= decoder.generations[slot].passes > 0
        completions: list[Completion] = original(decoder, kinds, *depth)
        for slot, tokens, proposals in completions:
            skew(decoder.engine)[slot] = len(tokens) <= len(proposals)
        return completions

    def propose(original: Original, engine: Engine, draft_step: int, **given: Any) -> Any:
        if given:  # the reference draft run places its own steps
            return original(engine, draft_step, **given)
        engine.caches.lengths += excess[id(engine)]
        logits: Tensor = original(engine, draft_step)
        engine.caches.lengths -= excess[id(engine)]
        return logits

    with wrap_method(Decoder, "step", step)(), wrap_method(Engine, "propose", propose)():
        yield


def _commit_as_at_full_depth(original: Original, decoder: Decoder, *args: Any) -> list[Completion]:
    completions: list[Completion] = original(decoder, *args)
    for slot, _, proposals in completions:
        if proposals and (missing := decoder.engine.config.depth - len(proposals)):
            last = decoder.generations[slot].position - 1
            Snapshot(decoder.engine.caches.state_at, slot, last - missing).put(last)
    return completions


def _inherit_state(original: Original, engine: Engine, slot: int, tokens: list[int]) -> Tensor:
    old = Snapshot(engine.caches.state_at, slot, 0)
    logits: Tensor = original(engine, slot, tokens)
    for live, saved in zip(engine.caches.state_at(slot, len(tokens) - 1).values(), old.saved, strict=True):
        live += saved * 0.9 ** len(tokens)
    return logits


def _short_prompt_stores_no_window(original: Original, engine: Engine, slot: int, tokens: list[int]) -> Tensor:
    short = range(len(tokens) if len(tokens) < engine.spec.conv_width - 1 else 0)
    old = [Snapshot(engine.caches.conv_at, slot, position) for position in short]
    logits: Tensor = original(engine, slot, tokens)
    for position, snapshot in enumerate(old):
        snapshot.put(position)
    return logits


def _pad_into_first_slot(original: Original, decoder: Decoder, kinds: Mapping[int, Kind], *depth: int) -> Any:
    completions = original(decoder, kinds, *depth)
    if 0 not in kinds and not decoder.is_free(0):
        for row in decoder.engine.caches.conv_at(0, decoder.generations[0].position - 1).values():
            row.zero_()
    return completions


def _stale_offset(original: Original, decoder: Decoder, kinds: Mapping[int, Kind], *depth: int) -> Any:
    rows = decoder.engine.rows.layout
    counts = [1 if kind is PLAIN else min((*depth, decoder.engine.config.depth)) + 1 for kind in kinds.values()]
    if sorted(counts) == sorted(count for _, count in rows):
        for (stale, _), slot in zip(rows, sorted(kinds, key=lambda slot: kinds[slot] is PLAIN), strict=True):
            for ring in decoder.engine.caches.state.values():
                ring[slot] = ring[stale].clone()
    return original(decoder, kinds, *depth)


def _accept_without(name: str, value: int) -> Injection:
    def accept(original: Original, *args: Any, **tensors: Any) -> None:
        original(*args, **tensors | {name: torch.full_like(tensors[name], value)})

    return wrap_method(speculative, "accept", accept)


def _timid_at_the_edge(original: Original, decoder: Decoder, slot: int, depth: int) -> bool:
    return bool(original(decoder, slot, depth + 1))


def _on_the_generated_model(request: Request) -> list[Clause]:
    return [awkward.one_clause(request.model.spec, gate.run(request).clauses, gate.AWKWARD_CLAUSE)]


_MUTANTS = (
    Mutant(
        "draft_cursor_too_far", "draft cursor one too far after a rejection",
        PROPOSALS, _cursor_too_far, LIMIT_WITH_DRAFT_RUN, "ohdearquant/lattice#1360",
        equivalent="the draft has no cursor of its own; its chain is placed one position late after a rejection",
    ),
    Mutant(
        "accepted_token_has_no_draft_row", "accepted token gets no draft cache row",
        CACHE, wrap_method(Decoder, "step", partial(_skip_last_draft_row, lambda done: len(done.tokens) > 1)),
        EDGE_WITH_DRAFT_RUN, "ohdearquant/lattice#1396",
    ),
    Mutant(
        "cleanup_drops_draft_row", "clean-up also drops a committed draft row",
        CACHE, _after_rejection(_drop_committed_draft_row), EDGE_WITH_DRAFT_RUN, "ikawrakow/ik_llama.cpp#1757",
        equivalent="nothing is cleaned up here; a clean-up that starts one row early is added",
    ),
    Mutant(
        "rejected_rows_stay_in_state", "rejected rows stay in the recurrent state",
        ROLLS_BACK, _after_rejection(keep_rejected_state), EDGE_ALONE, "z-lab/dflash#172",
    ),
    Mutant(
        "conv_window_not_rolled_back", "state rolled back, conv window not",
        ROLLS_BACK, _after_rejection(keep_rejected_window), EDGE_ALONE, "ggml-org/llama.cpp#28123",
    ),
    Mutant(
        "plain_pass_reads_first_snapshot", "plain pass after a multi-row keep reads the first snapshot",
        PLAIN_PASS, _plain_reads_first_snapshot, EDGE_ALONE, "vllm-project/vllm#56531",
    ),
    Mutant(
        "verified_state_never_committed", "verified state never committed",
        PLAIN_PASS, wrap_method(Decoder, "step", _never_commit_state), EDGE_ALONE,
        "sgl-project/sglang#26351",
    ),
    Mutant(
        "rollback_assumes_full_depth", "a shallower pass rolls back as many rows as a full one would have rejected",
        DEPTH_CHANGES, wrap_method(Decoder, "step", _commit_as_at_full_depth), LIMIT_ALONE,
    ),
    Mutant(
        "reused_slot_inherits_state", "a reused slot inherits its old state",
        "reused_slot_forgets_its_past", wrap_method(Engine, "prefill", _inherit_state), MIXED,
        "vllm-project/vllm#51565",
        equivalent="position 0 reads no state, so there is no reset to forget; the old state, decayed, is added back",
    ),
    Mutant(
        "padding_writes_into_slot_0", "graph padding writes into slot 0",
        SLOTS, wrap_method(Decoder, "step", _pad_into_first_slot), MIXED, "vllm-project/vllm#39064",
        equivalent="graphs have no padding; a pass without slot 0 writes a row of zeros into its conv window",
    ),
    Mutant(
        "graph_keeps_another_slots_offset", "a reused graph keeps another slot's offset",
        SLOTS, wrap_method(Decoder, "step", _stale_offset), MIXED, "ikawrakow/ik_llama.cpp#2260",
        equivalent="graphs hold no offsets; a pass of the same shape as the last reads that pass's slots' states",
    ),
    Mutant(
        "end_of_text_passed_over", "end of text in the middle of accepted drafts is passed over",
        "end_of_text_ends_the_text", _accept_without("stops", -1), STOP_ALONE, "huggingface/transformers#47931",
    ),
    Mutant(
        "token_limit_overshot", "accepted drafts run past the token limit",
        "token_limit_ends_the_text", _accept_without("ends", 2**30), LIMIT_ALONE,
    ),
    Mutant(
        "plain_pass_skips_the_draft", "a plain pass leaves no draft cache row",
        CACHE, wrap_method(Decoder, "step", partial(_skip_last_draft_row, lambda done: not done.proposals)),
        EDGE_WITH_DRAFT_RUN,
    ),
    Mutant(
        "chain_fed_another_slots_output", "a chained draft step is fed another slot's output",
        ALONE, wrap_method(forward, "chained_feed", lambda original, p: original(p).flip(0)), ALONE_AND_MIXED,
    ),
    Mutant(
        "short_prompt_stores_no_window", "a prompt shorter than the conv window does not store it",
        "very_short_prompt_runs", wrap_method(Engine, "prefill", _short_prompt_stores_no_window), MIXED,
    ),
    Mutant(
        "drafting_stops_short_of_the_edge", "the last drafted pass that fits the context is not made",
        "context_fills_to_its_edge", wrap_method(Decoder, "can_draft", _timid_at_the_edge), EDGE_ALONE,
    ),
    Mutant(
        "wrong_proposals_accepted", "every proposal is accepted, whatever the trunk draws",
        PLAIN_RUN, edit_kernel("accept_kernel", "(drawn != proposed)", "(row + 1 >= count)"), EDGE_ALONE,
    ),
)  # fmt: skip
MUTANTS = (
    *(replace(mutant, model="dense") for mutant in _MUTANTS),
    Mutant(
        "token_ids_pass_through_f16", "a pass's token ids are rounded to float16",
        gate.AWKWARD_CLAUSE, edit_kernel("feed_kernel", "draft_step, token,", "draft_step, token.to(tl.float16),"),
        _on_the_generated_model, model=models.AWKWARD, needs_card=True,
    ),
)  # fmt: skip
