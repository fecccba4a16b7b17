"""The ways in which one model is saved as a checkpoint."""

import json
from dataclasses import replace

import pytest
import torch
from checkpoint_writers import save_shards, separate_experts
from checkpoints import DENSE_CONFIG, DIMENSIONS, MOE_CONFIG, convert, random_checkpoint, save, save_tokenizer
from gguf_edits import Editable

from tapgate.gates.oracle.forward import forward
from tapgate.gates.oracle.weights import Weights, decoded
from tapgate.model.file import open_model
from tapgate.model.files import identity
from tapgate.model.text.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return open_model(save(random_checkpoint(), tmp_path_factory.mktemp("base"), MOE_CONFIG))


def assert_same_weights(model, other):
    ours, theirs = Weights(model, "cpu"), Weights(other, "cpu")
    assert model.tensors.keys() == other.tensors.keys()
    for name in model.tensors:
        assert torch.equal(ours.whole(name), theirs.whole(name)), name


def test_it_is_the_model_that_a_converter_makes_of_it(base, tmp_path):
    file = Editable.tiny(tmp_path / "m", **DIMENSIONS)
    convert(random_checkpoint(), file)
    converted = open_model(file.write(tmp_path / "converted"))
    assert base.spec == replace(converted.spec, context=4096, eps=1e-6)
    ours, theirs = Weights(base, "cpu"), Weights(converted, "cpu")
    assert {name: t.name for name, t in base.tensors.items()} == {name: t.name for name, t in converted.tensors.items()}
    for name, tensor in converted.tensors.items():
        allowed = {"F32": 1e-6, "Q8_0": 0.01, "Q4_0": 0.1}[tensor.type]
        assert (ours.whole(name) - theirs.whole(name)).norm() <= allowed * ours.whole(name).norm(), name


@pytest.mark.parametrize("sampled", [False, True])
def test_shards_prefix_and_separate_experts_change_nothing(base, tmp_path, monkeypatch, sampled):
    if sampled:
        monkeypatch.setattr(identity, "_WHOLE_BYTES", 0)
        monkeypatch.setattr(identity, "_RUN_BYTES", 512)
    tensors = separate_experts(random_checkpoint(), keep_fused=["layers.1"])
    tensors = {name.replace("model.", "model.language_model."): values for name, values in tensors.items()}
    tensors |= {"model.visual.merger.weight": torch.ones(4), "model.layers.1.self_attn.k_scale": torch.ones(1)}
    save_shards(tensors, tmp_path)
    config = {"model_type": "qwen3_5_moe", "text_config": MOE_CONFIG | {"model_type": "qwen3_5_moe_text"}}
    (tmp_path / "config.json").write_text(json.dumps(config, indent=1), "utf-16", newline="\r\n")
    model, unsharded = open_model(tmp_path), open_model(base.path).identity()
    assert_same_weights(model, base)
    assert model.identity() == unsharded and len(model.notices) == 2
    assert set(model.paths) == set(tmp_path.iterdir())

    tensors["model.language_model.layers.0.mlp.experts.3.up_proj.weight"][-1, -1] += 1
    save_shards(tensors, tmp_path)
    assert open_model(tmp_path).identity() != unsharded


@pytest.mark.parametrize(("dtype", "kind"), [(torch.float32, "F32"), (torch.float16, "F16")])
def test_other_float_types(tmp_path, dtype, kind):
    tensors = {name: values.to(dtype) for name, values in random_checkpoint().items()}
    weights = Weights(open_model(save(tensors, tmp_path, MOE_CONFIG)), "cpu")
    assert weights.model.tensors["output.weight"].type == kind
    assert torch.equal(weights.whole("output.weight"), tensors["lm_head.weight"].double())


def test_weights_are_the_same_when_read_in_parts(base, monkeypatch):
    whole = forward(base, range(8))["result_output"]
    monkeypatch.setitem(decoded.AT_ONCE, "cpu", 100 * 256)
    torch.testing.assert_close(forward(base, range(8))["result_output"], whole, rtol=0, atol=1e-12)


def test_dense_model_with_a_tied_head_and_no_draft(tmp_path):
    tensors = {name: values for name, values in random_checkpoint(dense=True).items() if name.startswith("model.")}
    model = open_model(save(tensors, tmp_path, DENSE_CONFIG | {"tie_word_embeddings": True}))
    assert (model.spec.architecture, model.tensors["output.weight"].name) == ("qwen35", "token_embd.weight")
    assert not model.spec.has_draft and "no mtp.* tensors" in model.no_draft_reason


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda t: t.pop("mtp.fc.weight"), "has no mtp.fc.weight"),
        (lambda t: t.update({"mtp.layers.1.input_layernorm.weight": torch.ones(256)}), "mtp.layers.1.input_layernorm"),
    ],
)
def test_the_trunk_opens_without_a_draft_that_we_cannot_compute(tmp_path, edit, reason):
    edit(tensors := random_checkpoint())
    model = open_model(save(tensors, tmp_path, MOE_CONFIG))
    assert not model.spec.has_draft and reason in model.no_draft_reason


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024},
        {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 1024,
            "beta_fast": 8.0,
            "attention_factor": 1.5,
        },
    ],
)
def test_scaled_rope_gives_the_logits_of_transformers(tmp_path, rope):
    from transformers import AutoModelForCausalLM

    save(random_checkpoint(dense=True), tmp_path, DENSE_CONFIG | {"rope_parameters": rope | {"rope_theta": 1000.0}})
    with torch.no_grad():
        theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)(torch.arange(48)[None]).logits[0]
    torch.testing.assert_close(
        forward(open_model(tmp_path), range(48))["result_output"].float(), theirs, rtol=0, atol=1e-4
    )


def test_tokenizer_template_and_sampling_come_under_ggufs_keys(plain, tmp_path):
    save_tokenizer(plain.metadata, save(random_checkpoint(), tmp_path, MOE_CONFIG))
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20}')
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    metadata, text = open_model(tmp_path).metadata, "the thé end<|im_end|>"
    ours, theirs = Tokenizer(metadata), Tokenizer(plain.metadata)
    assert ours.encode(text) == theirs.encode(text) and ours.stop_tokens == theirs.stop_tokens
    assert (metadata["general.sampling.temp"], metadata["tokenizer.chat_template"]) == (0.6, "{{ messages }}")


def test_code_in_the_folder_is_not_run(tmp_path):
    save(random_checkpoint(), tmp_path, MOE_CONFIG | {"auto_map": {"AutoConfig": "own.Config"}, "model_file": "own.py"})
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert forward(open_model(tmp_path), [1])["result_output"].isfinite().all()
    assert not (tmp_path / "ran").exists()
