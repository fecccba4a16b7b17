import pytest
from mutant_coverage import without_a_mutant

from tapgate.gates.request import Request
from tapgate.gates.sampling import gate as sampling
from tapgate.gates.schedule import gate as schedule


@pytest.mark.parametrize(("gate", "not_run"), [(schedule, 6), (sampling, 3)], ids=["schedule", "sampling"])
def test_a_file_with_no_draft_passes_and_the_gate_says_what_did_not_run(draftless, device, gate, not_run):
    result = gate.run(Request(draftless, device))
    assert result.passed
    assert not without_a_mutant(result)
    skipped = [clause for clause in result.clauses if clause.verdict == "not_run"]
    assert len(skipped) == not_run and all(draftless.no_draft_reason in clause.detail for clause in skipped)
