"""The tests marked `needs_gpu`, as a gate, so that a record can speak for them.

They reach what the other gates' models do not, such as every weight type's decoder.
"""

import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

from tapgate.gates.request import Request
from tapgate.gates.verdict import Clause, Failure, GateResult
from tapgate.model.errors import BadInput

TESTS = Path(__file__).resolve().parents[2] / "tests"
MAX_PROCESSES = 8  # each holds a CUDA context


def files_to_run() -> list[Path]:
    """Only these are imported, so the gate needs none of the packages that other tests do."""
    return [
        path
        for path in sorted(TESTS.rglob("test_*.py"))
        if path.is_relative_to(TESTS / "kernels") or b"mark.needs_gpu" in path.read_bytes()
    ]


def _clause(name: str, cases: list[ElementTree.Element]) -> Clause:
    """One test function's verdict, over all its parameters."""
    for case in cases:
        for problem in [*case.iter("failure"), *case.iter("error")]:
            return Clause.judged(name, len(cases), "failed", Failure(f"{case.get('name')}: {problem.get('message')}"))
    if skips := [skip for case in cases for skip in case.iter("skipped")]:
        return Clause.not_run(name, f"skipped: {skips[0].get('message')}", needs_gpu=True)
    return Clause.judged(name, len(cases), f"{len(cases)} passed")


def _clauses(junit: Path) -> list[Clause]:
    by_function = defaultdict(list)
    for case in ElementTree.parse(junit).iter("testcase"):
        by_function[case.get("name", "").partition("[")[0].removeprefix("test_")].append(case)
    return [_clause(name, cases) for name, cases in sorted(by_function.items())]


def run(request: Request) -> GateResult:
    if not (TESTS / "kernels").is_dir():
        raise BadInput("gpu-tests runs the tests of a checkout, and this tapgate is installed from a wheel")
    if not request.device.is_gpu:
        return GateResult("gpu-tests", [Clause.not_run("tests_pass", "needs a GPU", needs_gpu=True)])
    import torch

    request.device.release()
    request.progress("running the tests that need a GPU")
    gpu = f"GPU-{torch.cuda.get_device_properties(request.device.name).uuid}"
    with tempfile.TemporaryDirectory() as folder:
        junit = Path(folder, "junit.xml")
        flags = ["-m", "needs_gpu", "-n", "logical", f"--maxprocesses={MAX_PROCESSES}", f"--junitxml={junit}"]
        # This process holds the GPU's lock, so the tests get locks of their own.
        env = os.environ | {"CUDA_VISIBLE_DEVICES": gpu, "TAPGATE_LOCK_DIR": folder, "PYTEST_ADDOPTS": ""}
        command = [sys.executable, "-P", "-m", "pytest", "-q", *flags, *map(str, files_to_run())]
        done = subprocess.run(command, cwd=TESTS.parent, env=env, stdout=sys.stderr)
        clauses = _clauses(junit) if junit.exists() else []
    if done.returncode and not any(clause.failure for clause in clauses):
        clauses.append(Clause.judged("tests_pass", 1, "failed", Failure(f"pytest exited with {done.returncode}")))
    return GateResult("gpu-tests", clauses)
