"""The claims that the oracle judges."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tapgate.gates import pins
from tapgate.gates.judge import Judgement, Run, Score, VersusReference
from tapgate.gates.oracle.error.precision import ENGINE, LLAMA_CPP
from tapgate.gates.oracle.taps import nodes_by_name
from tapgate.gates.taps.required import engine_taps, kv_fill_taps
from tapgate.gates.taps.scenarios import EngineStep
from tapgate.gates.verdict import Clause, Failure
from tapgate.model.spec import Spec
from tapgate.refsets.source import TapSource, stem_of

DECODE_BOUND = "decode_is_within_its_bound"


def engine_run(spec: Spec, taps: TapSource) -> Run:
    """Our engine's taps, none of which may be missing."""
    names = {graph: engine_taps(spec, graph, taps.info.layers) for graph in {step.graph for step in taps.steps}}

    def required(index: int) -> set[str]:
        step = taps.steps[index]
        if isinstance(step, EngineStep) and step.fill_kv:
            return names["draft"] & kv_fill_taps(spec) if step.tapped else set()
        return names[step.graph] if step.tapped else set()

    return Run(taps, ENGINE, spans=False, required=required)


def every_tap_fits(name: str, judgement: Judgement) -> Clause:
    """A tap that could not be judged, for want of an input or of earlier rows, is no pass."""
    if judgement.unjudged and not judgement.failure:
        tap = judgement.unjudged[0]
        judgement = replace(
            judgement, failure=Failure(f"{tap} could not be judged: a tap that it needs is missing", tap)
        )
    return judgement.clause(name)


def reference_run(reference: TapSource) -> Run:
    return Run(reference, LLAMA_CPP, spans=False, is_reference=True)


def held_to_set(spec: Spec, forced: TapSource, reference: TapSource) -> VersusReference:
    return VersusReference(engine_run(spec, forced), reference_run(reference), forced=True)


def decode_is_within_its_bound(spec: Spec, judged: Sequence[tuple[TapSource, Judgement]]) -> Clause:
    """Each tap's relative L2 error over all its decode rows.

    A tap that is one value wide can cancel to nearly nothing in a few rows, so its layers are taken together.
    """
    nodes = nodes_by_name(spec)
    scores: dict[str, Score] = {}
    worst_tap: dict[str, str] = {}
    for taps, judgement in judged:
        for (step, tap), score in judgement.by_step.items():
            if taps.steps[step].precision is None and score.rows:
                op = stem_of(tap) if nodes[tap][0].shape == (1,) else tap
                if op not in scores or score.ratio > scores[op].ratio:
                    worst_tap[op] = tap
                scores[op] = scores[op].joined(score) if op in scores else score
    errors = {op: _relative_error(score) for op, score in scores.items()}
    name, bound = DECODE_BOUND, pins.DECODE_ERROR
    if not errors:
        return Clause.judged(name, 0, "no decode step was judged")
    failure = None
    if op := next((op for op, error in errors.items() if not error <= bound), ""):
        tap, score = worst_tap[op], scores[op]
        message = (
            f"{tap} step {score.step} row {score.row}: error {errors[op]:.1e} over its decode rows, bound {bound:.0e}"
        )
        failure = Failure(message, tap, score.step, score.row, errors[op], bound)
    worst = max(errors, key=errors.__getitem__)
    return Clause.judged(name, len(errors), f"worst {worst} at {errors[worst]:.1e}; bound {bound:.0e}", failure)


def _relative_error(score: Score) -> float:
    if score.error_squares == 0:
        return 0.0
    return math.sqrt(score.error_squares / score.value_squares) if score.value_squares else math.inf
