import json
import tracemalloc

import pytest
import torch
from checkpoints import MOE_CONFIG, random_checkpoint, save

from tapgate.model.errors import BadInput
from tapgate.model.file import open_model
from tapgate.model.files import limits
from tapgate.model.files.hf import checkpoint
from tapgate.refsets.defaults import MODEL

Q = "model.layers.1.self_attn.q_proj"


@pytest.fixture
def folder(tmp_path):
    return save(random_checkpoint(), tmp_path / "hf", MOE_CONFIG)


def refusal(folder, *draft):
    with pytest.raises(BadInput) as caught:
        open_model(folder, *draft)
    assert str(caught.value).startswith(f"{folder}: ")
    return str(caught.value)


def quantized(method, **settings):
    return {"quantization_config": {"quant_method": method, **settings}}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "llama"}, "model_type 'llama' is not supported"),
        ({"hidden_size": None}, "config.json lacks hidden_size"),
        ({"hidden_size": "256"}, "hidden_size is '256': it must be a whole number"),
        ({"hidden_size": 512}, "model.embed_tokens.weight is [288, 256] in the checkpoint, and should be [288, 512]"),
        ({"num_hidden_layers": 10**6}, "the limit is 4,096"),
        ({"num_experts": 10**9}, "the limit is 65,536"),
        ({"num_key_value_heads": 3}, "num_key_value_heads is 3: it must divide"),
        ({"layer_types": ["sliding_attention"] * 2}, "each must be one of full_attention"),
        ({"hidden_act": "gelu"}, "hidden_act is gelu"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type is sigmoid"),
        ({"linear_value_head_dim": 64}, "linear_value_head_dim is 64"),
        ({"rope_scaling": {"type": "dynamic"}}, "rope_type is dynamic"),
        (quantized("bitsandbytes"), "quantization method 'bitsandbytes'"),
        (quantized("fp8", fmt="e5m2"), "FP8 format 'e5m2'"),
        (quantized("gptq", checkpoint_format="marlin"), "GPTQ checkpoint format 'marlin'"),
        (quantized("awq", version="GEMV"), "AWQ version 'gemv'"),
        (quantized("modelopt", quant_algo="NVFP4_AWQ"), "ModelOpt algorithm 'NVFP4_AWQ'"),
        (
            quantized("modelopt", quant_algo="MIXED_PRECISION", quantized_layers={Q: {"quant_algo": "MXFP8"}}),
            "ModelOpt algorithm 'MXFP8'",
        ),
        (quantized("compressed-tensors", format="int-quantized", config_groups={"a": {}}), "format 'int-quantized'"),
        (quantized("compressed-tensors", transform_config={"a": {}}), "Hadamard"),
        ({"quantization": {"bits": 4, "group_size": 32, "mode": "mxfp4"}}, "MLX quantization mode 'mxfp4'"),
    ],
)
def test_bad_config(folder, settings, cause):
    (folder / "config.json").write_text(json.dumps(MOE_CONFIG | settings))
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda t: t.pop("lm_head.weight"), "does not tie it"),
        (lambda t: t.pop(f"{Q}.weight"), f"has no {Q}.weight"),
        (lambda t: t.update({f"{Q}.bias": torch.ones(512)}), f"as we compute it: {Q}.bias"),
        (lambda t: t.update({f"{Q}.pre_quant_scale": torch.ones(256)}), "pre_quant_scale"),
        (lambda t: t.update({f"{Q}.weight": torch.ones(512, 256).char()}), "is I8 [512, 256], which fits no supported"),
        (lambda t: t.update({f"{Q}.weight": torch.ones(512, 256).to(torch.float8_e4m3fn)}), "lacks its weight_scale"),
        (lambda t: t.update({"model.language_model.norm.weight": torch.ones(256)}), "model.norm.weight twice"),
    ],
)
def test_bad_tensors(folder, edit, cause):
    edit(tensors := random_checkpoint())
    assert cause in refusal(save(tensors, folder, MOE_CONFIG))


def test_folders_that_hold_something_else(folder):
    assert "-md goes with a GGUF file" in refusal(folder, MODEL)
    assert "name the file itself" in refusal(MODEL.parent)
    (folder / "config.json").unlink()
    assert "no config.json" in refusal(folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "pickled weights can run code" in refusal(folder)


def test_truncated_shard(folder):
    shard = folder / "model.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    assert "model.safetensors: truncated" in refusal(folder)


def header(text):
    return len(text).to_bytes(8, "little") + text


def entry(start=0, end=4, dtype="F32", shape=(1,)):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


MANY = b'{"a":[' + b"[]," * (limits.MAX_JSON_VALUES // 2 + 1) + b"0]}"
INDEX, SHARD = "model.safetensors.index.json", "model.safetensors"


@pytest.mark.parametrize(
    ("name", "content", "size", "cause"),
    [
        ("config.json", b"{", 4 << 30, "the limit is 134,217,728"),
        (INDEX, b"{", 4 << 30, "the limit is 134,217,728"),
        ("config.json", MANY, 0, "the limit of 4,194,304 values"),
        ("config.json", b'{"a":' * 33 + b"0" + b"}" * 33, 0, "the limit of 32 levels"),
        ("config.json", b"[" * 100_000, 0, "the limit of 32 levels"),
        ("config.json", b'{"hidden_size": ' + b"9" * 100_000 + b"}", 0, "not JSON"),
        ("config.json", b'{"a": "\xe8"}', 0, "not JSON"),
        ("config.json", b"version https://git-lfs.github.com/spec/v1\n", 0, "Git LFS pointer"),
        (INDEX, json.dumps({"weight_map": {n: str(n) for n in range(5000)}}).encode(), 0, "5,000 shards"),
        (INDEX, b'{"weight_map": {"a": "\\ud800\\u0000"}}', 0, "lacks \\ud800\\x00"),
        (SHARD, (1 << 31).to_bytes(8, "little") + b"{", 4 << 30, "the limit for all shards"),
        (SHARD, header(MANY), 0, "the limit of 4,194,304 values"),
        (SHARD, header(json.dumps({"a": entry(shape=[1 << 40] * 8)}).encode()), 4 << 30, "contradict"),
        (SHARD, header(json.dumps({"a": entry(), "b": entry(2, 6)}).encode()), 4 << 30, "a overlaps b"),
        (SHARD, header(json.dumps({"a": entry(dtype="F6_E2M3")}).encode()), 4 << 30, "type F6_E2M3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_past_a_limit_it_is_refused_in_bounded_memory(folder, name, content, size, cause):
    with (folder / name).open("wb") as sparse:
        sparse.write(content)
        sparse.truncate(size or len(content))
    tracemalloc.start()
    message = refusal(folder)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert cause in message and peak < len(content) + (2 << 20)


def test_limit_on_tensors(folder, monkeypatch):
    monkeypatch.setattr(checkpoint, "MAX_TENSORS", 54)
    assert "the limit of 54 tensors" in refusal(folder)
