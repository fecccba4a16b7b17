from tapgate.gates.mutants.catalogue.sampling import MUTANTS
from tapgate.gates.request import Request


def test_an_injected_fault_fails_its_clause(narrow, device):
    (mutant,) = [mutant for mutant in MUTANTS if mutant.name == "rejected_tokens_stay_in_history"]
    with mutant.plant():
        clauses = mutant.trial(Request(narrow, device))
    assert mutant.expected in [clause.name for clause in clauses if clause.verdict == "fail"]
