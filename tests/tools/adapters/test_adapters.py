"""`--engine`, `record` and `hooked` on the real transformers and mlx-lm."""

import json
import shutil
import sys

import checkpoints
import pytest
import torch
from foreign_runs import faults_in, tapgate, tokens
from safetensors.torch import load_file

from tapgate.gates import assert_taps
from tapgate.model.errors import BadInput
from tapgate.refsets.store.reader import open_set
from tapgate.tools.adapters import hooked, record

transformers = pytest.importorskip("transformers")
mx = pytest.importorskip("mlx.core")
mlx_utils = pytest.importorskip("mlx_lm.utils")
mlx_qwen = pytest.importorskip("mlx_lm.models.qwen3_5")

TOKENS = [321, 754, 360, 14, 631, 314, 261, 336, 294, 16, 400, 455, 631, 16, 400, 201]
SHORT = tokens(TOKENS)


def faults(engine, model, *arguments):
    return faults_in("--engine", engine, "-m", model, *arguments)


def test_transformers_passes_from_its_own_files(checkpoint):
    assert faults("transformers", checkpoint) == []


@pytest.mark.parametrize("kind", ["bf16", "4-bit"])
def test_mlx_passes_from_its_own_files(mlx_checkpoints, kind):
    assert faults("mlx", mlx_checkpoints[kind], *SHORT) == []


@pytest.mark.parametrize("engine", ["transformers", "mlx"])
def test_a_dense_model_with_three_value_heads_to_a_key_head_passes_in_f32(tmp_path, engine):
    tensors = {name: tensor.float() for name, tensor in checkpoints.random_checkpoint(dense=True).items()}
    config = {"model_type": "qwen3_5_text", "intermediate_size": 64, "full_attention_interval": 2, "dtype": "float32"}
    folder = checkpoints.save(
        tensors, tmp_path / "dense", checkpoints.CONFIG | config | {"max_position_embeddings": 64}
    )
    assert faults(engine, folder, "--tokens", "5,9,200,17,3,3,80", "--chunk", 2) == []


def test_a_set_from_transformers_holds_a_rollback_and_says_how_it_was_made(checkpoint, tmp_path):
    result = tapgate("dump", "--engine", "transformers", "-m", checkpoint, "--dest", tmp_path, *SHORT, "--dtype", "f32")
    assert result.exit_code == 0, result.output
    taps = open_set(tmp_path)
    assert [(step.rows, step.keep) for step in taps.steps] == [(9, 9), (7, 7), (1, 1), (4, 2), (1, 1)]
    assert (taps.info.producer.name, taps.info.precision.activations, taps.info.precision.kv) == (
        "transformers",
        "f32",
        "f32",
    )
    assert {"state_predelta-0", "conv_states-0", "new_state-2", "gate-1", "Kcur-3", "ffn_moe_topk-3"} <= set(
        taps.names(4)
    )
    assert assert_taps(tmp_path, checkpoint).passed


def test_transformers_fails_at_a_wrong_l2_norm(checkpoint, monkeypatch):
    modeling = transformers.models.qwen3_5_moe.modeling_qwen3_5_moe
    monkeypatch.setattr(modeling, "l2norm", lambda x, dim, eps: x / x.abs().sum(dim, keepdim=True))
    taps = faults("transformers", checkpoint, *SHORT, "--layers", 0)
    assert taps[0] == "attn_output-0" and set(taps) <= {"attn_output-0", "new_state-0", "state_predelta-0"}


def test_transformers_fails_at_a_state_that_is_not_rolled_back(checkpoint, monkeypatch):
    layer = transformers.cache_utils.LinearAttentionLayer
    crop = layer.crop

    def keep_the_last_state(cache, rows):
        last = cache.recurrent_states[0].clone()
        crop(cache, rows)
        cache.recurrent_states[0] = last

    monkeypatch.setattr(layer, "crop", keep_the_last_state)
    assert faults("transformers", checkpoint, *SHORT, "--layers", 0) == ["state_predelta-0"]


def test_mlx_in_bf16_fails_at_a_wrong_rope_pairing(mlx_checkpoints, monkeypatch):
    rope = mx.fast.rope
    monkeypatch.setattr(mx.fast, "rope", lambda *given, **named: rope(*given, **named | {"traditional": True}))
    taps = faults("mlx", mlx_checkpoints["bf16"], *SHORT, "--layers", "2,3")
    assert taps[0] == "Qcur-3" and set(taps) <= {"Qcur-3", "Kcur-3"}


def test_mlx_in_4_bits_fails_at_experts_that_lose_their_biases(mlx_checkpoints, monkeypatch):
    matmul = mx.gather_qmm
    monkeypatch.setattr(
        mx, "gather_qmm", lambda x, w, scales, biases, **named: matmul(x, w, scales, 0 * biases, **named)
    )
    assert faults("mlx", mlx_checkpoints["4-bit"], *SHORT, "--layers", 0) == ["ffn_moe_down-0"]


def test_mlx_rounds_a_hugging_face_checkpoints_norm_gains(checkpoint, mlx_checkpoints):
    """It adds their 1 in bf16. Its own converted files hold the rounded gains, and so pass."""
    taps = faults("mlx", checkpoint, *SHORT, "--dtype", "f32", "--layers", 0)
    assert taps[0] == "attn_norm-0" and all("norm" in tap or tap == "h_nextn" for tap in taps)
    assert faults("mlx", mlx_checkpoints["bf16"], *SHORT, "--dtype", "f32", "--layers", 0) == []


def test_record_gates_a_modified_model_and_leaves_it_as_it_was(checkpoint):
    network = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    rope = sys.modules[type(network).__module__].apply_rotary_pos_emb
    network.model.layers[2].linear_attn.in_proj_z.register_forward_hook(lambda _module, _given, z: 1.001 * z)
    with pytest.raises(AssertionError, match="z-2 step 0"):
        assert_taps(record(network, checkpoint, "def get(self, key):"), checkpoint)
    assert sys.modules[type(network).__module__].apply_rotary_pos_emb is rope
    assert not network.model.layers[0].linear_attn._forward_pre_hooks
    with pytest.raises(BadInput, match="holds 2 sequences"), hooked(network, checkpoint):
        network(torch.tensor([TOKENS, TOKENS]))


def test_hooked_taps_the_callers_own_passes_in_mlx(mlx_checkpoints):
    folder = mlx_checkpoints["4-bit"]
    network, _ = mlx_utils.load_model(folder, model_config={"model_type": "qwen3_5_moe"})
    caches, untapped = [network.make_cache(), network.make_cache()], network(mx.array([TOKENS[:5]]))
    with hooked(network, folder) as recorder:
        for slot, ids in ((0, TOKENS[:5]), (1, TOKENS[8:11]), (0, TOKENS[5:6])):
            with recorder.step(ids, slot=slot):
                network(mx.array([ids]), cache=caches[slot])
    assert assert_taps(recorder, folder).passed
    assert recorder.read(0, "result_output").tolist() == untapped.tolist()
    assert type(network.layers[0]) is mlx_qwen.DecoderLayer


@pytest.mark.parametrize("engine", ["transformers", "mlx"])
def test_code_in_a_checkpoint_is_not_run(checkpoint, tmp_path, engine):
    folder = shutil.copytree(checkpoint, tmp_path / "custom")
    (folder / "custom_generate").mkdir()
    for name in ("custom.py", "custom_generate/generate.py"):
        (folder / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    custom = {"model_file": "custom.py", "auto_map": {"AutoConfig": "custom.C", "AutoModelForCausalLM": "custom.M"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | custom))
    result = tapgate("dump", "--engine", engine, "-m", folder, "--dest", tmp_path / "set", "--tokens", "1")
    assert result.exit_code == 0 and not (tmp_path / "ran").exists()


def test_each_engine_refuses_files_and_steps_that_it_cannot_run(checkpoint, mlx_checkpoints, tmp_path):
    tapgate("dump", "--engine", "transformers", "-m", checkpoint, "--dest", tmp_path / "rollback", "--tokens", "1")
    for arguments, cause in (
        (("--engine", "transformers"), "runs a checkpoint"),
        (("--engine", "transformers", "-m", mlx_checkpoints["bf16"]), "use --engine mlx"),
        (("--engine", "llama.cpp", "-m", checkpoint), "reads only GGUF files"),
        (("--engine", "mlx", "-m", checkpoint, "--like", tmp_path / "rollback"), "cannot roll back"),
    ):
        result = tapgate("dump", "--dest", tmp_path / "set", *arguments)
        assert result.exit_code == 2 and cause in result.stderr.splitlines()[-1]


def test_a_config_that_transformers_would_misread_is_refused_before_it_allocates(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", None)
    config = shutil.copytree(checkpoint, tmp_path / "flat") / "config.json"
    config.write_text(config.read_text().replace("qwen3_5_moe_text", "qwen3_5_moe"))
    result = tapgate("compare", "--engine", "transformers", "-m", config.parent)
    assert result.exit_code == 2 and "model_type qwen3_5_moe does not fit" in result.stderr


@pytest.mark.parametrize("engine", ["transformers", "mlx"])
def test_a_multimodal_checkpoint_passes(checkpoint, tmp_path, engine):
    """The released layout. It is in f32 here, where mlx-lm adds the norm gains' 1 without harm."""
    tensors = load_file(checkpoint / "model.safetensors")
    tensors = {name.replace("model.", "model.language_model.", 1): tensor.float() for name, tensor in tensors.items()}
    text = json.loads((checkpoint / "config.json").read_text()) | {"dtype": "float32"}
    config = {"model_type": "qwen3_5_moe", "text_config": text, "vision_config": {"depth": 1}, "dtype": "float32"}
    folder = checkpoints.save(tensors | {"model.visual.pos_embed.weight": torch.zeros(4, 4)}, tmp_path / "vl", config)
    assert faults(engine, folder, "--tokens", "5,9,200", "--layers", "0,3") == []


def test_a_missing_framework_is_exit_69(checkpoint, monkeypatch):
    monkeypatch.delitem(sys.modules, "tapgate.tools.adapters.mlx", raising=False)
    monkeypatch.setitem(sys.modules, "mlx.core", None)
    result = tapgate("compare", "--engine", "mlx", "-m", checkpoint)
    assert result.exit_code == 69 and "pip install 'tapgate[mlx]'" in result.stderr
