from mutant_coverage import without_a_mutant

from tapgate.gates.mutants.catalogue.sampling import MUTANTS
from tapgate.gates.request import Request
from tapgate.gates.sampling import gate


def test_a_file_with_no_draft_passes_and_the_gate_says_what_did_not_run(draftless, device):
    result = gate.run(Request(draftless, device))
    assert result.passed
    assert not without_a_mutant(result)
    skipped = [clause for clause in result.clauses if clause.verdict == "not_run"]
    assert len(skipped) == 3 and all(draftless.no_draft_reason in clause.detail for clause in skipped)


def test_an_injected_fault_fails_its_clause(narrow, device):
    (mutant,) = [mutant for mutant in MUTANTS if mutant.name == "rejected_tokens_stay_in_history"]
    with mutant.plant():
        clauses = mutant.trial(Request(narrow, device))
    assert mutant.expected in [clause.name for clause in clauses if clause.verdict == "fail"]
