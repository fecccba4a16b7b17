"""Faults that leave every row within its band, and that the pooled tests find."""

import numpy as np
import pytest
import torch
from emulated_engine import ALL, BF16, GGML, LAYERS, MODULES, compared, only_finding, run_engine, said, text, times
from oracle_support import embedded, step

from tapgate.gates import pins
from tapgate.gates.judge.checks import _in_order_of
from tapgate.gates.judge.diagnose.signatures import FAULTS
from tapgate.gates.judge.pooled.statistics import WHOLE, fit, significance
from tapgate.gates.oracle.arithmetic.rounded import Casts, Rounding
from tapgate.gates.oracle.error.estimate import Estimate
from tapgate.gates.report.html.heat import heat_maps
from tapgate.tools.fixture import tiny_model

EACH_PRECISION = pytest.mark.parametrize("precision", [BF16, GGML], ids=["bf16", "ggml"])


@EACH_PRECISION
@pytest.mark.parametrize(("level", "gain"), [(MODULES, 1.005), (LAYERS, 0.98)])
@pytest.mark.parametrize("op", ["attn_post_norm", "Vcur", "attn_pregate", "ffn_moe_out"])
def test_a_small_gain_error_is_caught(precision, level, gain, op):
    finding = only_finding(run_engine(precision, level, {f"{op}-3": times(gain)}, rows=128, layers=(3,)))
    assert finding.layers == (3,) and abs(finding.size) == pytest.approx(abs(gain - 1), rel=0.3)
    assert op in finding.message or finding.test == "gain"


@EACH_PRECISION
@pytest.mark.parametrize("level", [ALL, MODULES, LAYERS])
def test_the_same_engine_passes_without_the_fault(precision, level):
    result = compared(run_engine(precision, level, rows=128, layers=(3,)))
    assert result.passed and {"scaled error", "gain", "bias"} < set(result.data["margins"])


def scaled_at(index, factor):
    def edit(x):
        x = x.clone()
        x[index] *= factor
        return x

    return edit


@pytest.mark.parametrize(
    ("tap", "edit", "test", "where"),
    [
        ("z-0", scaled_at(np.s_[:, 256:384], 1.012), "gain", "at head 2"),
        ("z-0", scaled_at(np.s_[:, 77], 1.08), "gain", "at channel 77"),
        ("z-0", scaled_at(np.s_[16:32], 1.01), "gain", "at positions 16 to 31"),
        ("z-0", lambda x: x + 0.012 * x.std(), "bias", "bias of"),
    ],
    ids=["head", "channel", "positions", "bias"],
)
def test_a_fault_in_one_part_of_a_tap_is_placed(tap, edit, test, where):
    result = compared(run_engine(BF16, ["attn_norm-0", tap], {tap: edit}, rows=128))
    [finding] = result.findings
    assert (finding.tap, finding.test) == (tap, test) and where in finding.message
    cell = heat_maps(result, 4)[0].rows["z"][0]
    assert cell.first and "of the limit on its" in cell.tip


@pytest.mark.parametrize("tap", ["ffn_moe_down-0", "ffn_out-0"])
def test_one_wrong_expert_is_named(tap):
    names = ["attn_post_norm-0", "ffn_moe_topk-0", tap]
    is_wrong = run_engine(BF16, names, rows=128).read(0, "ffn_moe_topk-0") == 4
    finding = only_finding(run_engine(BF16, names, {"ffn_moe_down-0": scaled_at(is_wrong, 1.025)}, rows=128))
    assert finding.tap == tap and "at expert 4" in said(finding)


def test_a_last_expert_that_is_always_dropped_shows_in_layer_outputs(tmp_path):
    model = tiny_model(tmp_path / "m.gguf", experts=64, experts_used=8, width=64, expert_width=32, vocab=1024)
    taps = run_engine(BF16, LAYERS, {"ffn_moe_down": scaled_at(np.s_[:, 7], 0)}, layers=(0,), model=model)
    assert "each row's choice 8" in said(only_finding(taps, model))


@pytest.fixture(scope="module")
def loud(tmp_path_factory):
    """In layer 2, one channel of each FFN's output is 1,000 times the rest."""
    return tiny_model(tmp_path_factory.mktemp("loud") / "m.gguf", outliers=True, layers=3, vocab=1024)


@EACH_PRECISION
@pytest.mark.parametrize(("edit", "test"), [(torch.zeros_like, "gain"), (lambda x: x.roll(1, 0), "scaled error")])
def test_a_loud_channel_does_not_hide_the_others(loud, precision, edit, test):
    taps = run_engine(precision, ["l_out-1", "attn_post_norm-2", "ffn_shexp-2"], layers=(2,), model=loud)
    assert compared(taps, loud).passed
    tap = taps.read(0, "ffn_shexp-2")
    taps.taps[0]["ffn_shexp-2"] = tap.where(tap.abs().mean(0) == tap.abs().mean(0).max(), edit(tap))
    finding = only_finding(taps, loud)
    assert finding.tap == "ffn_shexp-2" and finding.test in (test, "share")


def test_a_known_fault_is_found_along_its_own_direction():
    [fault] = (fault for fault in FAULTS if fault.id == "draft_fed_before_the_final_norm")
    steps, names = [step(graph, 0, text(64)) for graph in ("trunk", "draft")], ["l_out-2", "l_out-3", "h_nextn"]
    taps = run_engine(BF16, [*names, "mtp_hnorm-4"], steps=steps, graph=fault.inject(embedded())[0])
    finding = only_finding(taps)
    assert (finding.tap, finding.test, finding.matches) == ("mtp_hnorm-4", "known fault", (fault.title,))


def test_a_loud_channels_rounded_gain_is_allowed_only_after_an_untapped_norm(tmp_path):
    model = tiny_model(tmp_path / "m.gguf", realistic=True, vocab=1024)
    steps = [step("trunk", 0, range(128))]

    def loud_times(factor):
        def edit(x):
            loud = x.square().mean(0).topk(2).indices
            return x.index_copy(1, loud, x[:, loud] * factor)

        return {"attn_norm-0": edit}

    def passes(names, edits):
        exact_gains = Rounding(BF16, casts=Casts(weights=False))
        taps = run_engine(BF16, names, edits, model=model, steps=steps, rounding=exact_gains)
        return compared(taps, model).passed

    spanned = ["model.input_embed", "linear_attn_qkv_mixed-0"]
    assert passes(spanned, loud_times(1 + 2**-8))
    assert not passes(spanned, loud_times(1.02))
    assert not passes([*spanned, "attn_norm-0"], {"linear_attn_qkv_mixed-0": times(1.005)})


def test_noise_in_a_loud_channel_does_not_decide_the_order_of_experts():
    quiet = torch.tensor([[0.01, -0.01], [-0.01, 0.01]], dtype=torch.float64)
    oracle = torch.cat([torch.tensor([[10.2], [10.4]]), quiet], 1)[None]
    tap = torch.cat([torch.tensor([[10.4], [10.2]]), quiet], 1)[None]
    variance = torch.tensor([0.04, 1e-8, 1e-8]).expand_as(oracle)
    for given in (tap, tap.flip(1)):
        assert _in_order_of(Estimate(oracle, variance), Estimate.exact(given)).value.equal(tap)


def test_rows_of_one_token_count_once():
    taps = run_engine(BF16, ["attn_norm-0", "z-0"], steps=[step("trunk", 0, [819] * 200)])
    result = compared(taps)
    assert result.passed and "gain" not in result.data["margins"]


def test_a_fit_fails_only_if_it_is_both_significant_and_large():
    def fails(gain, clusters, scatter):
        noise = np.random.default_rng(0).normal(0, scatter, (clusters, 1))
        squares = np.full((clusters, 1), 256 / 3e-3**2)
        fitted = fit((gain + noise) * squares, squares, 256 * clusters, significance(200))
        return abs(fitted.size) > WHOLE.limit(fitted)

    assert fails(0.005, 128, 2e-4)
    assert not fails(pins.FIXED_GAIN, 100_000, 2e-4)
    assert not fails(0.005, 128, 2e-2)
    assert not fails(0.5, pins.POOLED_LEAST_CLUSTERS - 1, 2e-4)
