"""The model is right."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tapgate.gates.judge.diagnose.signatures import FAULTS, state
from tapgate.gates.judge.diagnose.signatures.fault import ROPES, Fault, rope_of
from tapgate.gates.oracle.forward import Variant
from tapgate.gates.server.clauses.rows import RowJudge
from tapgate.gates.server.noise import Errors, Noise, sizes
from tapgate.gates.server.predictions import Predictions, Predictor
from tapgate.gates.server.queries import Row
from tapgate.gates.verdict import Clause
from tapgate.model.file import ModelFile

LOGPROBS = "logprobs_follow_the_oracle"
MARGINS = "greedy_tokens_follow_the_oracle"

THE_CHOICE = "sampling that the server adds to a greedy request, and how it verifies and rolls back drafts"
THE_MODEL = "the server's weights and RoPE settings, and whether --precision and --kv-precision describe it"
ROPE_BASES = (10_000, 100_000, 1_000_000, 10_000_000)  # the usual defaults
NAMING_CONTEXT = 48  # known faults are tried on short rows only, because each costs a run of the oracle
RIVAL = 1.5  # a second match is named if it leaves at most this multiple of the best one's error


def model_is_right(rows: Sequence[Row], predictions: Predictions, judge: RowJudge) -> list[Clause]:
    """Margins are judged even beside logprobs: a server can report the right ones and emit another token."""
    errors = Errors.of(rows, predictions.exact)
    if errors.logprobs:
        logprobs = judge.clause(LOGPROBS, Errors(errors.logprobs), "logprobs are not the oracle's", THE_MODEL)
    else:
        logprobs = Clause.not_run(LOGPROBS, "the server gave none when asked: let it return top logprobs")
    look_at = THE_CHOICE if logprobs.verdict == "pass" else THE_MODEL
    return [
        logprobs,
        judge.clause(MARGINS, Errors(margins=errors.margins), "greedy tokens are not the oracle's", look_at),
    ]


def with_known_faults(
    clauses: Sequence[Clause], rows: Sequence[Row], predictions: Predictions, noise: Noise, predictor: Predictor
) -> list[Clause]:
    matches = _matching_faults(rows, predictions, noise, predictor)
    return [replace(c, failure=replace(c.failure, matches=matches)) if c.failure else c for c in clauses]


def _matching_faults(
    rows: Sequence[Row], predictions: Predictions, noise: Noise, predictor: Predictor
) -> tuple[str, ...]:
    """The known faults with which the oracle would pass these rows, and fit them at least twice as well."""
    rows = [row for row in rows if len(row.context) <= NAMING_CONTEXT]
    titles, variants = zip(*_faulty_variants(predictor.model), strict=True)
    right = _misfit(Errors.of(rows, predictions.exact))
    left: dict[str, float] = {}
    for title, logprobs in zip(titles, predictor.logprobs(rows, variants), strict=True):
        errors = Errors.of(rows, logprobs)
        worst = noise.worst(errors)
        if worst and not worst.fails and 2 * _misfit(errors) < right:
            left[title] = min(_misfit(errors), left.get(title, np.inf))
    return tuple(title for title in sorted(left, key=left.__getitem__) if left[title] <= RIVAL * min(left.values()))


def _misfit(errors: Errors) -> float:
    return float(np.median(sizes(errors.logprobs)) if errors.logprobs else np.mean(sizes(errors.margins)))


def _faulty_variants(model: ModelFile) -> list[tuple[str, Variant]]:
    """Faults of the draft leave logprobs as they are, and those of a carried state have clauses of their own."""
    faults = [(fault.title, fault) for fault in FAULTS if fault.graph != "draft" and fault not in state.FAULTS]
    faults += [
        (f"RoPE base {base:,}, not the file's {model.spec.rope_base:,.0f}", _rope_base(base))
        for base in ROPE_BASES
        if base != model.spec.rope_base
    ]
    injected = ((title, *fault.inject(model)) for title, fault in faults)
    return [(title, Variant(stages=stages)) for title, stages, changed in injected if changed]


def _rope_base(base: float) -> Fault:
    return Fault("rope_base", ROPES, rope_of(lambda spec: replace(spec, rope_base=base)))
