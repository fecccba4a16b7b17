"""`tapgate gate schedule`."""

import random
from collections.abc import Iterable, Sequence
from typing import Any

from tapgate.gates.instrumented import InstrumentedDecoder, corpus, load
from tapgate.gates.request import Request
from tapgate.gates.schedule import coverage as cases
from tapgate.gates.schedule.clauses import PLAIN_RUN, Judge
from tapgate.gates.schedule.generate import Composer
from tapgate.gates.schedule.run import Run, play
from tapgate.gates.schedule.schedules import Schedule, solo, thorough_weave, weave
from tapgate.gates.verdict import Clause, Failure, GateResult
from tapgate.model.engine.config import DEFAULT_DEPTH, EngineConfig, choose_depth
from tapgate.model.engine.tile_edges import boundaries
from tapgate.model.generate.speculative import NotFinite
from tapgate.model.memory.placement import describe


def run(request: Request) -> GateResult:
    card = request.device.is_gpu
    depth, draft_off = choose_depth(request.model, request.depth, DEFAULT_DEPTH if card else 2)
    search = 8 if card else 3
    longest_track = 12 + search + (depth + 1) * (depth + 6) // 2
    boundary = boundaries(request.model.spec).positions[-1 if card else 0]  # the pass at the edge straddles it
    ctx = max(boundary + 2, longest_track)
    setup = EngineConfig(ctx=ctx, slots=request.parallel or (3 if card else 2), depth=depth)
    with load(request, setup) as decoder:
        composer = Composer(decoder, corpus(request.model, ctx), search)
        request.progress("schedule: plain runs and straight walks")
        try:
            schedules = _schedules(composer, random.Random(request.seed), card)
        except NotFinite as error:
            failure = Failure(f"a prompt run alone: {error}; look at the taps gate")
            return GateResult("schedule", [Clause.judged(PLAIN_RUN, 1, "nothing to compare with", failure)])
        request.progress(f"schedule: playing {len(schedules)} schedules")
        judge, drawings = hold(decoder, schedules)
    reached = {case: judge.reached[case] for group in cases.by_clause(setup).values() for case in group}
    notices = [f"ran as {describe(setup)}; the gate sets the context itself, since it must reach the edge"]
    if depth and not judge.reached[cases.NATURAL_KEEP] and not judge.failures:
        notices.append(f"the draft had nothing accepted in {search} passes a prompt: every multi-row keep was scripted")
    return GateResult("schedule", judge.clauses(draft_off), notices, {"schedule": drawings, "cases": reached})


def _schedules(composer: Composer, rng: random.Random, card: bool) -> list[Schedule]:
    slots = composer.decoder.engine.setup.slots
    required = composer.required(search_all=card)
    others = composer.further() if card else []
    drawn = max(4 if card else 0, slots - len(required) - len(others))
    others += [composer.drawn(f"random {i + 1}", rng, 12 if card else 2) for i in range(drawn)]
    tracks = required + others
    schedules = [*map(solo, tracks), thorough_weave("mixed", required if card else tracks, slots)]
    for number in range(2 if card else 0):
        schedules.append(weave(f"random mix {number + 1}", rng.sample(tracks, len(tracks)), slots, rng, 0.25))
    return schedules


def hold(decoder: InstrumentedDecoder, schedules: Iterable[Schedule]) -> tuple[Judge, list[dict[str, Any]]]:
    """Play and judge each schedule. Also give them as the report draws them, the mixed ones first."""
    judge = Judge(decoder.engine.setup)
    drawings: dict[bool, list[dict[str, Any]]] = {False: [], True: []}
    for schedule in schedules:
        runs = play(decoder, schedule)
        for each in runs:
            judge.take(each)
        drawings[schedule.alone].append({"title": schedule.title, "passes": _drawing(schedule, runs)})
    return judge, drawings[False] + drawings[True]


def _drawing(schedule: Schedule, runs: Sequence[Run]) -> list[list[dict[str, Any]]]:
    """A list of cells for each step. A step whose texts had all ended is empty, so that steps keep their numbers."""
    passes: list[list[dict[str, Any]]] = [[] for _ in schedule.beats]
    for each in runs:
        prompt = len(each.track.truth.prompt)
        for turn in each.turns:
            cell = {
                "slot": turn.slot,
                "kind": turn.move.kind.value if turn.move else "prefill",
                "rows": 1 + len(turn.proposals) if turn.move else prompt,
                "keep": len(turn.tokens) if turn.move else prompt,
                "position": prompt + turn.done - 1 if turn.move else 0,
                "scripted": turn.script is not None,
                "cases": sorted(turn.cases),
                "finish": turn.finish,
                "failed": turn.failed,
            }
            passes[turn.beat].append(cell)
    return passes
