"""The blind edits, and what becomes of each kind."""

import ast
import os
import time
from contextlib import closing
from unittest import mock

import pytest
import torch

from tapgate.gates.mutants.kernel_edit import source_of
from tapgate.gates.mutants.models import AWKWARD
from tapgate.gates.taps.suite import EXACT
from tapgate.model.memory.available import OutOfMemory
from tapgate.tools.dev import blind_checks, blind_edits
from tapgate.tools.dev.blind_checks import CleanResults, Models
from tapgate.tools.dev.kernel_edits import Edit, edits

EDITS = edits(["Q4_K"], on_gpu=True, seed=0)


def test_edits_are_seeded_and_of_every_kind():
    assert edits(["Q4_K"], True, 0) == EDITS != edits(["Q4_K"], True, 1)
    assert {edit.kind for edit in EDITS} == {"bound", "mask", "operator", "constant", "cast"}
    functions = {edit.function for edit in EDITS}
    assert {"decode_q4_k", "affine", "row_products", "accept_kernel"} <= functions
    assert not functions & {"decode_q6_k", "prefetch"}


def loop_control(source):
    loops = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.While)]
    return [(ast.unparse(loop.test), ast.unparse(loop.body[-1])) for loop in loops]


def test_no_edit_touches_what_ends_a_loop():
    looping = [edit for edit in EDITS if "    while " in edit.source]
    assert len({edit.function for edit in looping}) == 7
    clean = {name: loop_control(source_of(name)) for name in {edit.function for edit in looping}}
    assert all(loop_control(edit.source) == clean[edit.function] for edit in looping)
    assert not {edit.function for edit in EDITS} & {"_sweep", "make_key"}  # the bisection ends by what these return


@pytest.fixture(scope="module")
def clean(narrow, device):
    """One part of the taps gate stands for them all."""
    models, part = Models(device, narrow.path, narrow.path), (AWKWARD, EXACT)
    return models, CleanResults({part: blind_checks.run_part(models, part)}, blind_checks.witness(models))


@pytest.mark.parametrize(
    ("function", "old", "new", "status", "detail"),
    [
        ("inverse_rms", "1.0 / COUNT", "2.0 / COUNT", "caught", "attn_norm-0 step 0"),
        ("inverse_rms", "tl.sqrt(", "tl.arange(0, 3) + tl.sqrt(", "invalid", "power of 2"),
        ("sigmoid", "87.0", "86.0", "unchanged", ""),
        ("gumbel", "+ 0.5)", "* 0.0 + 9.0)", "survived", "on the third model"),
    ],
)
def test_an_edit_gets_its_status(clean, monkeypatch, function, old, new, status, detail):
    models, results = clean
    monkeypatch.setattr(blind_checks, "parts_for", lambda edit: [] if function == "gumbel" else list(results.parts))
    edit = Edit(function, "", "constant", old, new, source_of(function).replace(old, new))
    found = blind_checks.try_edit(models, results, edit)
    assert found[0] == status and detail in found[1]


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "crashed"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), "out of memory"),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB"), "out of memory"),
        (OutOfMemory("the run outgrew the GPU's free memory"), "out of memory"),
    ],
)
def test_a_want_of_memory_is_no_catch(monkeypatch, error, status):
    monkeypatch.setattr(blind_checks, "run_part", mock.Mock(side_effect=error))
    edit = Edit("sigmoid", "", "constant", "", "", source_of("sigmoid"))
    assert blind_checks.try_edit(None, mock.MagicMock(), edit)[0] == status


def test_a_process_lasts_from_call_to_call_and_is_replaced_after_a_hang_or_a_crash(device):
    with closing(blind_edits.Process(device)) as process:
        first = process.call(300, os.getpid)
        assert process.call(300, os.getpid) == first
        with pytest.raises(TimeoutError):
            process.call(0.01, time.sleep, 300)
        process.close()
        assert process.call(300, os.getpid) != first
        with pytest.raises(EOFError):
            process.call(300, os._exit, 1)


def test_the_rate_counts_only_edits_that_change_a_result():
    statuses = ["caught"] * 5 + ["crashed", "invalid", "unchanged", "survived", "timed out", "out of memory"]
    about = {"where": "a.py:1", "function": "f", "old": "1", "new": "2", "detail": ""}
    lines = blind_edits.summary([about | {"number": n, "status": status} for n, status in enumerate(statuses)])
    assert "survived 8: a.py:1 in f: 1  ->  2" in lines
    assert "crashed 5: a.py:1 in f: 1  ->  2" in lines
    assert lines[-1] == "caught 6 of the 9 that change a result (66.7%)"
