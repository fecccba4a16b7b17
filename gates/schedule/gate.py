"""`tapgate gate schedule`."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tapgate.gates import awkward
from tapgate.gates.instrumented import InstrumentedDecoder, corpus, load
from tapgate.gates.request import Request
from tapgate.gates.schedule import coverage
from tapgate.gates.schedule.clauses import PLAIN_RUN, Checker
from tapgate.gates.schedule.generate import REQUIRED, Composer
from tapgate.gates.schedule.run import SequenceRun, play
from tapgate.gates.schedule.schedules import Schedule, alone, interleave, thorough_interleaving
from tapgate.gates.verdict import Clause, Failure, GateResult
from tapgate.model.engine.config import DEFAULT_DEPTH, EngineConfig, choose_depth
from tapgate.model.engine.tile_edges import tile_edges
from tapgate.model.generate.speculative import NotFinite
from tapgate.model.memory.placement import describe

AWKWARD_CLAUSE = "schedules_pass_at_awkward_sizes"


def run(request: Request) -> GateResult:
    result = _gate_one_model(request)
    if request.awkward and not request.device.is_gpu:
        result.clauses.append(Clause.not_run(AWKWARD_CLAUSE, "a second model's schedules need a GPU", needs_gpu=True))
    elif request.awkward:
        request.progress("schedule: the same on a generated model with awkward sizes")
        second = awkward.request(request.awkward, request.device, request.seed)
        result.clauses.append(awkward.one_clause(second.model.spec, _gate_one_model(second).clauses, AWKWARD_CLAUSE))
    return result


def _gate_one_model(request: Request) -> GateResult:
    draft_off = choose_depth(request.model, request.depth)[1]
    with composing(request) as composer:
        config = composer.decoder.engine.config
        request.progress("schedule: plain runs and reference draft runs")
        try:
            schedules = _schedules(composer, random.Random(request.seed), request.device.is_gpu)
        except NotFinite as error:
            failure = Failure(f"a prompt run alone: {error}; look at the taps gate")
            return GateResult("schedule", [Clause.judged(PLAIN_RUN, 1, "nothing to compare with", failure)])
        request.progress(f"schedule: playing {len(schedules)} schedules")
        checker, drawings = play_and_check(composer.decoder, schedules)
    reached = {case: checker.reached[case] for group in coverage.by_clause(config).values() for case in group}
    notices = [f"ran as {describe(config)}; the gate sets the context itself, since it must reach the edge"]
    if config.depth and not checker.reached[coverage.NATURAL_KEEP] and not checker.failures:
        notices.append(f"the draft had nothing accepted in {composer.search} passes: every multi-row keep was scripted")
    return GateResult("schedule", checker.clauses(draft_off), notices, {"schedule": drawings, "cases": reached})


@contextmanager
def composing(request: Request) -> Iterator[Composer]:
    """The gate's decoder. Its context ends where the last pass straddles a boundary of the attention kernel."""
    on_gpu = request.device.is_gpu
    depth = choose_depth(request.model, request.depth, DEFAULT_DEPTH if on_gpu else 2)[0]
    search = 8 if on_gpu else 3
    longest = 12 + search + (depth + 1) * (depth + 6) // 2
    ctx = max(tile_edges(request.model.spec).positions[-1 if on_gpu else 0] + 2, longest)
    config = EngineConfig(ctx=ctx, slots=request.parallel or (3 if on_gpu else 2), depth=depth)
    with load(request, config) as decoder:
        yield Composer(decoder, corpus(request.model, ctx), search)


def _schedules(composer: Composer, rng: random.Random, on_gpu: bool) -> list[Schedule]:
    slots = composer.decoder.engine.config.slots
    required = [composer.required(name) for name in REQUIRED]
    others = composer.further() if on_gpu else []
    drawn = max(4 if on_gpu else 0, slots - len(required) - len(others))
    others += [composer.drawn(f"random {i + 1}", rng, 12 if on_gpu else 2) for i in range(drawn)]
    sequences = required + others
    schedules = [*map(alone, sequences), thorough_interleaving("mixed", required if on_gpu else sequences, slots)]
    for number in range(2 if on_gpu else 0):
        schedules.append(
            interleave(f"random mix {number + 1}", rng.sample(sequences, len(sequences)), slots, rng, 0.25)
        )
    return schedules


def play_and_check(decoder: InstrumentedDecoder, schedules: Iterable[Schedule]) -> tuple[Checker, list[dict[str, Any]]]:
    """Play and check each schedule. Also give them as the report draws them, the mixed ones first."""
    checker = Checker(decoder.engine.config)
    drawings: dict[bool, list[dict[str, Any]]] = {False: [], True: []}
    for schedule in schedules:
        runs = play(decoder, schedule)
        for each in runs:
            checker.take(each)
        drawings[schedule.alone].append({"title": schedule.title, "passes": _drawing(schedule, runs)})
    return checker, drawings[False] + drawings[True]


def _drawing(schedule: Schedule, runs: list[SequenceRun]) -> list[list[dict[str, Any]]]:
    """A list of cells for each step. A step whose texts had all ended is empty, so that steps keep their numbers."""
    passes: list[list[dict[str, Any]]] = [[] for _ in schedule.steps]
    for each in runs:
        prompt = len(each.sequence.baseline.prompt)
        for result in each.results:
            cell = {
                "slot": result.slot,
                "kind": result.action.kind.value if result.action else "prefill",
                "rows": 1 + len(result.proposals) if result.action else prompt,
                "keep": len(result.tokens) if result.action else prompt,
                "position": each.position(result) if result.action else 0,
                "scripted": result.script is not None,
                "cases": sorted(result.cases),
                "finish": result.finish,
                "failed": result.failed,
            }
            passes[result.step].append(cell)
    return passes
