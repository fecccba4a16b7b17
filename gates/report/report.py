"""The verdict of one run of `gate` or `compare`."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from tapgate.gates.report.text import plain
from tapgate.gates.verdict import Clause, Failure, GateResult
from tapgate.model.device import Device


@dataclass
class Report:
    """Every gate's result, the device that ran them, and what they were run on."""

    device: Device
    results: list[GateResult]
    provenance: dict[str, Any] = field(default_factory=dict)

    @property
    def verdict(self) -> Literal["pass", "fail"]:
        """No clause failed, and at least one ran. A gate none of whose clauses applies decides nothing."""
        return "pass" if self.count("pass") and not self.count("fail") else "fail"

    @property
    def clauses(self) -> list[Clause]:
        return [clause for result in self.results for clause in result.clauses]

    @property
    def first_failure(self) -> Failure | None:
        failure = next((result.first_failure for result in self.results if result.first_failure), None)
        return failure or (None if self.count("pass") else Failure("no clause ran"))

    def count(self, verdict: str) -> int:
        return sum(clause.verdict == verdict for clause in self.clauses)

    def document(self) -> dict[str, Any]:
        """The report as `--json` prints it."""
        failure = self.first_failure
        return plain(
            {
                "verdict": self.verdict,
                "device": self.device.name,
                "device_description": self.device.description,
                "first_failure": asdict(failure) if failure else None,
                "clauses": [{"gate": r.gate, **asdict(clause)} for r in self.results for clause in r.clauses],
                "gates": {r.gate: {"notices": r.notices, "data": r.data} for r in self.results},
                "provenance": self.provenance,
            }
        )
