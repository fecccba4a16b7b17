"""Runs a schedule and records what each slot got."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tapgate.gates.instrumented import InstrumentedDecoder, host_copy
from tapgate.gates.schedule.schedules import STEP, Mixing, Move, Schedule, Track
from tapgate.model.generate.speculative import DRAFTED, NotFinite


@dataclass(eq=False)
class Turn:
    """One slot's share of one pass, or its prefill if it has no move."""

    slot: int
    beat: int
    move: Move | None
    done: int  # tokens that the text had before
    cases: set[str] = field(default_factory=set)
    script: list[int] | None = None
    tokens: list[int] = field(default_factory=list)  # none if the logits were not finite
    proposals: list[int] = field(default_factory=list)
    finish: str | None = None
    logits: Tensor = field(default_factory=torch.Tensor)  # [kept row, vocab]
    draft_logits: Tensor = field(default_factory=torch.Tensor)  # [proposal, vocab]
    draft_cache: Tensor = field(default_factory=torch.Tensor)  # [committed position, channel]
    failed: bool = False


@dataclass
class Run:
    """One track as one schedule played it."""

    schedule: Schedule
    track: Track
    turns: list[Turn]

    def where(self, turn: Turn) -> str:
        position = len(self.track.truth.prompt) + turn.done - 1
        what = f"{turn.move.kind.value} pass at position {position}" if turn.move else "prefill"
        return f'schedule "{self.schedule.title}" step {turn.beat} slot {turn.slot} ({what})'


def play(decoder: InstrumentedDecoder, schedule: Schedule) -> list[Run]:
    """A move is dropped if its text has ended, and made plain if the context has no room for it."""
    runs: list[Run] = []
    current: dict[int, Run] = {}
    mixing = Mixing()
    try:
        for index, beat in enumerate(schedule.beats):
            turns = []
            for slot, part in beat.items():
                if isinstance(part, Track):
                    current[slot] = Run(schedule, part, [Turn(slot, index, None, 0)])
                    runs.append(current[slot])
                    mixing.start(slot)
                    _start(decoder, current[slot])
                elif not decoder.is_free(slot):
                    move = part if decoder.can_draft(slot, decoder.engine.setup.depth) else STEP
                    turns.append(Turn(slot, index, move, len(decoder.generations[slot].tokens)))
                    current[slot].turns.append(turns[-1])
            if turns:
                _pass(decoder, turns, current, mixing)
    except NotFinite as error:
        for run in current.values():  # the turn without tokens that stays is the one at fault
            if not run.turns[-1].tokens and run.turns[-1].slot != error.slot:
                run.turns.pop()
    return runs


def _start(decoder: InstrumentedDecoder, run: Run) -> None:
    track, turn = run.track, run.turns[0]
    decoder.fill(turn.slot, math.nan if run.schedule.dirty else 0.0)
    text = decoder.start(turn.slot, track.truth.prompt, track.truth.sampling, track.limit, track.stop)
    turn.tokens, turn.finish = list(text.tokens), text.finish
    turn.logits = host_copy(decoder.opened.logits)
    turn.draft_cache = decoder.draft_cache(turn.slot, text.position)


def _pass(decoder: InstrumentedDecoder, turns: list[Turn], current: dict[int, Run], mixing: Mixing) -> None:
    kinds = {turn.slot: turn.move.kind for turn in turns if turn.move}
    cases = mixing.cases(kinds)
    for turn in turns:
        turn.cases |= cases[turn.slot]
        if kinds[turn.slot] is DRAFTED:
            _script(decoder, current[turn.slot].track, turn)
    first_row = 0
    for entry, outcome in enumerate(decoder.step(kinds)):
        turn, text = current[outcome.slot].turns[-1], decoder.generations[outcome.slot]
        turn.tokens, turn.proposals, turn.finish = outcome.tokens, outcome.proposals, text.finish
        turn.logits = host_copy(decoder.verified.logits[first_row : first_row + len(outcome.tokens)])
        if outcome.proposals:
            turn.draft_logits = torch.stack([link.logits[entry].cpu() for link in decoder.proposed])
        turn.draft_cache = decoder.draft_cache(outcome.slot, text.position)
        first_row += 1 + len(outcome.proposals)


def _script(decoder: InstrumentedDecoder, track: Track, turn: Turn) -> None:
    """Every scripted proposal but one is the plain run's token, so acceptance must stop at the first mismatch."""
    depth, keep = decoder.engine.setup.depth, turn.move and turn.move.keep
    if keep:
        turn.script = (track.truth.tokens[turn.done : turn.done + depth] + [0] * depth)[:depth]
        if keep <= depth:
            turn.script[keep - 1] = (turn.script[keep - 1] + 1) % decoder.engine.spec.vocab
    decoder.script(turn.slot, decoder.generations[turn.slot].position + 1, turn.script or [-1] * depth)
