"""What a pass proved, and runs that prove too little to pass."""

import json
import math
import pickle

import pytest
import torch
from click.testing import CliRunner
from emulated_engine import ALL, BF16, LAYERS, MODULES, compared, only_finding, run_engine, text, times
from oracle_support import embedded
from safetensors.torch import save_file

from tapgate.gates import assert_taps
from tapgate.gates.compare import Inconclusive
from tapgate.gates.judge.diagnose.signatures import KNOWN_FAULTS
from tapgate.model.errors import BadInput
from tapgate.tools.cli import main
from tapgate.tools.cli.commands import compare as compare_command
from tapgate.tools.dev.sensitivity.trial import PRECISIONS, Trial, known_fault_verdicts, smallest_gains, speculation
from tapgate.tools.fixture import tiny_model


def claims(result):
    return {op["op"]: op["gain"] for op in result.data["sensitivity"]}


def test_a_pass_claims_a_gain_error_that_does_fail():
    result = compared(run_engine(BF16, LAYERS, layers=(3,)), blind_spots=True)
    for op in ("Qcur_normed", "ffn_moe_logits", "ffn_shexp"):
        gain = claims(result)[op]
        assert only_finding(run_engine(BF16, LAYERS, {op: times(1 - 1.2 * gain)}, layers=(3,))).tap == "l_out-3"
        assert compared(run_engine(BF16, LAYERS, {op: times(1 - gain / 4)}, layers=(3,))).passed


def test_a_pass_says_what_would_sharpen_it_and_that_does():
    blunt, sharp = (
        compared(run_engine(BF16, level, rows=rows, layers=(2,)), blind_spots=True)
        for level, rows in ((LAYERS, 4), (ALL, 128))
    )
    taps, rows, prompt = blunt.data["sharpen"]
    assert "ffn_moe_topk" in taps and "128 rows" in rows and "1,024 tokens" in prompt
    assert claims(sharp)["ffn_moe_down"] < 0.005 < 0.05 < claims(blunt)["ffn_moe_down"]
    assert "conv_output_raw" in claims(sharp).keys() - claims(blunt).keys()
    assert not any("rows" in line for line in sharp.data["sharpen"])


def test_the_head_is_covered_by_a_long_steps_last_logits():
    taps = run_engine(BF16, ["l_out-3", "result_output"], rows=130, layers=())
    taps.taps[0]["result_output"] = taps.read(0, "result_output")[-1]
    assert claims(compared(taps, blind_spots=True))["h_nextn"] < 0.05


def test_the_sensitivity_command_measures_an_op_and_a_known_fault():
    trial = Trial(embedded().path, PRECISIONS["bf16"], 16)
    for claimed, caught in smallest_gains(trial, "z-0"):
        assert claimed / 3 < caught < 3 * claimed < 0.1
    assert known_fault_verdicts(Trial(embedded().path, PRECISIONS["bf16"], 4), 2) == ["named"] * 3


def test_with_all_taps_a_bf16_pass_lists_only_the_faults_that_are_finer_than_bf16():
    steps = speculation(Trial(embedded().path, PRECISIONS["bf16"], 32))
    result = compared(run_engine(BF16, ALL, steps=steps, layers=(2, 3, 4)), blind_spots=True)
    finer = ("l2_norm_clamps", "delta_output_in_f16", "state_in_bf16")
    assert result.data["blind_spots"] == [KNOWN_FAULTS[fault].title for fault in finer]
    assert all(KNOWN_FAULTS[fault].shown_by in "".join(result.notices) for fault in finer)


def test_logits_after_many_untapped_layers_are_no_pass(tmp_path):
    model = tiny_model(tmp_path / "m.gguf", layers=12, width=64, expert_width=32, delta_dim=32, vocab=1024)
    taps = run_engine(BF16, ["model.input_embed", "result_output"], rows=5, model=model)
    result = compared(taps, model)
    assert not result.passed and "result_output could not have shown a gross fault" in result.error
    taps.taps[0]["result_output"] = taps.read(0, "result_output").flip(1)
    assert not compared(taps, model).passed


@pytest.mark.parametrize("names", [["model.input_embed"], ["model.input_embed", "state_predelta-0"]], ids=str)
def test_the_embedding_or_a_zero_state_alone_is_inconclusive(names, tmp_path):
    taps = run_engine(BF16, names, rows=4)
    save_file({"tokens": torch.tensor(text(4)), **taps.taps[0]}, tmp_path / "t.safetensors")
    arguments = ["compare", str(tmp_path / "t.safetensors"), "--precision", "bf16", "--device", "cpu"]
    result = CliRunner().invoke(main, [*arguments, "--json"])
    report = json.loads(result.stdout)
    assert (result.exit_code, report["verdict"]) == (2, "inconclusive") and report["clauses"]
    assert "nothing was checked beyond model.input_embed" in report["error"]
    allowed = CliRunner().invoke(main, [*arguments, "--allow-unjudged"])
    assert allowed.exit_code == 0 and "nothing was checked beyond" in allowed.stdout


def test_allow_unjudged_does_not_pass_a_file_with_no_tap(tmp_path):
    save_file({"tokens": torch.tensor(text(4)), "layer0_output": torch.zeros(4, 256)}, tmp_path / "t.safetensors")
    arguments = ["compare", str(tmp_path / "t.safetensors"), "--precision", "bf16", "--allow-unjudged"]
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 2 and "unknown tap layer0_output" in result.output


def test_the_assertion_is_not_green_on_nan_under_other_names():
    nan = torch.full((4, 256), math.nan)
    taps = run_engine(BF16, ["model.input_embed"], rows=4)
    taps.taps[0]["layer0_output"] = nan
    with pytest.raises(Inconclusive, match="unknown tap layer0_output"):
        assert_taps(taps, embedded())
    taps.taps[0]["L_out_0"] = nan
    with pytest.raises(AssertionError, match=r"FAIL l_out-0(.|\n)*read L_out_0 as l_out-0"):
        assert_taps(taps, embedded())


def test_a_run_with_nothing_to_judge_raises_with_its_result():
    with pytest.raises(BadInput, match="nothing was checked") as raised:
        compared(run_engine(BF16, [], rows=4))
    assert not pickle.loads(pickle.dumps(raised.value)).result.passed


def test_an_engines_own_nodes_take_one_line():
    taps = run_engine(BF16, MODULES, rows=4, layers=(0,))
    taps.taps[0] |= {f"node_{index}": torch.zeros(1) for index in range(300)}
    result = compared(taps)
    assert result.passed and sum("node_" in notice for notice in result.notices) == 1


def test_a_long_run_shows_its_progress_on_stderr(tmp_path, monkeypatch):
    monkeypatch.setattr(compare_command, "PROGRESS_EVERY", 0)
    save_file({"tokens": torch.tensor(text(4)), "l_out-1": torch.ones(4, 256)}, tmp_path / "t.safetensors")
    result = CliRunner().invoke(main, ["compare", str(tmp_path / "t.safetensors"), "--precision", "bf16"])
    assert "judging layer 1" in result.stderr and "looking for the cause in layer 1" in result.stderr
    assert "judging" not in result.stdout
