"""The verdict of one run of `gate` or `compare`."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from tapgate.gates.report.text import plain
from tapgate.gates.verdict import Clause, Failure, Finding, GateResult
from tapgate.model.device import Device
from tapgate.model.errors import TapgateError


@dataclass
class Report:
    """Every gate's result, the device that ran them, and what they were run on."""

    device: Device
    results: list[GateResult]
    provenance: dict[str, Any] = field(default_factory=dict)
    refusal: TapgateError | None = None  # of the last gate, which sets the exit code

    @property
    def verdict(self) -> Literal["pass", "fail", "inconclusive"]:
        """A pass needs a clause that ran, and none that failed."""
        if self.error:
            return "inconclusive"
        return "pass" if self.count("pass") and not self.count("fail") else "fail"

    @property
    def error(self) -> str | None:
        """Why the run is inconclusive. A failure is a conclusion."""
        return None if self.count("fail") else next((result.error for result in self.results if result.error), None)

    @property
    def exit_code(self) -> int:
        return self.refusal.exit_code if self.refusal else {"pass": 0, "fail": 1, "inconclusive": 2}[self.verdict]

    @property
    def findings(self) -> list[Finding]:
        return [finding for result in self.results for finding in result.findings]

    @property
    def clauses(self) -> list[Clause]:
        return [clause for result in self.results for clause in result.clauses]

    @property
    def first_failure(self) -> Failure | None:
        failure = next((result.first_failure for result in self.results if result.first_failure), None)
        return failure or (None if self.count("pass") or self.error else Failure("no clause ran"))

    def count(self, verdict: str) -> int:
        return sum(clause.verdict == verdict for clause in self.clauses)

    def document(self) -> dict[str, Any]:
        """The report as `--json` prints it."""
        failure, error = self.first_failure, self.refusal or self.error
        return plain(
            {
                "verdict": self.verdict,
                **({"error": str(error), "exit_code": self.exit_code} if error else {}),
                "device": self.device.name,
                "device_description": self.device.description,
                "first_failure": asdict(failure) if failure else None,
                "findings": [{"gate": r.gate, **asdict(finding)} for r in self.results for finding in r.findings],
                "clauses": [
                    {"gate": r.gate, **_without_findings(clause)} for r in self.results for clause in r.clauses
                ],
                "gates": {r.gate: {"notices": r.notices, "data": r.data} for r in self.results},
                "provenance": self.provenance,
            }
        )


def _without_findings(clause: Clause) -> dict[str, Any]:
    return {key: value for key, value in asdict(clause).items() if key != "findings"}
