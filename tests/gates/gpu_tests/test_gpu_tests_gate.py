"""The gate runs real pytest on a folder of small tests. The GPU is a stand-in."""

from types import SimpleNamespace

import pytest
import torch

from tapgate.gates.gpu_tests import gate
from tapgate.gates.request import Request
from tapgate.model.device import Device
from tapgate.model.errors import BadInput
from tapgate.tools.evidence.reach import gates_reached

MARKER = "needs_gpu"  # written out below, it would make the gate take this file for a GPU test
TESTS = f"""
import pytest
pytestmark = pytest.mark.{MARKER}

@pytest.mark.parametrize("kind", ["Q8_0", "IQ3_S"])
def test_decoder(kind):
    assert kind != "IQ3_S", "wrong table"

def test_norm():
    pass

def test_sanitizer():
    pytest.skip("no sanitizer")
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(gate, "TESTS", tmp_path / "tests")
    monkeypatch.setattr(gate, "MAX_PROCESSES", 1)
    monkeypatch.setattr(Device, "release", lambda self: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda name: SimpleNamespace(uuid="0"))

    def run(source, device="cuda:0"):
        if source:
            (tmp_path / "tests/kernels").mkdir(parents=True)
            (tmp_path / "tests/kernels/test_kernels.py").write_text(source)
        return {clause.name: clause for clause in gate.run(Request(None, Device(device, "Stand-in"))).clauses}

    return run


def test_each_test_function_is_a_clause(run):
    clauses = run(TESTS)
    verdicts = {name: clause.verdict for name, clause in clauses.items()}
    assert verdicts == {"decoder": "fail", "norm": "pass", "sanitizer": "not_run"}
    assert "test_decoder[IQ3_S]: AssertionError: wrong table" in clauses["decoder"].failure.message
    assert clauses["sanitizer"].needs_card  # so a record with a skipped test is no evidence


@pytest.mark.parametrize("source", ["import no_such_package", "def test_unmarked(): pass"])
def test_running_no_test_fails(run, source):
    assert [clause.verdict for clause in run(source).values()] == ["fail"]


def test_cpu_is_no_evidence(run):
    (clause,) = run(TESTS, "cpu").values()
    assert (clause.verdict, clause.needs_card) == ("not_run", True)


def test_wheel_is_refused(run):
    with pytest.raises(BadInput, match="installed from a wheel"):
        run(None)


def test_a_test_file_needs_a_record_exactly_if_the_gate_runs_it():
    root = gate.TESTS.parent
    files = sorted(gate.TESTS.rglob("test_*.py"))
    covered = [file for file in files if "gpu-tests" in gates_reached(file.relative_to(root).as_posix())]
    assert covered == gate.files_to_run()
