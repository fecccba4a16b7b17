"""`tapgate compare` and `assert_taps`, as a user meets them."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from oracle_support import embedded, llama_taps, reference, run_graph, step
from safetensors.torch import save_file

from tapgate.gates import assert_taps
from tapgate.model.errors import Absent, BadInput
from tapgate.refsets import Recorder, defaults
from tapgate.tools.cli import main

TOKENS = torch.tensor(reference().source.steps[0].tokens)


def first_step(keep=lambda name: True):
    return llama_taps(keep, steps=1).taps[0]


def layer_outputs():
    return first_step(lambda name: name.startswith("l_out"))


def saved(folder, taps, tokens=TOKENS):
    save_file({"tokens": tokens} | {name: tap.contiguous() for name, tap in taps.items()}, folder / "t.safetensors")
    return folder / "t.safetensors"


def compare(path, *flags):
    return CliRunner().invoke(main, ["compare", str(path), "--device", "cpu", *map(str, flags)])


def test_a_set_passes_all_three_comparisons_and_every_report_is_written(tmp_path):
    files = ("--html", tmp_path / "r.html", "--junit", tmp_path / "r.xml")
    result = compare(defaults.REFSET, "--refset", defaults.REFSET, "--json", *files)
    report = json.loads(result.stdout)
    assert (result.exit_code, report["verdict"], report["first_failure"]) == (0, "pass", None)
    assert [clause["verdict"] for clause in report["clauses"]] == ["pass"] * 3
    assert report["gates"]["compare"]["data"]["blind_spots"] == ["a reused slot inherits its old state"]
    assert "attn_norm" in (tmp_path / "r.html").read_text() and "testcase" in (tmp_path / "r.xml").read_text()


def test_layer_outputs_name_the_layer_and_say_what_to_tap_next(tmp_path):
    taps = layer_outputs()
    taps["l_out-2"][4] *= 1.5
    result = compare(saved(tmp_path, taps), "--precision", "ggml")
    assert result.exit_code == 1
    assert "FAIL l_out-2 step 0 row 4" in result.stdout and "its input l_out-1 passed" in result.stdout
    assert "the fault is in layer 2" in result.stdout and "Tap attn_residual-2" in result.stdout


def test_a_gap_of_several_layers_asks_for_their_outputs(tmp_path):
    taps = {"h_nextn": -first_step()["h_nextn"]}
    result = compare(saved(tmp_path, taps), "--precision", "ggml")
    assert "Tap l_out-0, l_out-1, l_out-2 and l_out-3 next" in result.stdout


def test_a_pass_lists_what_it_could_not_have_shown(tmp_path):
    result = compare(saved(tmp_path, layer_outputs()), "--precision", "ggml")
    assert result.exit_code == 0 and "could not have shown" in result.stdout
    assert "recurrent state held in bf16" in result.stdout and "+1 added" not in result.stdout


def test_a_failure_says_if_it_fits_a_coarser_precision(tmp_path):
    taps = first_step(lambda name: name in ("attn_norm-0", "z-0"))
    result = compare(saved(tmp_path, taps), "--precision", "f32")
    assert result.exit_code == 1 and "than declared: --precision ggml" in result.stdout
    assert "--op-precision z=ggml" in result.stdout
    taps["z-0"] *= 2
    result = compare(saved(tmp_path, taps), "--precision", "f32")
    assert result.exit_code == 1 and "coarser" not in result.stdout


def test_an_empty_tap_fails_against_a_set_too(tmp_path):
    path = saved(tmp_path, layer_outputs() | {"l_out-1": torch.zeros(0, 256)})
    result = compare(path, "--precision", "ggml", "--refset", defaults.REFSET)
    assert result.exit_code == 1 and "FAIL l_out-1 step 0: its shape is [0, 256]" in result.stdout


def test_the_caches_precision_has_its_own_flag(tmp_path):
    taps = run_graph(embedded(), [step("trunk", 0, TOKENS.tolist())]).taps[0]
    taps = {name: taps[name] for name in ("l_out-2", "Qcur-3", "Kcur-3", "Vcur-3")}
    q, k, v = (taps[f"{name}cur-3"].unflatten(1, (-1, 256)).transpose(0, 1) for name in "QKV")
    k, v = k.bfloat16().double(), v.bfloat16().double()
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    path = saved(tmp_path, taps | {"attn_pregate-3": out.transpose(0, 1)})
    assert "declared: --kv-precision" in compare(path, "--precision", "f32", "--kv-precision", "f32").stdout
    assert compare(path, "--precision", "f32", "--kv-precision", "bf16", "--no-blind-spots").exit_code == 0


def test_taps_saved_in_a_narrower_type_and_split_by_head_pass(tmp_path):
    taps = first_step(lambda name: "topk" not in name and "moe" not in name)
    arrays = {name: tap.half().numpy() for name, tap in taps.items()}
    for name, shape in {"Qcur-3": (1, 6, 4, 256), "z-0": (24, 128), "new_state-0": (-1,)}.items():
        arrays[name] = arrays[name].reshape(shape)
    np.savez(tmp_path / "t.npz", tokens=TOKENS.numpy(), **arrays)
    assert compare(tmp_path / "t.npz", "--precision", "ggml", "--no-blind-spots").exit_code == 0


def test_expert_taps_without_their_routing_are_taken_best_first(tmp_path):
    taps = first_step(lambda name: name in ("attn_post_norm-0", "ffn_moe_up-0"))
    assert assert_taps(saved(tmp_path, taps), embedded(), precision="ggml").passed
    taps["ffn_moe_up-0"] *= 2
    with pytest.raises(AssertionError, match="FAIL ffn_moe_up-0"):
        assert_taps(saved(tmp_path, taps), embedded(), precision="ggml")


def test_unknown_names_are_listed_with_the_nearest_known(tmp_path):
    taps = layer_outputs() | {"atn_norm-1": torch.zeros(6, 256), "\x1b[2Jl_out-9": torch.zeros(1)}
    result = compare(saved(tmp_path, taps), "--precision", "ggml", "--no-blind-spots")
    assert result.exit_code == 0 and "unknown tap atn_norm-1 was not judged; nearest: attn_norm-1" in result.stdout
    assert "\x1b[2J" not in result.stdout


@pytest.mark.parametrize(
    ("taps", "tokens", "flags", "said"),
    [
        ({"layer.0": torch.zeros(6, 256)}, TOKENS, ("--precision", "f32"), "nothing was checked"),
        ({"l_out-0": torch.zeros(6, 256)}, TOKENS, (), "give --precision"),
        ({"l_out-0": torch.zeros(6, 256)}, TOKENS + 1024, ("--precision", "f32"), "outside the model's vocabulary"),
        ({"l_out-0": torch.zeros(6, 256)}, TOKENS + 1, ("--precision", "f32", "--refset", defaults.REFSET), "--like"),
    ],
)
def test_what_cannot_be_judged_is_refused(tmp_path, taps, tokens, flags, said):
    result = compare(saved(tmp_path, taps, tokens), *flags)
    assert result.exit_code == 2 and said in result.stderr


def test_the_assertion_takes_a_recorder_and_names_the_op():
    recorder = Recorder(precision="ggml")
    with recorder.step(TOKENS):
        recorder.tap("norm", first_step()["attn_norm-0"] + first_step()["model.input_embed"])
    with pytest.raises(AssertionError, match=r"FAIL attn_norm-0 step 0 row \d"):
        assert_taps(recorder, defaults.MODEL, names={"names": {"norm": "attn_norm-0"}})
    with pytest.raises(BadInput, match="unknown tap norm"):
        assert_taps(recorder, defaults.MODEL)


def test_a_missing_gpu_does_not_pass_for_a_failed_tap(tmp_path):
    path = saved(tmp_path, first_step(lambda name: name == "attn_norm-0"))
    assert assert_taps(path, embedded(), precision="ggml", device="auto").passed
    with pytest.raises(Absent, match="GPU"):
        assert_taps(path, embedded(), precision="ggml", device="cuda:99")


def test_a_report_never_replaces_a_manifest(tmp_path):
    folder = shutil.copytree(defaults.REFSET, tmp_path / "set")
    result = compare(folder, "--junit", folder / "manifest.json")
    assert result.exit_code == 2 and "will not write" in result.stderr
    assert (folder / "manifest.json").read_bytes() == (defaults.REFSET / "manifest.json").read_bytes()


def test_compare_needs_neither_triton_nor_llama_cpp(tmp_path):
    script = (
        "import sys; sys.modules['triton'] = sys.modules['llama_cpp'] = None\n"
        "from tapgate.tools.cli import main; main()"
    )
    path = saved(tmp_path, layer_outputs())
    command = [sys.executable, "-P", "-c", script, "compare", path, "--precision", "ggml", "--no-blind-spots"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
