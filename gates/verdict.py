"""What a gate returns."""

from collections.abc import Sequence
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
class Finding:
    """One independent fault, with every layer in which it shows."""

    message: str  # the whole line, without the leading "FAIL"
    tap: str | None  # the first tap or tensor at which it shows
    test: str  # the test that found it
    size: float | None = None  # in that test's unit, such as a relative error
    layers: tuple[int, ...] = ()
    matches: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()  # what to look at or to try next
    waived_by: str | None = None  # the pattern under which it is reported, and fails nothing

    @property
    def label(self) -> str:
        return "FAIL" if self.waived_by is None else "WAIVED"

    def details(self) -> list[str]:
        """The lines that follow the message in every report."""
        lines = [f"matches: {match}" for match in self.matches if match not in self.message]
        if len(self.layers) > 1:
            lines.append(f"in layers {', '.join(map(str, self.layers))}")
        if self.waived_by is not None:
            lines.append(f"waived by {self.waived_by!r}")
        return [*lines, *self.advice]

    def lines(self) -> list[str]:
        return [f"{self.label} {self.message}", *self.details()]


@dataclass(frozen=True)
class Clause:
    """One claim and its verdict. `detail` says what was compared, or why the clause did not run."""

    name: str
    verdict: Verdict
    detail: str
    failure: Failure | None = None
    needs_card: bool = False  # not run only for want of a GPU, or of memory on this machine
    findings: tuple[Finding, ...] = ()  # every fault, where the clause can tell several apart

    @staticmethod
    def judged(
        name: str, compared: int, detail: str, failure: Failure | None = None, findings: Sequence[Finding] = ()
    ) -> "Clause":
        """A clause that ran. One that compared nothing fails."""
        if failure is None and compared == 0:
            failure = Failure(f"{name} compared nothing")
        return Clause(name, "fail" if failure else "pass", detail, failure, findings=tuple(findings))

    @staticmethod
    def not_run(name: str, reason: str, *, needs_gpu: bool = False, needs_card: bool = False) -> "Clause":
        """`needs_card` is the first release's name for `needs_gpu`."""
        return Clause(name, "not_run", reason, needs_card=needs_gpu or needs_card)

    @property
    def all_findings(self) -> tuple[Finding, ...]:
        """Its findings. A failure that none of them accounts for counts as one."""
        if self.failure is None or any(finding.waived_by is None for finding in self.findings):
            return self.findings
        failure = self.failure
        return (Finding(failure.message, failure.tap, self.name, failure.error, (), failure.matches), *self.findings)


@dataclass
class GateResult:
    """One gate's clauses, with lines for the reader and JSON-ready data for the reports."""

    gate: str
    clauses: list[Clause]
    notices: list[str] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)
    error: str | None = None  # why the run proves too little to pass, though nothing failed

    @property
    def passed(self) -> bool:
        """No clause failed, at least one ran, and the run was conclusive."""
        verdicts = {clause.verdict for clause in self.clauses}
        return "pass" in verdicts and "fail" not in verdicts and self.error is None

    @property
    def first_failure(self) -> Failure | None:
        return next((clause.failure for clause in self.clauses if clause.failure), None)

    @property
    def findings(self) -> list[Finding]:
        """Of every clause. Where two clauses find the same fault at the same tap, the first speaks for both."""
        found: list[Finding] = []
        for clause in self.clauses:
            seen = {(finding.tap, finding.matches) for finding in found if finding.tap}
            found += [finding for finding in clause.all_findings if (finding.tap, finding.matches) not in seen]
        return found
