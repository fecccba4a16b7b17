"""The mutants gate's own rules. `tapgate gate mutants` runs every mutant; these tests run a few."""

import contextlib
import multiprocessing
import os
import re
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import triton.language as tl

from tapgate.gates.mutants import gate
from tapgate.gates.mutants.catalogue import AT_TAPS, MUTANTS
from tapgate.gates.mutants.gate import try_mutants
from tapgate.gates.mutants.gate_parts import TRUNK
from tapgate.gates.mutants.kernel_edit import kernel_functions, kernel_modules
from tapgate.gates.mutants.models import AWKWARD, MODELS, embedded, request_for
from tapgate.gates.mutants.mutant import Mutant
from tapgate.gates.mutants.plants import swapping
from tapgate.gates.mutants.result import result_of
from tapgate.gates.mutants.tap_sensitivity import op_of
from tapgate.gates.request import Request
from tapgate.gates.taps.required import engine_taps
from tapgate.gates.verdict import Clause, Failure
from tapgate.kernels.formats.registry import FORMATS
from tapgate.model.arch.qwen35 import draft_shapes, layer_shapes
from tapgate.model.device import INTERPRETER
from tapgate.model.errors import BadInput

BY_NAME = {mutant.name: mutant for mutant in MUTANTS}


def scripted(faulty, clean=(None, None), **options):
    """A mutant whose trial's two clauses fail as given."""
    active = []

    @contextlib.contextmanager
    def inject():
        active.append(True)
        yield

    def trial(request):
        failures = faulty() if active else clean
        return [Clause.judged(name, 1, "", failure) for name, failure in zip("ab", failures, strict=True)]

    return Mutant("fault", "a fault", options.pop("expected", "z-0"), inject, trial, **options)


AT_Z = Failure("z-0 is off", "z-0", step=1, error=3e-3, band=1e-6)
NAMED = replace(AT_Z, matches=("a fault",))
ELSEWHERE = replace(AT_Z, tap="beta-0")


@pytest.mark.parametrize(
    ("mutant", "status"),
    [
        (scripted(lambda: (AT_Z, AT_Z)), "caught"),
        (scripted(lambda: (None, ELSEWHERE), expected="b"), "caught"),
        (scripted(lambda: (None, None)), "survived"),
        (scripted(lambda: (AT_Z, None)), "survived"),
        (scripted(lambda: 1 / 0), "survived"),
        (scripted(lambda: (AT_Z, ELSEWHERE)), "misplaced"),
        (scripted(lambda: (AT_Z, AT_Z), step=2), "misplaced"),
        (scripted(lambda: (AT_Z, None), expected="b"), "misplaced"),
        (scripted(lambda: (NAMED, NAMED), named=True), "caught"),
        (scripted(lambda: (NAMED, AT_Z), named=True), "unnamed"),
        (scripted(lambda: (AT_Z, AT_Z), model=AWKWARD), "not_run"),
        (scripted(lambda: (AT_Z, AT_Z), needs_card=True), "not_run"),
    ],
)
def test_only_a_failure_in_the_expected_place_is_a_catch(mutant, status):
    result = try_mutants(Request(embedded(), INTERPRETER), [mutant])
    (row,) = result.data["mutants"]
    assert row["status"] == status
    assert result.passed == (status == "caught")
    assert row["margin"] == (pytest.approx(3000) if status == "caught" else None)


def test_a_catch_does_not_count_if_the_clean_engine_fails_too():
    result = try_mutants(Request(embedded(), INTERPRETER), [scripted(lambda: (AT_Z, AT_Z), clean=(AT_Z, None))])
    assert result.first_failure.message.startswith("with no fault injected")


def test_an_error_in_one_process_ends_the_others(monkeypatch):
    def refuse(device, awkward, job):
        if job[0]:
            time.sleep(120)
        raise BadInput("the set is gone")

    monkeypatch.setattr(gate, "_run_from_catalogue", refuse)
    monkeypatch.setattr(gate.joblib, "cpu_count", lambda: 2)
    before = set(multiprocessing.active_children())
    with pytest.raises(BadInput, match="the set is gone"):
        gate.run(Request(embedded(), INTERPRETER))
    left = set(multiprocessing.active_children()) - before
    for process in left:
        process.terminate()
    assert not left


def test_every_op_of_the_engine_has_a_mutant_at_its_tap():
    spec = embedded().spec
    ops = {op_of(tap, spec) for graph in ("trunk", "draft") for tap in engine_taps(spec, graph)}
    assert {op_of(mutant.expected, MODELS[mutant.model]().spec) for mutant in AT_TAPS} == ops
    assert len(BY_NAME) == len(MUTANTS)


@pytest.mark.parametrize("name", MODELS)
def test_a_derived_model_has_the_tensors_of_its_spec(name):
    model = MODELS[name]()
    shapes = layer_shapes(model.spec) | draft_shapes(model.spec)
    assert {tensor: model.tensors[tensor].shape for tensor in shapes} == shapes


def test_the_three_faults_that_no_tolerance_on_logits_sees_are_caught_and_named(device):
    names = ("l2_norm_clamps", "state_in_bf16", "draft_fed_before_the_final_norm")
    mutants = [
        replace(BY_NAME[name], model="two layers", expected=BY_NAME[name].expected.replace("-4", "-2"))
        for name in names
    ]
    result = try_mutants(Request(embedded(), device), mutants)
    assert result.passed, result.first_failure
    assert all(row["margin"] > 5 and row["fault"] in row["matches"] for row in result.data["mutants"])


def test_every_fault_can_be_injected_and_leaves_nothing_behind():
    """An edit whose text is no longer in its kernel would raise."""

    def definitions():
        return [dict(vars(module)) for module in kernel_modules()], dict(FORMATS)

    before = definitions()
    for mutant in MUTANTS:
        with mutant.plant():
            pass
    assert definitions() == before


def test_no_two_functions_of_the_kernels_share_a_name():
    """Injections find a function by its name alone."""
    sources = "".join(Path(module.__file__).read_text() for module in kernel_modules())
    names = re.findall(r"^def (\w+)", sources, re.MULTILINE)
    assert len(set(names)) == len(names) >= len(kernel_functions())


def test_edits_of_a_tap_are_counted_apart():
    mutants = [scripted(lambda: (AT_Z, AT_Z), edits_a_tap=edits) for edits in (False, True, True)]
    (counts,) = try_mutants(Request(embedded(), INTERPRETER), mutants).notices
    assert "1 of 1 faults" in counts and "2 of 2 edits" in counts


def test_a_mutant_written_for_version_0_1_is_caught(device):
    def clamped(x, eps):
        return x * (1.0 / tl.maximum(tl.sqrt(tl.sum(x * x, axis=-1, keep_dims=True)), eps))

    plant = swapping("delta_parts:l2_normalize", clamped)
    mutant = Mutant(name="clamps", fault="", expected="q_conv_predelta-0", plant=plant, trial=TRUNK, model="dense")
    with plant():
        assert result_of(mutant, mutant.trial(request_for(mutant.model, device, None))).status == "caught"


SWAP = """
from tapgate.gates.mutants.catalogue.trunk import MUTANTS
from tapgate.kernels.deltanet import decode
from tapgate.kernels.linear import gemv
original, other = decode.delta_decode_kernel, gemv.project_kernel
keys = [original.cache_key]
for mutant in (*MUTANTS[:2], *(each for each in MUTANTS if each.name == "delta_output_in_f16")):
    with mutant.plant():
        keys.append(decode.delta_decode_kernel.cache_key)
        assert gemv.project_kernel is other
assert len(set(keys)) == 4 and decode.delta_decode_kernel is original

from tapgate.gates.mutants.kernel_edit import edit_kernel
from tapgate.kernels.formats.registry import FORMATS
clean = {kind: form.decode.cache_key for kind, form in FORMATS.items()}
with edit_kernel("_scale_and_offset", "own & 255", "own & 127")():
    assert {kind for kind, form in FORMATS.items() if form.decode.cache_key != clean[kind]} == {"Q4_K", "Q5_K"}
"""


def test_a_swapped_helper_gives_its_kernels_another_cache_key():
    """Otherwise a GPU would run the clean kernel from its cache."""
    subprocess.run([sys.executable, "-P", "-c", SWAP], env=os.environ | {"TRITON_INTERPRET": "0"}, check=True)
