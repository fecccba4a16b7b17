"""Runs a schedule and records what each slot got."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tapgate.gates.instrumented import InstrumentedDecoder, host_copy
from tapgate.gates.schedule.schedules import PLAIN_PASS, Action, Mixing, Schedule, ScriptedSequence
from tapgate.model.generate.speculative import DRAFTED, NotFinite


@dataclass(eq=False)
class SlotResult:
    """One slot's share of one pass, or its prefill if it has no action."""

    slot: int
    step: int
    action: Action | None
    done: int  # tokens that the text had before
    cases: set[str] = field(default_factory=set)
    script: list[int] | None = None
    tokens: list[int] = field(default_factory=list)  # none if the logits were not finite
    proposals: list[int] = field(default_factory=list)
    finish: str | None = None
    logits: Tensor = field(default_factory=torch.Tensor)  # [kept row, vocab]
    draft_logits: Tensor = field(default_factory=torch.Tensor)  # [proposal, vocab]
    draft_cache: Tensor = field(default_factory=torch.Tensor)  # [committed position, channel]
    refused: bool = False  # the decoder would not draft, though the pass fits the context
    failed: bool = False


@dataclass
class SequenceRun:
    """One sequence as one schedule played it."""

    schedule: Schedule
    sequence: ScriptedSequence
    results: list[SlotResult]

    def position(self, result: SlotResult) -> int:
        """Of the pass's first row."""
        return len(self.sequence.baseline.prompt) + result.done - 1

    def where(self, result: SlotResult) -> str:
        what = f"{result.action.kind.value} pass at position {self.position(result)}" if result.action else "prefill"
        return f'schedule "{self.schedule.title}" step {result.step} slot {result.slot} ({what})'


def play(decoder: InstrumentedDecoder, schedule: Schedule) -> list[SequenceRun]:
    """An action is dropped if its text has ended, and made plain if the context is too short for it."""
    runs: list[SequenceRun] = []
    current: dict[int, SequenceRun] = {}
    mixing = Mixing()
    try:
        for index, step in enumerate(schedule.steps):
            results = []
            for slot, part in step.items():
                if isinstance(part, ScriptedSequence):
                    current[slot] = SequenceRun(schedule, part, [SlotResult(slot, index, None, 0)])
                    runs.append(current[slot])
                    mixing.start(slot)
                    _start(decoder, current[slot])
                elif not decoder.is_free(slot):
                    results.append(_planned(decoder, slot, index, part))
                    current[slot].results.append(results[-1])
            if results:
                _pass(decoder, results, current, mixing)
    except NotFinite as error:
        for run in current.values():  # the result that stays without tokens is the one at fault
            if not run.results[-1].tokens and run.results[-1].slot != error.slot:
                run.results.pop()
    return runs


def _planned(decoder: InstrumentedDecoder, slot: int, step: int, action: Action) -> SlotResult:
    config, text = decoder.engine.config, decoder.generations[slot]
    result = SlotResult(slot, step, action, len(text.tokens))
    depth = action.depth or config.depth
    if action.kind is DRAFTED and not decoder.can_draft(slot, depth):
        result.action, result.refused = PLAIN_PASS, text.position + depth < config.ctx
    return result


def _start(decoder: InstrumentedDecoder, run: SequenceRun) -> None:
    sequence, result = run.sequence, run.results[0]
    decoder.fill(result.slot, math.nan if run.schedule.dirty else 0.0)
    text = decoder.start(
        result.slot, sequence.baseline.prompt, sequence.baseline.sampling, sequence.limit, sequence.stop
    )
    result.tokens, result.finish = list(text.tokens), text.finish
    result.logits = host_copy(decoder.opened.logits)
    result.draft_cache = decoder.draft_cache(result.slot, text.position)


def _pass(
    decoder: InstrumentedDecoder, results: list[SlotResult], current: dict[int, SequenceRun], mixing: Mixing
) -> None:
    kinds = {result.slot: result.action.kind for result in results if result.action}
    shallower = (result.action.depth for result in results if result.action and result.action.depth)
    cases, depth = mixing.cases(kinds), next(shallower, decoder.engine.config.depth)
    for result in results:
        result.cases |= cases[result.slot]
        if kinds[result.slot] is DRAFTED:
            _script(decoder, current[result.slot].sequence, result, depth)
    first_row = 0
    for entry, completion in enumerate(decoder.step(kinds, depth)):
        result, text = current[completion.slot].results[-1], decoder.generations[completion.slot]
        result.tokens, result.proposals, result.finish = completion.tokens, completion.proposals, text.finish
        result.logits = host_copy(decoder.verified.logits[first_row : first_row + len(completion.tokens)])
        if completion.proposals:
            result.draft_logits = torch.stack([drawn.logits[entry].cpu() for drawn in decoder.proposed[:depth]])
        result.draft_cache = decoder.draft_cache(completion.slot, text.position)
        first_row += 1 + len(completion.proposals)


def _script(decoder: InstrumentedDecoder, sequence: ScriptedSequence, result: SlotResult, depth: int) -> None:
    """Every scripted proposal but one is the plain run's token, so acceptance must stop at the first mismatch."""
    if keep := result.action and result.action.keep:
        result.script = (sequence.baseline.tokens[result.done : result.done + depth] + [0] * depth)[:depth]
        if keep <= depth:
            result.script[keep - 1] = (result.script[keep - 1] + 1) % decoder.engine.spec.vocab
    decoder.script(result.slot, decoder.generations[result.slot].position + 1, result.script or [-1] * depth)
