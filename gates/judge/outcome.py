"""What a comparison found."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tapgate.gates import pins
from tapgate.gates.judge.pooled.statistics import Measure
from tapgate.gates.verdict import Clause, Failure, Finding


@dataclass(frozen=True)
class Score:
    """A tap's rows: the worst against its band, and totals. Errors and bands are relative to the oracle's row."""

    ratio: float  # error over band; above 1 fails
    error: float
    band: float
    step: int
    row: int
    relative: float  # the largest relative error of any row
    reach: float  # the smallest gain error that would have failed some row
    rows: int  # that were compared
    failing: int
    conclusive_rows: int  # of those, the rows on which a gross fault would have shown
    error_squares: float  # summed over the rows
    value_squares: float

    @staticmethod
    def of(step: int, first_row: int, error: np.ndarray, band: np.ndarray, norm: np.ndarray) -> "Score":
        """From each row's norms. An infinite band leaves a row out, and NaN anywhere fails it."""
        compared = band != np.inf
        with np.errstate(all="ignore"):
            ratio = np.where(error == 0, 0, error / band)
            ratio[np.isnan(ratio) | ~np.isfinite(error)] = np.inf
            scale = np.where(norm > 0, norm, 1)
            relative = np.where(compared, error / scale, 0)
            relative[np.isnan(relative)] = np.inf
            row = int(np.where(compared | (ratio > 1), ratio, -1).argmax())
            return Score(
                ratio=float(ratio[row]),
                error=float(relative[row]),
                band=float(band[row] / scale[row]),
                step=step,
                row=first_row + row,
                relative=float(relative.max()),
                reach=float(np.fmin.reduce((band + error) / norm, initial=np.inf)),
                rows=int(compared.sum()),
                failing=int((ratio > 1).sum()),
                conclusive_rows=int((band < pins.GROSS_FAULT * scale).sum()),
                error_squares=float(np.square(error[compared]).sum()),
                value_squares=float(np.square(norm[compared]).sum()),
            )

    def joined(self, other: "Score") -> "Score":
        return replace(
            other if (other.ratio, other.rows > 0) > (self.ratio, self.rows > 0) else self,
            relative=max(self.relative, other.relative),
            reach=min(self.reach, other.reach),
            rows=self.rows + other.rows,
            failing=self.failing + other.failing,
            conclusive_rows=self.conclusive_rows + other.conclusive_rows,
            error_squares=self.error_squares + other.error_squares,
            value_squares=self.value_squares + other.value_squares,
        )


@dataclass
class Judgement:
    """The scores of one comparison, its findings, and its first failure in the order of steps and then of the graph."""

    by_step: dict[tuple[int, str], Score] = field(default_factory=dict)
    scores: dict[str, Score] = field(default_factory=dict)  # over all steps, in graph order
    measures: dict[str, list[Measure]] = field(default_factory=dict)  # each tap's pooled tests
    tied: dict[str, tuple[int, int]] = field(default_factory=dict)  # for each choice: near-ties, and rows compared
    unjudged: list[str] = field(default_factory=list)  # taps that were not judged at some step, for want of inputs
    blunt: dict[str, bool] = field(default_factory=dict)  # from `coverage.blunt_taps`
    findings: list[Finding] = field(default_factory=list)
    obscured: list[str] = field(default_factory=list)  # taps that a waived fault keeps from being judged
    failure: Failure | None = None  # the first that is not waived
    suspects: list[str] = field(default_factory=list)  # untapped ops that the failing tap spans, in graph order
    fits: list[str] = field(default_factory=list)  # flags that declare a precision in which the failing tap passes
    faults_shown: set[str] = field(default_factory=set)  # ids of the known faults that would have failed
    gains_shown: dict[str, float] = field(default_factory=dict)  # for each op, the smallest gain error that would have

    @property
    def given(self) -> list[str]:
        """As version 0.1 names it."""
        return self.unjudged

    @property
    def compared(self) -> int:
        """Rows on which a wrong value could have failed."""
        return sum(score.conclusive_rows for score in self.scores.values())

    def margins(self) -> dict[str, dict[str, Any]]:
        """For each test, the tap that came nearest to its limit, and the share of the limit that it took."""
        taken = [("row band", score.ratio, tap, "") for tap, score in self.scores.items()]
        taken += [
            (m.test, m.ratio, tap, m.where or m.subject) for tap, measures in self.measures.items() for m in measures
        ]
        taken.sort(key=lambda entry: entry[1])
        return {test: {"share": share, "tap": tap, "where": where} for test, share, tap, where in taken}

    def clause(self, name: str) -> Clause:
        steps = len({step for step, _ in self.by_step})
        detail = f"{count(len(self.scores), 'tap')} in {count(steps, 'step')}"
        is_waived = self.findings and not self.failure
        detail += f"; {count(len(self.findings), 'fault')} waived" if is_waived else ""
        margins = {} if is_waived else self.margins()
        if worst := margins.pop("row band", None):
            detail += f"; worst {worst['tap']} at {worst['share']:.2f} of its band"
        if margins:
            test, worst = max(margins.items(), key=lambda item: item[1]["share"])
            place = worst["tap"] + f", {worst['where']}," * bool(worst["where"])
            detail += f"; pooled, the {test} of {place} at {worst['share']:.2f} of its limit"
        if ties := sum(ties for ties, _ in self.tied.values()):
            detail += f"; {count(ties, 'near-tie')}"
        return Clause.judged(name, self.compared, detail, self.failure, self.findings)

    def heat(self) -> list[dict[str, Any]]:
        """Each tap's worst row or, where only a pooled test fails, that test."""
        cells = []
        for tap, score in self.scores.items():
            cell = {"tap": tap} | {name: getattr(score, name) for name in ("ratio", "error", "band", "step", "row")}
            worst = max(self.measures.get(tap, ()), key=lambda measure: measure.ratio, default=None)
            if worst and score.ratio <= 1 < worst.ratio:
                cell |= {"ratio": worst.ratio, "error": worst.size, "band": worst.limit, "step": worst.step}
                cell |= {"row": None, "test": worst.test}
            cells += [cell] * bool(score.rows)
        return cells

    def ties(self) -> list[dict[str, Any]]:
        return [{"tap": tap, "rows": rows, "ties": ties} for tap, (ties, rows) in self.tied.items()]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
