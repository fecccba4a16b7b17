"""What a gate returns."""

from dataclasses import dataclass, field
from typing import Any, Literal

Verdict = Literal["pass", "fail", "not_run"]


@dataclass(frozen=True)
class Failure:
    """What failed, where, by how much, and what to look at."""

    message: str  # the whole line, without the leading "FAIL"
    tap: str | None = None
    step: int | None = None
    row: int | None = None
    error: float | None = None
    band: float | None = None
    matches: tuple[str, ...] = ()  # known faults that would give this tap from the same inputs


@dataclass(frozen=True)
class Clause:
    """One claim and its verdict. `detail` says what was compared, or why the clause did not run."""

    name: str
    verdict: Verdict
    detail: str
    failure: Failure | None = None
    needs_card: bool = False  # not run only for want of a GPU, or of room on this machine

    @staticmethod
    def judged(name: str, compared: int, detail: str, failure: Failure | None = None) -> "Clause":
        """A clause that ran. One that compared nothing fails."""
        if failure is None and compared == 0:
            failure = Failure(f"{name} compared nothing")
        return Clause(name, "fail" if failure else "pass", detail, failure)

    @staticmethod
    def not_run(name: str, reason: str, *, needs_card: bool = False) -> "Clause":
        return Clause(name, "not_run", reason, needs_card=needs_card)


@dataclass
class GateResult:
    """One gate's clauses, with lines for the reader and JSON-ready data for the reports."""

    gate: str
    clauses: list[Clause]
    notices: list[str] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        """No clause failed, and at least one ran."""
        verdicts = {clause.verdict for clause in self.clauses}
        return "pass" in verdicts and "fail" not in verdicts

    @property
    def first_failure(self) -> Failure | None:
        return next((clause.failure for clause in self.clauses if clause.failure), None)
