"""The taps gate. The engine takes all its steps and is unloaded; then the oracle has the GPU to itself."""

from contextlib import closing
from dataclasses import replace

from tapgate.gates import awkward
from tapgate.gates.judge import Judgement, drift
from tapgate.gates.request import Request
from tapgate.gates.taps import bitwise, clauses, suite
from tapgate.gates.taps.replay import replay
from tapgate.gates.taps.scenarios import Scenario
from tapgate.gates.taps.suite import BOUNDARIES, EXACT, EXPLAINED, HELD, LONG
from tapgate.gates.verdict import Clause, GateResult
from tapgate.model.engine.config import choose_depth
from tapgate.refsets.source import TapSource

NO_SET = "no reference set for this model: make one with `tapgate dump`, and give it with --refset"


def run(request: Request) -> GateResult:
    result = _gate_one_model(request)
    if request.awkward:
        request.progress("taps: the same on a generated model with awkward sizes")
        second = awkward.request(request.awkward, request.device, request.seed)
        result.clauses.append(awkward.one_clause(second.model.spec, _gate_one_model(second).clauses))
    return result


def _gate_one_model(request: Request) -> GateResult:
    spec = request.model.spec
    choose_depth(request.model, request.depth)
    reference = suite.reference_of(request)
    planned = suite.scenarios_for(request, reference)
    result, taps = GateResult("taps", []), {}
    with closing(suite.load(request, planned.values(), result.notices)) as engine:
        for name, scenario in planned.items():
            request.progress(f"taps: running {scenario.title}")
            taps[name] = replay(engine, scenario)
        request.progress("taps: running the same rows in different ways")
        same_bits = list(bitwise.clauses(engine, request.seed))

    request.progress("taps: judging")
    jobs = {name: suite.job_for(spec, scenario, taps[name]) for name, scenario in planned.items()}
    if reference:
        jobs[EXPLAINED] = clauses.reference_run(reference)
    judged = dict(zip(jobs, suite.judge_for(request).judge(*jobs.values()), strict=True))
    order = (EXPLAINED, EXACT, HELD, BOUNDARIES, LONG)
    for name in order:
        described = planned.get(name) if name in (BOUNDARIES, LONG) else None
        result.clauses.append(_clause(name, judged[name], described) if name in judged else _not_run(name))
    free = [(taps[name], judged[name]) for name in taps if name != HELD]
    result.clauses += [clauses.decode_is_within_its_bound(spec, free), *same_bits]
    result.notices += _limits(request, reference)
    result.data["heat"] = {name.replace("_", " "): judged[name].heat() for name in order if name in judged}
    result.data["ties"] = judged.get(HELD, judged[EXACT]).ties()
    if reference and reference.info.layers is None:  # only then does the free run take the set's steps
        _add_drift(result, taps[EXACT], reference)
    return result


def gate_set(request: Request, reference: TapSource) -> list[Clause]:
    """Only the clauses that depend on a set's prompt."""
    spec, judge = request.model.spec, suite.judge_for(request)
    planned = suite.scenarios_of_set(reference)
    with closing(suite.load(request, [planned[EXACT]])) as engine:
        taps = {name: replay(engine, scenario) for name, scenario in planned.items()}
        jobs = [clauses.reference_run(reference), *(suite.job_for(spec, planned[name], taps[name]) for name in taps)]
        judged = dict(zip((EXPLAINED, *taps), judge.judge(*jobs), strict=True))
    bound = clauses.decode_is_within_its_bound(spec, [(taps[EXACT], judged[EXACT])])
    return [*(clauses.every_tap_fits(name, judged[name]) for name in judged), bound]


def _clause(name: str, judgement: Judgement, scenario: Scenario | None) -> Clause:
    """With a scenario, the clause says what ran, and a failure says which kind of step it is in."""
    clause = clauses.every_tap_fits(name, judgement)
    if scenario is None:
        return clause
    failure = clause.failure
    if failure and failure.step is not None:
        step = scenario.steps[failure.step]
        path = "prefill" if step.prefill else "decode"
        where = f"that step is a {path} of positions {step.start:,} to {step.positions[-1]:,}"
        failure = replace(failure, message=f"{failure.message}; {where}")
    return replace(clause, detail=f"{scenario.title}: {clause.detail}", failure=failure)


def _not_run(name: str) -> Clause:
    if name == LONG:
        return Clause.not_run(LONG, f"{suite.LONG_CONTEXT:,} positions need a GPU", needs_gpu=True)
    return Clause.not_run(name, NO_SET)


def _add_drift(result: GateResult, taps: TapSource, reference: TapSource) -> None:
    result.data["drift"] = drift(taps, reference)
    if ends := [f"{at['error']:.1e} at {at['tap']}" for at in result.data["drift"] if "result_output" in at["tap"]]:
        result.notices.append(f"free-running drift from the set, which is not judged: {', '.join(ends)}")


def _limits(request: Request, reference: TapSource | None) -> list[str]:
    """What this run did not gate."""
    model, said = request.model, []
    if not model.spec.has_draft:
        said.append(f"only the trunk was gated, and the draft was not: {model.no_draft_reason}")
    if reference is None:
        said.append("the engine was held to the oracle alone, and not to llama.cpp")
        return said
    if (layers := reference.info.layers) is not None:
        said.append(
            f"the set taps only layers {', '.join(map(str, layers))}; no other was held to it, and no drift is given"
        )
    if model.spec.has_draft and not any(step.graph == "draft" and step.tapped for step in reference.steps):
        said.append("the set taps no draft step, so the draft was held to the oracle alone")
    return said
