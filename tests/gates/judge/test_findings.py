"""Every independent fault in one run, waivers, and batch invariance."""

import json
import math
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch
from click.testing import CliRunner
from emulated_engine import ALL, BF16, F32, MODULES, compared, only_finding, run_engine, said, text, times
from oracle_support import embedded, reference, step
from safetensors.torch import save_file

from tapgate.gates import assert_taps
from tapgate.gates.judge.diagnose.signatures import FAULTS
from tapgate.refsets.defaults import REFSET
from tapgate.refsets.store.writer import SetWriter
from tapgate.tools.cli import main

[CLAMP] = (fault for fault in FAULTS if fault.id == "l2_norm_clamps")


@pytest.fixture(scope="module")
def three_faults():
    edits = {"z": times(1.01), "Vcur-3": torch.neg}
    return run_engine(F32, ALL, edits, rows=5, graph=CLAMP.inject(embedded())[0])


def command(taps, folder, *flags):
    save_file({"tokens": torch.tensor(taps.steps[0].tokens), **taps.taps[0]}, folder / "t.safetensors")
    arguments = ["compare", folder / "t.safetensors", "--precision", "f32", "--device", "cpu", *flags]
    return CliRunner().invoke(main, list(map(str, arguments)))


def test_every_independent_fault_is_in_every_report(three_faults, tmp_path):
    files = ("--junit", tmp_path / "r.xml", "--html", tmp_path / "r.html")
    result = command(three_faults, tmp_path, "--json", "--waive", "Vcur-*", *files)
    findings = json.loads(result.stdout)["findings"]
    assert result.exit_code == 1
    assert [(f["tap"], f["layers"], f["matches"], f["waived_by"]) for f in findings] == [
        ("z-0", [0, 1, 2], [], None),
        ("q_conv_predelta-0", [0, 1, 2], [CLAMP.title], None),
        ("Vcur-3", [3], [], "Vcur-*"),
    ]
    assert (findings[0]["size"], findings[2]["size"]) == pytest.approx((0.01, 2), rel=1e-3)
    junit = ElementTree.parse(tmp_path / "r.xml").find(".//failure").text
    for form in (result.stderr, junit, (tmp_path / "r.html").read_text()):
        assert all(finding["message"] in form for finding in findings) and CLAMP.title in form


def test_waived_faults_pass_and_stay_visible(three_faults, tmp_path):
    waivers = [f"--waive={pattern}" for pattern in ("z", "l2_norm_clamps", "Vcur-3", "gate")]
    result = command(three_faults, tmp_path, "--no-blind-spots", *waivers)
    assert result.exit_code == 0 and result.stdout.count("WAIVED") == 3 and "3 faults waived" in result.stdout
    assert "nothing needed the waiver 'gate'" in result.stdout


def test_a_waiver_of_one_layer_leaves_the_others_failing(three_faults):
    with pytest.raises(AssertionError, match=r"FAIL z-1(.|\n)*WAIVED z-0"):
        assert_taps(three_faults, embedded(), waive=["z-0", "L2 norm clamps", "Vcur"])


def test_a_waived_known_fault_does_not_cover_another_at_its_tap():
    edits = {"q_conv_predelta-1": times(1.001)}
    taps = run_engine(F32, ALL, edits, rows=5, layers=(0, 1), graph=CLAMP.inject(embedded())[0])
    assert compared(taps, waive=CLAMP.id).first_failure.tap == "q_conv_predelta-1"


@pytest.mark.parametrize("precision", [F32, BF16], ids=["f32", "bf16"])
def test_two_known_faults_at_one_tap_are_two_findings(precision):
    first, second = (fault for fault in FAULTS if fault.ops == ("mtp_h_input",) and fault.changed_nodes(embedded()))
    steps = [step("trunk", 0, text(16)), step("draft", 0, text(16)), step("draft", 16, [5], 0, chained=True)]
    graph, _ = first.together_with(second, embedded()).inject(embedded())
    names = ["l_out-2", "l_out-3", "h_nextn", "mtp_h_input-4", "mtp_post_ffn-4", "draft.h_nextn"]
    taps = run_engine(precision, names, steps=steps, graph=graph, layers=(3, 4))
    result = compared(taps, waive=first.id)
    assert [(f.matches, f.waived_by) for f in result.findings] == [((second.title,), None), ((first.title,), first.id)]
    assert compared(taps, waive=[first.id, second.id]).passed


def test_nan_that_spreads_is_one_finding():
    finding = only_finding(run_engine(BF16, MODULES, {"linear_attn_out-1": times(math.nan)}, rows=5))
    assert finding.tap == "linear_attn_out-1" and "it also fails" in said(finding)


@pytest.fixture
def both_ways():
    """The same rows as one verify step in slot 0, and as single steps in slot 1, with the same bits."""
    singly = [step("trunk", 0, text(4), slot=1), *(step("trunk", at, text(1, at), slot=1) for at in (4, 5))]
    taps = run_engine(
        BF16, MODULES, steps=[step("trunk", 0, text(4)), step("trunk", 4, text(2, 4)), *singly], layers=(3,)
    )
    for index, (source, rows) in enumerate([(0, slice(None)), (1, slice(0, 1)), (1, slice(1, 2))], 2):
        taps.taps[index] = {name: tap[rows].clone() for name, tap in taps.taps[source].items()}
    return taps


def test_rows_with_the_same_history_must_have_the_same_bits(both_ways):
    assert compared(both_ways, batch_invariant=True).passed
    for name in ("attn_output-3", "l_out-3"):
        both_ways.taps[4][name][0, 0] *= 1 + 2**-8
    assert compared(both_ways).passed
    finding = only_finding(both_ways, batch_invariant=True)
    assert (finding.tap, finding.test) == ("attn_output-3", "same bits") and "from step 1 row 1" in finding.message


def test_batch_invariance_with_no_repeated_row_is_inconclusive():
    result = compared(run_engine(BF16, ["attn_norm-0"], rows=4), batch_invariant=True)
    assert not result.passed and "no tapped row is computed twice" in result.error


def test_a_waiver_also_covers_what_its_fault_does_to_the_comparison_with_a_set():
    steps = reference().source.steps[:1]
    taps = run_engine(F32, ALL, {"z-0": times(1.5)}, steps=steps, layers=(0, 1))
    assert [clause.verdict for clause in compared(taps, refset=REFSET).clauses] == ["fail", "pass", "fail"]
    assert compared(taps, refset=REFSET, waive="z-0").passed


@pytest.mark.parametrize(("waive", "verdict"), [((), "fail"), ("head width", "pass")])
def test_a_fault_is_one_finding_though_it_also_fails_the_comparison_with_a_set(waive, verdict):
    [rope] = (fault for fault in FAULTS if "head width" in fault.title)
    graph = rope.inject(embedded())[0]
    result = compared(run_engine(F32, ALL, graph=graph, steps=reference().source.steps[:1]), refset=REFSET, waive=waive)
    assert [clause.verdict for clause in result.clauses] == [verdict, "pass", verdict]
    assert [finding.matches for finding in result.findings] == [(rope.title,)]


def test_a_fault_of_the_reference_is_said_to_be_its_own(tmp_path):
    steps = reference().source.steps[:1]
    faulty, writer = run_engine(F32, ALL, {"z-0": times(1.5)}, steps=steps), SetWriter(tmp_path)
    writer.begin(steps[0])
    for name, tap in faulty.taps[0].items():
        writer.put(name, tap)
    writer.finish(replace(faulty.info, model=embedded().identity()))
    finding = only_finding(run_engine(F32, ALL, steps=steps), refset=tmp_path)
    assert finding.message.startswith("in the reference, z-0 step 0")


def test_a_waiver_does_not_pass_the_taps_that_its_nan_reaches():
    taps = run_engine(BF16, MODULES, {"linear_attn_out-1": times(math.nan)}, rows=5)
    result = compared(taps, waive="linear_attn_out")
    assert not result.passed and "a waived fault keeps" in result.error


def test_what_a_fault_does_to_untapped_history_is_no_finding_and_is_not_waived_with_it():
    steps = [step("trunk", 0, text(24), tapped=False), step("trunk", 24, text(8, 24))]
    taps = run_engine(BF16, MODULES, {"attn_norm-0": times(1.5)}, steps=steps)
    taps.taps[0].clear()
    finding = only_finding(taps)
    assert finding.tap == "attn_norm-0" and "record those steps" in said(finding)
    assert "a waived fault keeps linear_attn_out-0" in compared(taps, waive="attn_norm-0").error


@pytest.mark.parametrize(
    ("edits", "taps"),
    [
        ({"z-0": times(1.02), "z-2": times(2)}, ["z-0", "z-2"]),
        ({"z-0": times(1.05), "z-2": times(0.95)}, ["z-0", "z-2"]),
        ({"z-0": times(1.05), "z-2": times(1.1)}, ["z-0"]),
        ({"Qcur-3": times(1.05), "Kcur-3": times(1.05)}, ["Qcur-3"]),
        ({"Qcur-3": times(1.01), "Kcur-3": torch.neg}, ["Qcur-3", "Kcur-3"]),
    ],
)
def test_taps_make_one_finding_only_if_their_errors_are_alike(edits, taps):
    assert [finding.tap for finding in compared(run_engine(F32, ALL, edits, rows=16)).findings] == taps


def test_past_a_waived_tap_those_that_do_not_read_it_must_have_the_same_bits():
    steps = [step("trunk", 0, text(4), slot=slot) for slot in (0, 1)]
    taps = run_engine(F32, ALL, steps=steps, layers=(0,))
    taps.taps[1] = taps.taps[0]
    for name, passes in (("linear_attn_qkv_mixed-0", True), ("conv_output_silu-0", True), ("z-0", False)):
        taps.taps[1] = taps.taps[1] | {name: taps.taps[1][name].nextafter(torch.tensor(math.inf))}
        result = compared(taps, batch_invariant=True, waive="linear_attn_qkv_mixed")
        assert (result.clauses[-1].verdict == "pass") == passes
