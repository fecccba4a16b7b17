"""A failure's advice: the user's slips, one cause behind many taps, and precisions that were not declared."""

from dataclasses import replace

import pytest
import torch
from emulated_engine import ALL, BF16, F32, GGML, LAYERS, MODULES, compared, only_finding, run_engine, said, text, times
from oracle_support import embedded, step

from tapgate.gates.judge.diagnose.signatures import FAULTS
from tapgate.gates.oracle.arithmetic.rounded import Casts, Rounded, Rounding
from tapgate.gates.oracle.error.estimate import Estimate
from tapgate.gates.oracle.graph.nodes import OpKind
from tapgate.gates.oracle.taps import tap_nodes
from tapgate.tools.fixture import tiny_model

ATTENTION = ["l_out-2", "Qcur-3", "Kcur-3", "Vcur-3", "attn_pregate-3"]


def saved_otherwise(taps, **edits):
    """The engine is right, but each of these ops' taps is saved as edit(its value, its layer)."""
    for name, tap in taps.taps[0].items():
        op, _, layer = name.partition("-")
        taps.taps[0][name] = edits[op](tap, layer) if op in edits else tap
    return taps


def test_grouped_value_heads_are_told_from_a_fault():
    def grouped(x, layer):
        return x.unflatten(1, (2, 2, -1)).transpose(1, 2).flatten(1)

    names = ["attn_norm-0", "z-0", "beta-0", "final_output-0", "linear_attn_out-0"]
    taps = saved_otherwise(run_engine(BF16, names, rows=16), z=grouped, beta=grouped, final_output=grouped)
    assert '"value_heads": "grouped"' in said(only_finding(taps))
    assert compared(taps, names={"value_heads": "grouped"}).passed


@pytest.mark.parametrize(("op", "layer", "width"), [("q_conv_predelta", 0, 128), ("Qcur", 3, 256)])
def test_a_query_that_carries_its_scale_is_recognised(op, layer, width):
    taps = run_engine(BF16, ALL, rows=16, layers=(layer,))
    finding = only_finding(saved_otherwise(taps, **{op: lambda x, layer: x / width**0.5}))
    assert f"{op} already carries its 1/sqrt({width})" in said(finding)


@pytest.mark.parametrize("term", ["ffn_out", "attn_residual"])
def test_half_of_a_hidden_and_residual_pair_is_recognised(term):
    whole = run_engine(BF16, MODULES, rows=16).taps[0]
    taps = saved_otherwise(run_engine(BF16, LAYERS, rows=16), l_out=lambda x, layer: whole[f"{term}-{layer}"])
    findings = compared(taps).findings
    assert f"l_out-0 holds only {term}-0" in said(findings[0]) and "(hidden, residual)" in said(findings[0])
    assert len(findings) == 1


def test_a_shard_and_a_partial_sum_are_recognised():
    taps = saved_otherwise(run_engine(BF16, ["attn_norm-0", "z-0"], rows=16), z=lambda x, layer: x[:, :256])
    assert "1/2 of the values, as one tensor-parallel rank" in said(only_finding(taps))
    half = {"final_output-0": lambda x: x * (torch.arange(512) % 2)}
    taps = run_engine(BF16, ["attn_norm-0", "linear_attn_out-0"], half, rows=16)
    assert "after the all-reduce" in said(only_finding(taps))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize("op", ["z", "q_conv_predelta"])
def test_a_wrong_tap_that_is_saved_in_fp8_is_named(op, dtype):
    taps = run_engine(BF16, ["attn_norm-0", f"{op}-0"], rows=8)
    assert only_finding(saved_otherwise(taps, **{op: lambda x, layer: (3 * x).to(dtype)})).tap == f"{op}-0"


def test_a_tap_saved_from_the_wrong_place_is_one_finding():
    taps = run_engine(BF16, MODULES, rows=16, layers=(0,))
    taps.taps[0]["attn_post_norm-0"] = taps.read(0, "attn_norm-0")
    assert "saved from the wrong place" in said(only_finding(taps))


@pytest.fixture(scope="module")
def in_type(tmp_path_factory):
    folder = tmp_path_factory.mktemp("types")
    return {kind: tiny_model(folder / f"{kind}.gguf", kind, vocab=1024, experts=0) for kind in ("F32", "Q8_0", "Q4_0")}


@pytest.mark.parametrize("level", [MODULES, LAYERS])
@pytest.mark.parametrize(("precision", "given"), [(BF16, "Q4_0"), (F32, "Q4_0"), (F32, "Q8_0")], ids=str)
def test_other_weights_are_not_taken_for_a_coarser_precision(in_type, level, precision, given):
    result = compared(run_engine(precision, level, rows=16, model=in_type["F32"]), in_type[given])
    [finding] = result.findings
    assert "other weights" in said(finding) and "coarser" not in said(finding)


def test_a_wrong_decoder_is_one_finding_that_names_the_type(in_type):
    nodes = tap_nodes(in_type["Q8_0"].spec, "trunk")
    edits = {node.name: times(1.01) for node in nodes if node.kind is OpKind.PROJECTION}
    finding = only_finding(run_engine(GGML, ALL, edits, model=in_type["Q8_0"]), in_type["Q8_0"])
    assert "read Q8_0 weights" in said(finding) and finding.layers == (0, 1)


def test_casts_that_truncate_are_one_finding():
    class Truncated(Rounded):
        def result(self, value):
            return Estimate.exact((value.float().view(torch.int32) & -65536).view(torch.float32).double())

    rounding = Rounding(BF16, casts=Casts())
    rounding.arithmetic = lambda precision: Truncated(precision, rounding)
    assert "may truncate" in said(only_finding(run_engine(BF16, ALL, layers=(2, 3), rounding=rounding)))


@pytest.mark.parametrize("kv", ["fp8", "q4_0"])
def test_an_undeclared_cache_type_is_suggested_and_then_passes(kv):
    taps = run_engine(replace(F32, kv=kv), ATTENTION, layers=(3,))
    assert f"--kv-precision {kv}" in only_finding(taps, kv="f16").message
    assert compared(taps, kv=kv).passed
    taps.taps[0]["attn_pregate-3"] *= 0.7
    assert only_finding(taps, kv=kv).tap == "attn_pregate-3"


def test_noise_that_spares_the_first_rows_is_not_put_down_to_the_cache():
    taps, coarse = (run_engine(replace(F32, kv=kv), ATTENTION, layers=(3,)) for kv in ("f16", "q4_0"))
    taps.taps[0]["attn_pregate-3"][4:] = coarse.read(0, "attn_pregate-3")[4:]
    assert "coarser" not in said(only_finding(taps))


def test_sums_in_f16_are_allowed_for_once_they_are_declared(tmp_path):
    model = tiny_model(tmp_path / "m.gguf", "Q8_0", width=2048, experts=0, ffn_width=32, delta_dim=32, vocab=288)
    precision, steps = replace(F32, activations="f16", accumulation="f16"), [step("trunk", 0, range(16))]
    taps = run_engine(precision, ["attn_norm-0", "z-0"], model=model, steps=steps)
    declared, finer = (compared(taps, model, accumulation=sums) for sums in ("f16", "f32"))
    assert declared.passed
    assert 2 * declared.data["margins"]["row band"]["share"] < finer.data["margins"]["row band"]["share"]


def test_no_coarser_precision_is_suggested_for_a_known_fault_or_a_gain():
    [fault] = (fault for fault in FAULTS if fault.id == "l2_norm_clamps")
    clamped = only_finding(run_engine(F32, ALL, rows=16, layers=(0,), graph=fault.inject(embedded())[0]))
    scaled = only_finding(run_engine(F32, ALL, {"z": times(1.001)}, rows=16, layers=(0,)))
    assert clamped.matches == (fault.title,) and "most of the error is a gain of +0.1%" in said(scaled)
    assert "coarser" not in said(clamped) + said(scaled)


def test_a_precision_for_single_ops_keeps_another_ops_fault_in_view():
    [fault] = (fault for fault in FAULTS if fault.id == "l2_norm_clamps")
    mixed = replace(F32, ops=(("z", "f16"),))
    taps = run_engine(mixed, ALL, rows=16, layers=(0,), graph=fault.inject(embedded())[0])
    assert "--op-precision z=f16" in said(compared(taps).findings[0])
    assert compared(taps, precision="f16").passed
    assert only_finding(taps, op_precision=["z=f16"]).matches == (fault.title,)


@pytest.mark.parametrize("tapped", [False, True])
def test_a_stale_state_after_bare_history_is_not_blamed_on_earlier_layers_or_on_weights(tapped):
    steps = [step("trunk", 0, text(32), tapped=False), step("trunk", 32, text(4, 32))]
    taps = run_engine(F32, LAYERS, {"state_predelta": lambda x: x.roll(1, 1)}, steps=steps)
    taps.steps[0] = replace(taps.steps[0], tapped=tapped)
    result = compared(taps, waive="l_out-0")
    assert result.first_failure.tap == "l_out-2" and all(op.endswith("-2") for op in result.data["suspects"])
    assert all("state or cache that earlier rows left" in said(finding) for finding in result.findings)


@pytest.mark.parametrize("unwritten", [slice(8, None), (slice(None), slice(128, None))], ids=["rows", "channels"])
def test_values_left_at_zero_are_not_taken_for_a_partial_sum(unwritten):
    taps = run_engine(BF16, ["attn_norm-0", "linear_attn_out-0"], rows=16)
    taps.taps[0]["linear_attn_out-0"][unwritten] = 0
    assert "all-reduce" not in said(only_finding(taps))


def test_a_gain_in_an_untapped_op_is_not_taken_for_a_coarse_cache():
    finding = only_finding(run_engine(BF16, MODULES, {"Qcur_full-3": times(1.1)}, rows=128, layers=(3,)))
    assert "in Qcur_full" in finding.message and "coarser" not in finding.message


def test_a_wrong_indexer_is_not_taken_for_a_coarse_cache(tmp_path):
    model = tiny_model(tmp_path / "m.gguf", architecture="qwen4exp")
    steps = [step("trunk", 0, [token % 250 for token in text(48)])]
    finding = only_finding(run_engine(BF16, LAYERS, {"indexer_q": torch.neg}, model=model, steps=steps), model)
    assert "--kv-precision" not in finding.message
