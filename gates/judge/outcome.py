"""What a comparison found."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tapgate.gates.verdict import Clause, Failure


@dataclass(frozen=True)
class Score:
    """A tap's rows: the worst against its band, and totals. Errors and bands are relative to the oracle's row."""

    ratio: float  # error over band; above 1 fails
    error: float
    band: float
    step: int
    row: int
    relative: float  # the largest relative error of any row
    rows: int  # that were compared
    failing: int
    conclusive_rows: int  # of those, the rows whose band is smaller than the row itself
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
                rows=int(compared.sum()),
                failing=int((ratio > 1).sum()),
                conclusive_rows=int((band < scale).sum()),
                error_squares=float(np.square(error[compared]).sum()),
                value_squares=float(np.square(norm[compared]).sum()),
            )

    def joined(self, other: "Score") -> "Score":
        return replace(
            other if (other.ratio, other.rows > 0) > (self.ratio, self.rows > 0) else self,
            relative=max(self.relative, other.relative),
            rows=self.rows + other.rows,
            failing=self.failing + other.failing,
            conclusive_rows=self.conclusive_rows + other.conclusive_rows,
            error_squares=self.error_squares + other.error_squares,
            value_squares=self.value_squares + other.value_squares,
        )


@dataclass
class Judgement:
    """The scores of one comparison, and its first failure in the order of steps and then of the graph."""

    by_step: dict[tuple[int, str], Score] = field(default_factory=dict)
    scores: dict[str, Score] = field(default_factory=dict)  # over all steps, in graph order
    tied: dict[str, tuple[int, int]] = field(default_factory=dict)  # for each choice: near-ties, and rows compared
    given: list[str] = field(default_factory=list)  # taps that were not judged at some step, for want of inputs
    failure: Failure | None = None
    suspects: list[str] = field(default_factory=list)  # untapped ops that the failing tap spans, in graph order
    advice: str | None = None  # how far the fault was narrowed, and what to tap next

    @property
    def compared(self) -> int:
        """Rows on which a wrong value could have failed."""
        return sum(score.conclusive_rows for score in self.scores.values())

    def clause(self, name: str) -> Clause:
        steps = len({step for step, _ in self.by_step})
        detail = f"{count(len(self.scores), 'tap')} in {count(steps, 'step')}"
        if self.scores:
            tap, worst = max(self.scores.items(), key=lambda item: item[1].ratio)
            detail += f"; worst {tap} at {worst.ratio:.2f} of its band"
        if ties := sum(ties for ties, _ in self.tied.values()):
            detail += f"; {count(ties, 'near-tie')}"
        return Clause.judged(name, self.compared, detail, self.failure)

    def heat(self) -> list[dict[str, Any]]:
        fields = ("ratio", "error", "band", "step", "row")
        return [{"tap": tap} | {name: getattr(s, name) for name in fields} for tap, s in self.scores.items() if s.rows]

    def ties(self) -> list[dict[str, Any]]:
        return [{"tap": tap, "rows": rows, "ties": ties} for tap, (ties, rows) in self.tied.items()]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
