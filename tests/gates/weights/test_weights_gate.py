import json

import numpy as np
import pytest
import torch
from checkpoint_writers import save_shards, separate_experts
from checkpoints import (
    CONFIG,
    DIMENSIONS,
    MOE_CONFIG,
    VALUE_HEADS,
    convert,
    in_mlx_layout,
    random_checkpoint,
    reordered,
    save,
    save_tokenizer,
)
from click.testing import CliRunner
from gguf_edits import Editable, without_draft

from tapgate.gates.request import Request
from tapgate.gates.weights.gate import run
from tapgate.model.errors import BadInput
from tapgate.model.file import open_model
from tapgate.tools.cli import main

NO_TOKENIZER = ["not_run", "not_run", "pass", "pass"]  # the later clauses, with no tokenizer.json
EXPERTS = "blk.1.ffn_gate_up_exps.weight"


@pytest.fixture(scope="module")
def _converted(tmp_path_factory):
    file = Editable.tiny(tmp_path_factory.mktemp("weights") / "m", **DIMENSIONS)
    convert(random_checkpoint(), file)
    return file


@pytest.fixture
def file(_converted):
    return _converted.copy()


@pytest.fixture
def folder(tmp_path):
    return save(random_checkpoint(), tmp_path / "hf")


@pytest.fixture
def gate(file, folder, tmp_path, device):
    """Run the gate on `file` and `folder` as they now are."""

    def gate(file=file):
        (tmp_path / "m.gguf").unlink(missing_ok=True)
        return run(Request(open_model(file.write(tmp_path / "m.gguf")), device, checkpoint=folder))

    return gate


def assert_passes(result):
    assert [clause.verdict for clause in result.clauses] == [*["pass"] * 4, *NO_TOKENIZER], result.first_failure


def test_right_conversion_passes(gate):
    result = gate()
    assert_passes(result)
    assert result.clauses[1].detail == "58 tensors of the file, from 55 of the checkpoint"


def test_dense_model_with_a_tied_head(gate, folder, tmp_path):
    tensors, file = random_checkpoint(dense=True), Editable.tiny(tmp_path / "dense", experts=0, **DIMENSIONS)
    del tensors["lm_head.weight"]
    convert(tensors, file)
    save(tensors, folder)
    assert_passes(gate(file))


def test_sharded_multimodal_checkpoint_with_a_tensor_for_each_expert(gate, folder):
    tensors = separate_experts(random_checkpoint(), keep_fused=["layers.1"])
    tensors = {name.replace("model.", "model.language_model."): values for name, values in tensors.items()}
    save_shards(tensors | {"model.visual.blocks.0.attn.qkv.weight": torch.ones(4)}, folder)
    (folder / "config.json").write_text(json.dumps({"text_config": CONFIG}, indent=1), "utf-16", newline="\r\n")
    result = gate()
    assert_passes(result)
    assert result.notices == ["the checkpoint's 1 vision tensors were not compared"]


@pytest.mark.parametrize("kind", ["F16", "BF16"])
def test_floats_are_held_to_their_own_type(gate, file, kind):
    for name in ("blk.0.attn_norm.weight", "blk.0.ssm_a", "blk.1.ffn_gate_inp.weight"):
        file.put(name, file.values(name), kind)
    assert_passes(gate())
    file.tensors["blk.1.ffn_gate_inp.weight"][0][2, 14] ^= 1
    assert gate().first_failure.message.startswith(f"blk.1.ffn_gate_inp.weight row 2 column 7 ({kind})")


def change(file, name, function):
    file.put(name, function(torch.from_numpy(file.values(name))), file.tensors[name][1])


@pytest.mark.parametrize(
    ("name", "fault", "matches"),
    [
        ("blk.0.attn_norm.weight", lambda w: w + 1, "+1 added to norm gains twice"),
        ("blk.1.attn_k_norm.weight", lambda w: w - 1, "norm gains lack their +1"),
        ("blk.2.nextn.enorm.weight", lambda w: w - 1, "norm gains lack their +1"),
        ("blk.0.ssm_norm.weight", lambda w: w + 1, "+1 added to ssm_norm, which has none"),
        ("blk.0.ssm_a", lambda w: (-w).log().bfloat16().float(), "A_log stored without -exp"),
        ("blk.0.ssm_a", lambda w: w.bfloat16().float(), "rounded to BF16 on the way"),
        ("blk.0.ssm_a", lambda w: -w, None),
        ("output_norm.weight", lambda w: w.half().float(), "rounded to F16 on the way"),
        ("blk.2.nextn.eh_proj.weight", lambda w: w.roll(256, 1), "embedding and hidden halves exchanged"),
        ("blk.1.attn_output.weight", lambda w: w.T, None),
        ("blk.1.attn_q.weight", lambda w: w * 1.03, None),
        ("blk.0.ssm_conv1d.weight", lambda w: w.flip(1), None),
        ("blk.0.ssm_dt.bias", lambda w: w * torch.nan, None),
        ("blk.0.ffn_down_exps.weight", lambda w: w[[0, 1, 3, 2]], None),
        ("token_embd.weight", lambda w: w * (torch.arange(288) != 287)[:, None], None),
    ],
)
def test_converter_fault_fails_at_its_tensor(gate, file, name, fault, matches):
    change(file, name, fault)
    result = gate()
    assert not result.passed and result.first_failure.tap == name
    assert result.first_failure.matches == ((matches,) if matches else ())
    assert "also failing" not in result.first_failure.message


@pytest.mark.parametrize("role", VALUE_HEADS)
def test_value_heads_left_grouped(gate, file, role):
    change(file, f"blk.0.{role}", lambda w: reordered(w, role, (0, 2, 4, 1, 3, 5)))
    failure = gate().first_failure
    assert (failure.tap, failure.matches) == (f"blk.0.{role}", ("value heads left grouped, not tiled",))


def test_value_heads_tiled_the_wrong_way_round(gate, file):
    convert(random_checkpoint(), file, order=(0, 2, 4, 1, 3, 5))
    assert [clause.verdict for clause in gate().clauses] == ["pass", "pass", "fail", "fail", *NO_TOKENIZER]


def test_gate_and_up_exchanged(gate, file):
    change(file, EXPERTS, lambda w: w.roll(64, 1))
    failure = gate().first_failure
    assert failure.message.startswith("blk.1.ffn_gate_exps.weight expert 0 row")
    assert failure.matches == ("experts' gate and up exchanged",)


def test_one_wrong_row_of_one_expert_is_located(gate, file):
    values = file.values(EXPERTS)
    values[3, 64 + 9] = values[3, 64 + 10]
    file.put(EXPERTS, values, "Q4_0")
    assert gate().first_failure.message.startswith("blk.1.ffn_up_exps.weight expert 3 row 9 (Q4_0)")


@pytest.mark.parametrize(
    ("edit", "source"),
    [
        (lambda t: t.update({"blk.2.nextn.enorm.weight": t["blk.2.nextn.hnorm.weight"]}), "mtp.pre_fc_norm_hidden"),
        (lambda t: t.pop("blk.2.nextn.shared_head_norm.weight"), "model.norm"),
        (lambda t: t.pop("output.weight"), "model.embed_tokens"),
    ],
)
def test_a_tensor_taken_from_the_wrong_source_or_dropped(gate, file, edit, source):
    edit(file.tensors)
    assert gate().first_failure.matches == (f"taken from {source}.weight",)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda t: t.update({"model.layers.1.self_attn.q_proj.bias": torch.ones(4)}), "nothing for the checkpoint's"),
        (lambda t: t.pop("mtp.fc.weight"), "blk.2.nextn.eh_proj.weight: the checkpoint has no mtp.fc.weight"),
        (lambda t: t.update({"model.norm.weight": torch.ones(128)}), "is [128] in the checkpoint"),
    ],
)
def test_every_tensor_is_accounted_for(gate, folder, edit, cause):
    edit(tensors := random_checkpoint())
    save(tensors, folder)
    clause = gate().clauses[1]
    assert clause.verdict == "fail" and cause in clause.failure.message


def test_a_draft_may_be_left_out_but_not_lost(gate, file):
    file.drop("blk.2.ffn_up_shexp")
    assert "the NextN layer lacks blk.2.ffn_up_shexp.weight" in gate().first_failure.message
    without_draft(file)
    result = gate()
    assert_passes(result)
    assert "draft (19 tensors) was not compared" in result.notices[0]


@pytest.mark.parametrize(
    ("keys", "setting"),
    [
        ({"rope.freq_base": 1e6}, "rope_theta"),
        ({"rope.dimension_count": 64}, "partial_rotary_factor"),
        ({"attention.layer_norm_rms_epsilon": 1e-5}, "rms_norm_eps"),
        ({"expert_used_count": 3}, "num_experts_per_tok"),
        ({"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}, "rope_type"),
    ],
)
def test_wrong_key_in_the_header(gate, file, keys, setting):
    for key, value in keys.items():
        file.set(key, value)
    assert gate().first_failure.message.startswith(f"{setting} is ")


def test_without_a_config_its_clause_does_not_run(gate, folder):
    (folder / "config.json").unlink()
    assert [clause.verdict for clause in gate().clauses] == ["not_run", "pass", "pass", "pass", *NO_TOKENIZER]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.safetensors", None, "no .safetensors file"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("model.safetensors", np.int64(4096).tobytes() + b"{", "truncated"),
        ("config.json", b"{", "not JSON"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "b.safetensors"}}', "lacks b.safetensors"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "../m.gguf"}}', "outside its folder"),
        ("model.safetensors.index.json", b'{"weight_map": []}', "no weight_map"),
    ],
)
def test_bad_checkpoint_is_refused(gate, folder, name, content, cause):
    (folder / name).unlink(missing_ok=True)
    if content:
        (folder / name).write_bytes(content)
    with pytest.raises(BadInput, match=cause):
        gate()


def test_quantized_checkpoint_without_its_scales_is_refused(gate, folder):
    save({"lm_head.weight": torch.ones(4, 4).to(torch.float8_e4m3fn)}, folder)
    with pytest.raises(BadInput, match="lm_head is quantized, and the checkpoint lacks its weight_scale"):
        gate()


def test_each_fault_is_one_finding(gate, file):
    for name in ("blk.0.attn_norm.weight", "blk.1.attn_norm.weight", "blk.1.attn_q_norm.weight"):
        change(file, name, lambda w: w - 1)
    for name in ("blk.1.attn_output.weight", "blk.2.attn_output.weight", "blk.0.attn_gate.weight"):
        change(file, name, lambda w: -w)
    file.set("rope.freq_base", 1e6)
    assert [(finding.tap, finding.layers, finding.matches) for finding in gate().findings] == [
        ("rope_theta", (), ()),
        ("blk.0.attn_norm.weight", (0, 1), ("norm gains lack their +1",)),
        ("blk.0.attn_gate.weight", (0,), ()),
        ("blk.1.attn_output.weight", (1, 2), ()),
    ]


def test_a_source_in_mlx_layout_has_its_plus_one_already(gate, file, folder):
    save(in_mlx_layout(random_checkpoint()), folder)
    gains = [name for name in file.tensors if name.endswith("norm.weight") and "ssm" not in name]
    for name in gains:
        change(file, name, lambda w: w.bfloat16().float())
    assert_passes(gate())
    for name in gains:
        change(file, name, lambda w: w + 1)
    assert [finding.matches for finding in gate().findings] == [("+1 added to norm gains twice",)]


def swapped(items, first, second):
    items = list(items)
    items[first], items[second] = items[second], items[first]
    return items


@pytest.mark.parametrize(
    ("key", "edit", "cause"),
    [
        ("tokens", lambda tokens: swapped(tokens, 70, 71), "token 70 is "),
        ("token_type", lambda types: [1 if kind == 3 else kind for kind in types], "is normal in the file and control"),
        ("merges", lambda merges: swapped(merges, 0, 1), "merge 0 is "),
        ("merges", lambda merges: merges[:-1], "is None in the file"),
        ("pre", lambda _: "qwen2", "the pre-tokenizer is qwen2 in the file and qwen35"),
        ("eos_token_id", lambda _: 70, "EOS is 70 ("),
        ("eos_token_id", lambda _: 10_000, "EOS is 10000 in the file"),
        ("add_bos_token", lambda _: True, "add_bos_token is True in the file"),
    ],
)
def test_wrong_tokenizer_key(gate, file, folder, key, edit, cause):
    save_tokenizer(file.keys, folder)
    key = f"tokenizer.ggml.{key}"
    file.keys[key] = edit(file.keys.get(key))
    (finding,) = gate().findings
    assert finding.tap == key and cause in finding.message


def test_every_token_that_ends_generation_must_end_it_in_the_file(gate, file, folder):
    save_tokenizer(file.keys, folder)
    assert [clause.verdict for clause in gate().clauses] == ["pass"] * 8
    (folder / "generation_config.json").write_text('{"eos_token_id": [70]}')
    assert "token 70 (" in gate().first_failure.message
    file.keys["tokenizer.ggml.eot_token_id"] = 70
    (folder / "chat_template.jinja").write_text("another")
    result = gate()
    assert result.passed and result.notices == ["the file's chat template is not the checkpoint's"]


def test_what_a_file_shows_alone(file, tmp_path, device):
    def alone(name):
        return run(Request(open_model(file.write(tmp_path / name)), device))

    assert [clause.verdict for clause in alone("right").clauses] == ["not_run"] * 6 + ["pass"] * 2
    packed = file.tensors["blk.1.ffn_down_exps.weight"][0].copy()
    packed[3, 200, 18:20] = np.array([np.nan], "f2").view("u1")  # the second block's scale
    file.tensors["blk.1.ffn_down_exps.weight"] = packed, "Q4_0"
    change(file, "blk.2.attn_norm.weight", lambda w: w.index_fill(0, torch.tensor(7), torch.inf))
    change(file, "blk.0.ssm_a", lambda w: -w)
    scale, gain, decay = (finding.message for finding in alone("wrong").findings)
    assert scale.startswith("blk.1.ffn_down_exps.weight expert 3 row 200 column 32 (Q4_0) decodes to nan")
    assert scale.endswith(": 32") and gain.startswith("blk.2.attn_norm.weight row 0 column 7 (F32) decodes to inf")
    assert decay.startswith("blk.0.ssm_a is 1.") and "must not be positive" in decay


def test_a_checkpoint_alone_shows_a_scale_that_is_not_finite(tmp_path, device):
    tensors, name = random_checkpoint(), "model.layers.1.self_attn.k_proj.weight"
    scales = torch.ones(128, 1).index_fill(0, torch.tensor(9), torch.nan)
    tensors |= {name: tensors[name].to(torch.float8_e4m3fn), f"{name}_scale": scales}
    result = run(Request(open_model(save(tensors, tmp_path, MOE_CONFIG)), device))
    assert result.first_failure.message.startswith("blk.1.attn_k.weight row 9 column 0 (FP8_ROW) decodes to nan")


def test_command_exit_codes(file, folder, tmp_path):
    def command(name, checkpoint=folder):
        model = file.write(tmp_path / name)
        result = CliRunner().invoke(main, ["gate", "weights", "-m", model, "--checkpoint", checkpoint, "--json"])
        return result.exit_code, json.loads(result.stdout)

    assert command("good")[0] == 0
    assert CliRunner().invoke(main, ["gate", "weights", "-m", tmp_path / "good"]).exit_code == 0
    assert command("nowhere", tmp_path / "absent")[0] == 2
    change(file, "output_norm.weight", lambda w: w + 1)
    code, report = command("bad")
    assert (code, report["first_failure"]["tap"]) == (1, "output_norm.weight")
