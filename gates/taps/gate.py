"""The taps gate. The engine takes all its steps and is unloaded; then the oracle has the GPU to itself."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from tapgate.gates.judge import Judge, Judgement, Run, VersusReference, drift
from tapgate.gates.request import Request
from tapgate.gates.taps import bitwise as bits
from tapgate.gates.taps import clauses
from tapgate.gates.taps import required as names
from tapgate.gates.taps import scenarios as scripts
from tapgate.gates.taps.replay import replay
from tapgate.gates.taps.scenarios import Script
from tapgate.gates.verdict import Clause, GateResult
from tapgate.model.engine.config import EngineConfig, choose_depth
from tapgate.model.engine.engine import Engine
from tapgate.model.engine.tile_edges import boundaries
from tapgate.model.errors import BadInput
from tapgate.model.memory.placement import MemoryBudget, place
from tapgate.model.spec import Spec
from tapgate.refsets.source import TapSource
from tapgate.refsets.steps import Step
from tapgate.refsets.store.reader import open_set

LONG_CONTEXT = 32768

EXPLAINED = "reference_is_explained"
EXACT = "engine_is_exact"
HELD = "engine_is_held_to_the_set"
BOUNDARIES = "engine_is_exact_across_boundaries"
LONG = "engine_is_exact_at_long_context"

NO_SET = "no reference set for this model: make one with `tapgate dump`, and give it with --refset"


@dataclass(frozen=True)
class Course:
    """Steps for the engine, and the layers to tap; `None` is all of them."""

    title: str
    steps: Sequence[Step]
    layers: tuple[int, ...] | None


def run(request: Request) -> GateResult:
    model, spec = request.model, request.model.spec
    choose_depth(model, request.depth)
    reference = None if request.refset is None else open_set(request.refset, model.identity())
    courses = _courses(request, reference)
    result = GateResult("taps", [])
    every_course = [*courses.values(), *([_set_course(reference)] if reference else [])]
    with closing(_load(request, every_course, result.notices)) as engine:
        runs = {}
        for name, course in courses.items():
            request.progress(f"taps: running {course.title}")
            runs[name] = replay(engine, course.steps, course.layers)
        jobs: dict[str, Run | VersusReference] = {name: clauses.engine_run(spec, taps) for name, taps in runs.items()}
        if reference:
            request.progress("taps: running each layer from the set's input")
            jobs |= _set_jobs(engine, reference)
        request.progress("taps: running the same rows in different ways")
        same_bits = bits.clauses(engine, request.seed)

    request.progress("taps: judging")
    outcomes = dict(zip(jobs, _judge_for(request).judge(*jobs.values()), strict=True))
    skipped = {EXPLAINED: Clause.not_run(EXPLAINED, NO_SET), HELD: Clause.not_run(HELD, NO_SET), LONG: _no_long_run()}
    for name in (EXPLAINED, EXACT, HELD, BOUNDARIES, LONG):
        own = courses.get(name) if name != EXACT else None
        result.clauses.append(_clause(name, outcomes[name], own) if name in outcomes else skipped[name])
    result.clauses.append(clauses.decode_is_within_its_bound(spec, [(runs[name], outcomes[name]) for name in runs]))
    result.clauses += same_bits
    result.notices += _limits(request, reference)
    result.data["heat"] = {name.replace("_", " "): outcomes[name].heat() for name in _in_order(result, outcomes)}
    result.data["ties"] = outcomes.get(HELD, outcomes[EXACT]).ties()
    if reference and _taps_every_layer(reference):
        result.data["drift"] = drift(runs[EXACT], reference)
        if ends := [f"{at['error']:.1e} at {at['tap']}" for at in result.data["drift"] if "result_output" in at["tap"]]:
            result.notices.append(f"free-running drift from the set, which is not judged: {', '.join(ends)}")
    return result


def gate_sets(request: Request, references: Sequence[TapSource]) -> list[list[Clause]]:
    """For each of many sets, the clauses that depend on its prompt. The model is loaded once."""
    spec, courses, results = request.model.spec, [_set_course(reference) for reference in references], []
    judge = _judge_for(request)
    with closing(_load(request, courses, [])) as engine:
        for number, (course, reference) in enumerate(zip(courses, references, strict=True), 1):
            request.progress(f"taps: set {number} of {len(courses)}")
            free = replay(engine, course.steps, course.layers)
            jobs = {EXACT: clauses.engine_run(spec, free)} | _set_jobs(engine, reference)
            outcomes = dict(zip(jobs, judge.judge(*jobs.values()), strict=True))
            judged = [clauses.every_tap_fits(name, outcomes[name]) for name in (EXPLAINED, EXACT, HELD)]
            results.append([*judged, clauses.decode_is_within_its_bound(spec, [(free, outcomes[EXACT])])])
    return results


def _taps_every_layer(reference: TapSource) -> bool:
    """If so, the engine's free run takes the set's steps, and the two can be laid side by side."""
    return reference.info.layers is None


def _set_course(reference: TapSource) -> Course:
    return Course("the set's steps", scripts.steps_of_set(reference), reference.info.layers)


def _set_jobs(engine: Engine, reference: TapSource) -> dict[str, Run | VersusReference]:
    """The two comparisons that need a set."""
    course = _set_course(reference)
    forced = replay(engine, course.steps, course.layers, reference)
    return {EXPLAINED: clauses.reference_run(reference), HELD: clauses.held_to_set(engine.spec, forced, reference)}


def _load(request: Request, courses: Sequence[Course], notices: list[str]) -> Engine:
    """An engine that can take all these steps, placed within the request's rooms."""
    spec, edges = request.model.spec, boundaries(request.model.spec)
    steps = [step for course in courses for step in course.steps]
    chunk = EngineConfig.chunk if request.device.is_gpu else scripts.tile_crossing_rows(edges)
    setup = EngineConfig(
        ctx=max(scripts.end_of(steps), chunk + bits.PROMPT_ROWS),
        slots=max(_slots(request), 1 + max(step.slot for step in steps)),
        depth=max(scripts.depth_of(steps), request.depth or 0),
        chunk=chunk,
        draft=spec.has_draft,
    )
    reserve = _graph_tap_bytes(spec) if request.device.is_gpu else 0
    placed = place(request.model, setup, MemoryBudget.of(request), request.device, reserve)
    if placed.notice:
        notices.append(placed.notice)
    request.progress("taps: loading the model")
    return Engine(request.model, placed.setup, request.device)


def _judge_for(request: Request) -> Judge:
    """The oracle runs on the GPU unless the room is too small for it."""
    fits = request.gpu_memory is None or request.gpu_memory >= Judge.GPU_BYTES
    titles = {f"judging layer {layer}" for layer in range(8, request.model.spec.layers, 8)}

    def progress(line: str) -> None:
        if line in titles:
            request.progress(f"taps: {line}")

    return Judge(request.model, request.device.name if fits else "cpu", progress)


def _slots(request: Request) -> int:
    return request.parallel or 2


def _graph_tap_bytes(spec: Spec) -> int:
    """Room for the buffers that graphs copy taps into: some 30 rows, each with taps of 50 widths in every layer."""
    return (32 << 20) + 30 * 4 * (50 * spec.width * (spec.layers + 1) + 2 * spec.vocab)


def _courses(request: Request, reference: TapSource | None) -> dict[str, Course]:
    """What the engine runs freely, by the clause that judges it."""
    spec, edges = request.model.spec, boundaries(request.model.spec)

    def script() -> Script:
        return Script(spec, request.seed, slot=_slots(request) - 1)

    own = Course("a short prompt", scripts.like_a_set(script()), None)
    crossing = scripts.across_boundaries(script(), edges)
    splits = " and ".join(f"{position:,}" for position in edges.positions)
    title = f"{scripts.tile_crossing_rows(edges):,} rows in a step, and decode across positions {splits}"
    courses = {
        EXACT: _set_course(reference) if reference and _taps_every_layer(reference) else own,
        BOUNDARIES: Course(title, crossing, names.one_layer_of_each_kind(request.model)),
    }
    if request.device.is_gpu:
        length = request.ctx or LONG_CONTEXT
        if length <= edges.decode_rows:
            raise BadInput(f"the taps gate needs -c {edges.decode_rows + 1} or more, not {length}")
        steps = scripts.at_the_end_of(script(), edges, length)
        courses[LONG] = Course(f"the end of {length:,} positions", steps, names.last_layer_of_each_mixer(spec))
    return courses


def _clause(name: str, outcome: Judgement, course: Course | None) -> Clause:
    clause = clauses.every_tap_fits(name, outcome)
    if course is None:
        return clause
    failure = clause.failure
    if failure and failure.step is not None:
        step = course.steps[failure.step]
        path = "prefill" if step.precision == scripts.PREFILL else "decode"
        where = f"that step is a {path} of positions {step.start:,} to {step.positions[-1]:,}"
        failure = replace(failure, message=f"{failure.message}; {where}")
    return replace(clause, detail=f"{course.title}: {clause.detail}", failure=failure)


def _no_long_run() -> Clause:
    return Clause.not_run(LONG, f"{LONG_CONTEXT:,} positions need a GPU", needs_card=True)


def _in_order(result: GateResult, outcomes: dict[str, Judgement]) -> list[str]:
    return [clause.name for clause in result.clauses if clause.name in outcomes]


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
