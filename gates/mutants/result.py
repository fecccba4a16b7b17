"""How a mutant fared, from the clauses that its run gave."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tapgate.gates.mutants.mutant import Mutant
from tapgate.gates.verdict import Clause, Failure


@dataclass(frozen=True)
class MutantResult:
    """How one mutant fared."""

    mutant: Mutant
    status: str  # caught, survived, misplaced, unnamed or not_run
    account: str
    found: str | None = None  # the tap or clause that failed
    failure: Failure | None = None

    @property
    def margin(self) -> float | None:
        """The fault's error over its band. An exact check has none."""
        if self.failure is None or self.failure.error is None or not self.failure.band:
            return None
        return self.failure.error / self.failure.band

    def clause(self) -> Clause:
        name = self.mutant.name
        if self.status == "not_run":
            return Clause.not_run(name, self.account, needs_gpu=self.mutant.needs_card)
        if self.status != "caught":
            return Clause.judged(name, 1, self.account, Failure(f"{name} {self.account}", tap=self.found))
        margin = "" if self.margin is None else f", {self.margin:.3g} times its band"
        equivalent = f"; injected as: {self.mutant.equivalent}" if self.mutant.equivalent else ""
        return Clause.judged(name, 1, f"{self.account}{margin}{equivalent}")

    def row(self) -> dict[str, Any]:
        mutant = self.mutant
        return {
            "name": mutant.name,
            "fault": mutant.fault,
            "report": mutant.report,
            "model": mutant.model,
            "edits_a_tap": mutant.edits_a_tap,
            "expected": mutant.expected,
            "found": self.found,
            "status": self.status,
            "margin": self.margin,
            "matches": list(self.failure.matches) if self.failure else [],
            "note": mutant.equivalent if self.status == "caught" else self.account,
        }


def result_of(mutant: Mutant, clauses: Sequence[Clause]) -> MutantResult:
    failures = {clause.name: clause.failure for clause in clauses if clause.failure}
    expected = mutant.expected
    if not failures:
        return MutantResult(mutant, "survived", f"survived: nothing failed, though {expected} should have")
    if expected in failures:
        return MutantResult(mutant, "caught", f"caught by {expected}", expected, failures[expected])
    for name, failure in failures.items():
        if failure.tap != expected or mutant.step not in (None, failure.step):
            where = expected if mutant.step is None else f"{expected} of step {mutant.step}"
            return MutantResult(
                mutant, "misplaced", f"should fail at {where}, but: {failure.message}", failure.tap or name
            )
    if missed := [clause.name for clause in clauses if clause.name not in failures]:
        return MutantResult(mutant, "survived", f"survived {missed[0]}, though {expected} should have failed there too")
    if unnamed := [name for name, failure in failures.items() if mutant.named and mutant.fault not in failure.matches]:
        return MutantResult(mutant, "unnamed", f"failed at {expected}, but {unnamed[0]} did not name it", expected)
    first = next(iter(failures.values()))
    return MutantResult(mutant, "caught", f"caught at {expected} of step {first.step}", expected, first)
