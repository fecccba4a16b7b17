"""Which of a gate's clauses no catalogued fault is seen to fail."""

from tapgate.gates.mutants.catalogue import MUTANTS

COVERED = {mutant.expected for mutant in MUTANTS} | {getattr(mutant.trial, "clause", None) for mutant in MUTANTS}


def without_a_mutant(result):
    return [clause.name for clause in result.clauses if clause.name not in COVERED]
