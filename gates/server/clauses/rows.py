"""Turning the errors of some rows into a clause."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from tapgate.gates.server.noise import Errors, Noise, sizes
from tapgate.gates.server.queries import Row, ServerCompletion
from tapgate.gates.verdict import Clause, Failure


def rows_of(completions: Iterable[ServerCompletion]) -> list[Row]:
    return [row for completion in completions for row in completion.rows()]


class RowJudge:
    """Gives clauses, and keeps their figures for the report."""

    def __init__(self, noise: Noise) -> None:
        self.noise = noise
        self.figures: dict[str, dict[str, Any]] = {}

    def clause(self, name: str, errors: Errors, subject: str, look_at: str) -> Clause:
        worst, sensitivity = self.noise.worst(errors), self.noise.sensitivity(errors)
        if worst is None:
            return Clause.not_run(name, "the server gave too few rows that could be judged: raise --rounds")
        median = float(np.median(sizes(errors.logprobs))) if errors.logprobs else None
        self.figures[name] = {
            "logprob_rows": len(errors.logprobs),
            "margin_rows": len(errors.margins),
            "median_error": median,
            "share_of_band": worst.ratio,
            "sensitivity": sensitivity,
        }
        detail = _counted(errors, median)
        if worst.fails:
            typical = f" (median {median:.2g}, imitated {self.noise.logprobs.typical:.2g})" if median else ""
            failure = Failure(f"{subject}: {worst}{typical}; look at {look_at}", error=worst.error, band=worst.band)
            return Clause.judged(name, worst.rows, detail, failure)
        if sensitivity is None:
            return Clause.not_run(name, f"{detail}: too few to show even a gross fault; raise --rounds")
        return Clause.judged(name, worst.rows, f"{detail}; would catch a logit error of {sensitivity:g}")


def _counted(errors: Errors, median: float | None) -> str:
    parts = []
    if errors.logprobs:
        parts.append(f"{len(errors.logprobs)} rows of logprobs, median error {median:.2g}")
    if errors.margins:
        parts.append(f"{np.count_nonzero(sizes(errors.margins))} of {len(errors.margins)} tokens not the oracle's best")
    return "; ".join(parts)
