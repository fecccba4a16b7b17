"""What the taps gate runs for a request: its scenarios, an engine that can take them, and their judge."""

import itertools
from collections.abc import Iterable
from dataclasses import replace

from tapgate.gates.judge import Judge, Run, VersusReference
from tapgate.gates.request import Request
from tapgate.gates.taps import bitwise, clauses, required, scenarios
from tapgate.gates.taps.scenarios import Scenario, StepWriter
from tapgate.model.engine.config import EngineConfig
from tapgate.model.engine.engine import Engine
from tapgate.model.engine.tile_edges import tile_edges
from tapgate.model.errors import BadInput
from tapgate.model.memory.placement import MemoryBudget, place
from tapgate.model.spec import Spec
from tapgate.refsets.source import TapSource
from tapgate.refsets.store.reader import open_set

LONG_CONTEXT = 32768
PROGRESS_EVERY = 8  # layers

EXPLAINED = "reference_is_explained"
EXACT = "engine_is_exact"
HELD = "engine_is_held_to_the_set"
BOUNDARIES = "engine_is_exact_across_boundaries"
LONG = "engine_is_exact_at_long_context"


def reference_of(request: Request) -> TapSource | None:
    return None if request.refset is None else open_set(request.refset, request.model.identity())


def scenarios_of_set(reference: TapSource) -> dict[str, Scenario]:
    """The set's steps, taken freely, and then with each layer started from the set's input."""
    free = Scenario("the set's steps", scenarios.steps_of_set(reference), reference.info.layers)
    return {EXACT: free, HELD: replace(free, title="each layer from the set's input", reference=reference)}


def scenarios_for(request: Request, reference: TapSource | None) -> dict[str, Scenario]:
    """By the clause that judges each."""
    spec, edges = request.model.spec, tile_edges(request.model.spec)

    def writer() -> StepWriter:
        return StepWriter(spec, request.seed, slot=_slots(request) - 1)

    found = scenarios_of_set(reference) if reference else {}
    if reference is None or reference.info.layers is not None:
        found[EXACT] = Scenario("a short prompt", scenarios.like_a_set(writer()))
    splits = " and ".join(f"{position:,}" for position in edges.positions)
    found[BOUNDARIES] = Scenario(
        f"{scenarios.tile_crossing_rows(edges):,} rows in a step, and decode across positions {splits}",
        scenarios.across_boundaries(writer(), edges),
        required.one_layer_of_each_kind(request.model),
    )
    if request.device.is_gpu:
        length = request.ctx or LONG_CONTEXT
        if length <= edges.decode_rows:
            raise BadInput(f"the taps gate needs -c {edges.decode_rows + 1} or more, not {length}")
        steps = scenarios.at_the_end_of(writer(), edges, length)
        found[LONG] = Scenario(f"the end of {length:,} positions", steps, required.last_layer_of_each_mixer(spec))
    return found


def load(request: Request, planned: Iterable[Scenario], notices: list[str] | None = None) -> Engine:
    """An engine that can take all these scenarios, placed within the request's memory budget."""
    spec = request.model.spec
    steps = [step for scenario in planned for step in scenario.steps]
    chunk = EngineConfig.chunk if request.device.is_gpu else scenarios.tile_crossing_rows(tile_edges(spec))
    config = EngineConfig(
        ctx=max(scenarios.end_of(steps), chunk + bitwise.PROMPT_ROWS),
        slots=max(_slots(request), 1 + max(step.slot for step in steps)),
        depth=max(scenarios.depth_of(steps), request.depth or 0),
        chunk=chunk,
        draft=spec.has_draft,
    )
    reserve = _graph_tap_bytes(spec) if request.device.is_gpu else 0
    placed = place(request.model, config, MemoryBudget.of(request), request.device, reserve)
    if placed.notice and notices is not None:
        notices.append(placed.notice)
    request.progress("taps: loading the model")
    return Engine(request.model, placed.config, request.device)


def job_for(spec: Spec, scenario: Scenario, taps: TapSource) -> Run | VersusReference:
    """What the judge is asked about the taps that a scenario gave."""
    return clauses.held_to_set(spec, taps, scenario.reference) if scenario.reference else clauses.engine_run(spec, taps)


def judge_for(request: Request) -> Judge:
    """The oracle runs on the GPU unless the memory budget is too small for it."""
    fits = request.gpu_memory is None or request.gpu_memory >= Judge.GPU_BYTES
    lines = itertools.count(1)

    def progress(line: str) -> None:
        if next(lines) % PROGRESS_EVERY == 0:
            request.progress(f"taps: {line}")

    return Judge(request.model, request.device.name if fits else "cpu", progress)


def _slots(request: Request) -> int:
    return request.parallel or 2


def _graph_tap_bytes(spec: Spec) -> int:
    """For the buffers that CUDA graphs copy taps into: some 30 rows, each with taps of 50 widths in every layer."""
    return (32 << 20) + 30 * 4 * (50 * spec.width * (spec.layers + 1) + 2 * spec.vocab)
