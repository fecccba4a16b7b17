"""Parts of the real gates: their own engines, scenarios and clauses, cut short after what a fault needs."""

import functools
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, fields, replace
from pathlib import Path

from tapgate.gates import awkward
from tapgate.gates.compare import compare
from tapgate.gates.request import Request
from tapgate.gates.sampling import sampler_clauses
from tapgate.gates.sampling.gate import cases_for, decode_cases
from tapgate.gates.schedule.gate import composing, play_and_check
from tapgate.gates.schedule.generate import REQUIRED
from tapgate.gates.schedule.schedules import alone, thorough_interleaving
from tapgate.gates.taps import clauses, suite
from tapgate.gates.taps.bitwise import BitwiseHarness
from tapgate.gates.taps.replay import replay
from tapgate.gates.taps.scenarios import Scenario
from tapgate.gates.verdict import Clause
from tapgate.model.file import ModelFile
from tapgate.refsets.source import TapSource
from tapgate.refsets.steps import Step
from tapgate.refsets.store.writer import SetWriter


@dataclass(frozen=True)
class TapsPart:
    """The first `steps` of the scenario that a clause of the taps gate judges, or all of them."""

    clause: str = suite.EXACT
    steps: int | None = None
    also_compare: bool = False  # give the same taps to `compare` as files, as another engine's would come
    recorded_once: bool = False  # for edits of a tap, which leave the engine as it is

    def __call__(self, request: Request) -> list[Clause]:
        spec, judge = request.model.spec, suite.judge_for(request)
        if self.clause == suite.EXPLAINED and (reference := suite.reference_of(request)):
            return [clauses.every_tap_fits(self.clause, *judge.judge(clauses.reference_run(reference)))]
        name = suite.EXACT if self.clause in (clauses.DECODE_BOUND, awkward.TAPS_CLAUSE) else self.clause
        scenario, taps = (_recorded_once if self.recorded_once else _record)(request, name, self.steps)
        (judgement,) = judge.judge(suite.job_for(spec, scenario, taps))
        if self.clause == clauses.DECODE_BOUND:
            return [clauses.decode_is_within_its_bound(spec, [(taps, judgement)])]
        if self.clause == awkward.TAPS_CLAUSE:
            return [awkward.one_clause(spec, [clauses.every_tap_fits(suite.EXACT, judgement)])]
        compared = [_through_compare(taps, request.model)] if self.also_compare else []
        return [clauses.every_tap_fits(self.clause, judgement), *compared]


def _record(request: Request, name: str, steps: int | None) -> tuple[Scenario, TapSource]:
    planned = suite.scenarios_for(request, suite.reference_of(request))
    with closing(suite.load(request, planned.values())) as engine:
        return planned[name], replay(engine, replace(planned[name], steps=planned[name].steps[:steps]))


_recorded_once = functools.lru_cache(maxsize=1)(_record)

# The short scenario is two prompt chunks, a decode row, three chained proposals, a pass that keeps two of its four
# rows, and one more row. A draft forward follows each trunk step.
FIRST_TRUNK_STEP = TapsPart(steps=1)
FIRST_CHUNK = TapsPart(steps=2)
FIRST_DECODE = TapsPart(steps=6)
RECORDED = replace(FIRST_DECODE, recorded_once=True)
PROMPT = TapsPart(steps=4, also_compare=True)
TRUNK = TapsPart(steps=5, also_compare=True)
CHAIN = TapsPart(steps=8, also_compare=True)
ROLLBACK = TapsPart(steps=12, also_compare=True)
RESTART = TapsPart(suite.BOUNDARIES, steps=10, also_compare=True)  # its last step starts a second text in the slot


def _through_compare(taps: TapSource, model: ModelFile) -> Clause:
    with tempfile.TemporaryDirectory(prefix="tapgate-") as folder:
        writer = SetWriter(Path(folder))
        for index, step in enumerate(taps.steps):
            writer.begin(Step(**{field.name: getattr(step, field.name) for field in fields(Step)}))
            for name in taps.names(index):
                writer.put(name, taps.read(index, name).numpy())
        writer.finish(taps.info)
        compared = compare(Path(folder), model, blind_spots=False)
    return Clause.judged("compare", int(compared.passed), "the same taps, from files", compared.first_failure)


@dataclass(frozen=True)
class BitwisePart:
    """One of the taps gate's bit-for-bit clauses."""

    check: Callable[[BitwiseHarness], Clause]

    def __call__(self, request: Request) -> list[Clause]:
        with closing(suite.load(request, suite.scenarios_for(request, None).values())) as engine:
            return [self.check(BitwiseHarness(engine, request.seed))]


@dataclass(frozen=True)
class SchedulePart:
    """Some of the schedule gate's schedules: those of the named sequences alone, and perhaps the mixed one."""

    sequences: tuple[str, ...] = ()
    mixed: bool = False
    reference_draft: bool = False  # only the clauses on the draft's cache and proposals need it

    def __call__(self, request: Request) -> list[Clause]:
        with composing(request) as composer:
            composer = replace(composer, reference_draft=self.reference_draft)
            made = {name: composer.required(name) for name in (REQUIRED if self.mixed else self.sequences)}
            schedules = [alone(made[name]) for name in self.sequences]
            if self.mixed:
                slots = composer.decoder.engine.config.slots
                schedules.append(thorough_interleaving("mixed", list(made.values()), slots))
            return play_and_check(composer.decoder, schedules)[0].clauses_so_far()


def sampler_filters(request: Request) -> list[Clause]:
    return [sampler_clauses.filters_match_the_reference(request.device, request.model.spec.vocab, request.seed)]


def sampler_distribution(request: Request) -> list[Clause]:
    return [sampler_clauses.draws_follow_the_distribution(request.device, request.seed)]


def sampled_texts(request: Request) -> list[Clause]:
    return decode_cases(request, cases_for(request)).clauses
