"""The mutants gate: each planted fault must fail where it is expected to, while the clean engine passes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tapgate.gates.mutants.catalogue import MUTANTS
from tapgate.gates.mutants.models import MODELS, embedded
from tapgate.gates.mutants.mutant import Mutant, Trial
from tapgate.gates.request import Request
from tapgate.gates.verdict import Clause, Failure, GateResult


@dataclass(frozen=True)
class Outcome:
    """How one mutant fared."""

    mutant: Mutant
    status: str  # caught, survived, misplaced or not_run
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
            return Clause.not_run(name, self.account, needs_card=True)
        if self.status != "caught":
            return Clause.judged(name, 1, self.account, Failure(f"{name} {self.account}", tap=self.found))
        margin = "" if self.margin is None else f", {self.margin:.3g} times its band"
        equivalent = f"; planted as: {self.mutant.equivalent}" if self.mutant.equivalent else ""
        return Clause.judged(name, 1, f"{self.account}{margin}{equivalent}")

    def row(self) -> dict[str, Any]:
        mutant = self.mutant
        return {
            "name": mutant.name,
            "fault": mutant.fault,
            "report": mutant.report,
            "model": mutant.model,
            "expected": mutant.expected,
            "found": self.found,
            "status": self.status,
            "margin": self.margin,
            "matches": list(self.failure.matches) if self.failure else [],
            "note": mutant.equivalent if self.status == "caught" else self.account,
        }


def run(request: Request) -> GateResult:
    return try_mutants(request, MUTANTS)


def try_mutants(request: Request, mutants: Sequence[Mutant]) -> GateResult:
    """Run each trial clean once, then with each of its faults planted."""
    clean: dict[tuple[Trial, str], Sequence[Clause]] = {}
    outcomes = []
    for count, mutant in enumerate(mutants, 1):
        if mutant.needs_card and not request.device.is_gpu:
            outcomes.append(Outcome(mutant, "not_run", "the fault needs a GPU"))
            continue
        request.progress(f"mutants: {count} of {len(mutants)}, {mutant.name}")
        subject = Request(MODELS[mutant.model](), request.device)
        if (mutant.trial, mutant.model) not in clean:
            clean[mutant.trial, mutant.model] = mutant.trial(subject)
        outcomes.append(_try(mutant, subject))
    clauses = [clean_engine_passes(list(clean.values())), *(outcome.clause() for outcome in outcomes)]
    result = GateResult("mutants", clauses, data={"mutants": [outcome.row() for outcome in outcomes]})
    if request.model.identity() != embedded().identity():
        result.notices.append("each mutant runs on the model that it names, never on the one given with -m")
    return result


def clean_engine_passes(trials: Sequence[Sequence[Clause]]) -> Clause:
    clauses = [clause for trial in trials for clause in trial]
    failure = next((clause.failure for clause in clauses if clause.failure), None)
    if failure:
        failure = replace(failure, message=f"with no fault planted: {failure.message}")
    passed = sum(clause.verdict == "pass" for clause in clauses)
    return Clause.judged("clean_engine_passes", passed, f"{passed} clauses of {len(trials)} trials", failure)


def _try(mutant: Mutant, request: Request) -> Outcome:
    try:
        with mutant.plant():
            clauses = mutant.trial(request)
    except Exception as error:  # one fault that breaks the engine must not hide how the others fare
        return Outcome(mutant, "survived", f"raised {type(error).__name__} before any verdict: {error}")
    failures = {clause.name: clause.failure for clause in clauses if clause.failure}
    expected = mutant.expected
    if not failures:
        return Outcome(mutant, "survived", f"survived: nothing failed, though {expected} should have")
    if expected in failures:
        return Outcome(mutant, "caught", f"caught by {expected}", expected, failures[expected])
    for name, failure in failures.items():
        if failure.tap != expected or mutant.step not in (None, failure.step):
            where = expected if mutant.step is None else f"{expected} of step {mutant.step}"
            return Outcome(mutant, "misplaced", f"should fail at {where}, but: {failure.message}", failure.tap or name)
    if missed := [clause.name for clause in clauses if clause.name not in failures]:
        return Outcome(mutant, "survived", f"survived {missed[0]}, though {expected} should have failed there too")
    first = next(iter(failures.values()))
    return Outcome(mutant, "caught", f"caught at {expected} of step {first.step}", expected, first)
