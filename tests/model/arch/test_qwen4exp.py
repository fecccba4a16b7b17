import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from checkpoint_export import config_of, export, tensors_of
from checkpoints import save
from gguf_edits import Editable, V

from tapgate.gates.oracle.weights.checkpoint import CheckpointSource
from tapgate.model.arch.qwen4exp import TABLE
from tapgate.model.errors import BadInput
from tapgate.model.file import open_model
from tapgate.model.spec import Indexer
from tapgate.tools.fixture import tiny_model

NGRAM = "model.layers.1.ple.ple_embedding"


@pytest.fixture(scope="module")
def parsed(qwen4exp):
    return Editable.read(qwen4exp.path)


@pytest.fixture
def file(parsed):
    return parsed.copy()


@pytest.fixture
def saved(qwen4exp):
    return tensors_of(qwen4exp)


def values(model, name):
    return torch.tensor(np.array(model.raw(name)).view(np.float32)).reshape(model.tensors[name].shape)


def test_merged_projections_and_a_padded_table_are_the_same_model(qwen4exp, file, tmp_path):
    merges = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
    merges |= {f"hc_{at}_down_inject": (f"hc_{at}_down", f"hc_{at}_inject") for at in ("attn", "ffn")}
    for merged, parts in merges.items():
        file.fuse(*(f"blk.1.{role}.weight" for role in (merged, *parts)))
    file.put(TABLE, np.pad(file.values(TABLE), ((0, 50), (0, 0))))
    assert open_model(file.write(tmp_path / "m")).identity() == qwen4exp.identity()


def test_a_draft_in_its_own_file_needs_no_table_and_keeps_its_own_block_size(qwen4exp, file, tmp_path):
    draft = file.copy()
    draft.drop(("blk.0.", "blk.1.", "blk.2.", "output_hc", TABLE))
    draft.set("ple.layers", None)
    file.drop("blk.3.")
    file.set("attention.compress_ratios", [0, 0, 4, 0])
    assert open_model(file.write(tmp_path / "m"), draft.write(tmp_path / "draft")).identity() == qwen4exp.identity()


def test_the_hash_constants_enter_the_identity(qwen4exp, file, tmp_path):
    file.set("ple.layer_multipliers", [3, 5, 7])
    assert open_model(file.write(tmp_path / "m")).identity() != qwen4exp.identity()


def test_a_multiplier_keeps_all_of_its_64_bits(file, tmp_path):
    file.set("ple.layer_multipliers", ([2**64 - 1, 5, 7], V.ARRAY, V.UINT64))
    assert open_model(file.write(tmp_path / "m")).spec.ngram.multipliers == (2**64 - 1, 5, 7)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("hyper_connection.count", 1, "at least 2"),
        ("attention.indexer.key_length", 8, "RoPE rotates 16"),
        ("attention.compress_ratios", [0, 0, 3, 3], "divide the budget"),
        ("attention.compress_ratios", [0, 0, 4, 2], "different sizes"),
        ("attention.compress_ratios", [4], "each of 3 layers"),
        ("ple.layers", [2], "before a delta layer"),
        ("ple.layers", [0, 1], "only one"),
        ("ple.layers", [3], "from 0 to 2"),
        ("ple.ngram_size", 1 << 20, "the limits are"),
        ("ple.layer_multipliers", [3, 5], "3 or more"),
        ("ple.head_vocab_sizes", [0] * 8, "needs a row"),
        ("ple.head_offsets", [0.5] * 8, "whole number"),
        ("ple.head_offsets", [1 << 20] * 8, "shape of per_layer_token_embd"),
        ("ple.eos_token_id", None, "lacks qwen4exp.ple.eos_token_id"),
    ],
)
def test_bad_keys_are_named(file, tmp_path, key, value, cause):
    file.set(key, value)
    with pytest.raises(BadInput, match=cause):
        open_model(file.write(tmp_path / "m"))


@pytest.mark.parametrize("shards", [1, 128])
def test_a_checkpoint_gives_the_tensors_of_its_gguf(qwen4exp, tmp_path, shards):
    model = open_model(export(qwen4exp, tmp_path / "hf", shards=shards))
    assert model.spec == qwen4exp.spec and model.tensors.keys() == qwen4exp.tensors.keys()
    source = CheckpointSource(model, "cpu")
    for name in (name for name, stored in qwen4exp.tensors.items() if stored.type == "F32"):
        torch.testing.assert_close(source.read(name), values(qwen4exp, name), msg=name)


def test_what_transformers_saves_is_read(qwen4exp, tmp_path):
    transformers = pytest.importorskip("transformers")
    load = transformers.AutoModelForCausalLM.from_pretrained
    network, unmatched = load(export(qwen4exp, tmp_path / "ours"), output_loading_info=True)
    assert not any(unmatched.values())
    network.save_pretrained(tmp_path / "theirs")
    assert "indexed_attention" in json.loads((tmp_path / "theirs" / "config.json").read_text())["layer_types"]
    model = open_model(tmp_path / "theirs")
    assert model.spec == replace(qwen4exp.spec, has_draft=False)
    assert torch.equal(CheckpointSource(model, "cpu").read(TABLE), values(qwen4exp, TABLE))


def test_llama_cpp_agrees_with_transformers_on_a_fixture_past_the_indexers_budget(tmp_path):
    """The pinned llama.cpp has no draft for it, and takes whole blocks only where the tail is three keys long."""
    llama_cpp, transformers = pytest.importorskip("llama_cpp"), pytest.importorskip("transformers")
    sizes = {"architecture": "qwen4exp", "has_draft": False, "value_heads": 6, "expert_width": 32}
    model, tokens = tiny_model(tmp_path / "m", "F32", **sizes), list(range(200, 223))
    llama = llama_cpp.Llama(str(model.path), n_ctx=64, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False)
    llama.eval(tokens)
    dense = export(replace(model, spec=replace(model.spec, indexer=Indexer(4, 32, 64))), tmp_path / "dense")
    with torch.no_grad():
        sparse, dense = (
            transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([tokens])).logits[0].numpy()
            for folder in (export(model, tmp_path / "sparse"), dense)
        )
    assert np.abs(sparse - dense)[:11].max() < 1e-5 and np.abs(sparse - dense)[11:].max(1).min() > 0.02
    rows = [*range(11), 14, 18, 22]
    assert np.abs(llama.scores[rows] - sparse[rows]).max() < 2e-3


def test_the_shards_of_an_fp8_table_share_one_scale(qwen4exp, saved, tmp_path):
    saved |= {name: rows.to(torch.float8_e4m3fn) for name, rows in saved.items() if ".shard_" in name}
    saved[f"{NGRAM}.ngram_embedding.weight_scale"] = torch.tensor([0.25])
    model, rows = open_model(save(saved, tmp_path / "hf", config_of(qwen4exp.spec))), np.array([8000, 3, 700])
    expected = 0.25 * values(qwen4exp, TABLE)[rows].to(torch.float8_e4m3fn).float()
    assert torch.equal(CheckpointSource(model, "cpu").read(TABLE, rows), expected)


def test_config_json_is_read_as_transformers_reads_it(qwen4exp, saved, tmp_path):
    config = config_of(qwen4exp.spec) | {"eos_token_id": [7, 9], "output_gate_type": None}
    spec = open_model(save(saved, tmp_path / "hf", config)).spec
    assert (spec.ngram.eos, spec.delta_gate) == (7, "silu")


@pytest.mark.parametrize(
    ("lost", "settings", "cause"),
    [
        (f"{NGRAM}.ngram_embedding.shard_5.weight", {}, "hold 325 rows, and the table needs 8,214"),
        (f"{NGRAM}.layer_multipliers", {}, "lacks layer_multipliers"),
        (None, {"ple_layer_ids": [3]}, "ple_layer_ids, counted from 0, is"),
        (None, {"ple_layer_ids": "2"}, "must be a list"),
        (None, {"indexer_n_heads": 2}, r"index_qk_proj.weight is \[160, 128\]"),
        (None, {"indexer_budget": None}, "lacks indexer_budget"),
        (None, {"output_gate_type": "tanh"}, "output_gate_type is tanh"),
    ],
)
def test_a_bad_checkpoint_is_refused(qwen4exp, saved, tmp_path, lost, settings, cause):
    saved.pop(lost, None)
    with pytest.raises(BadInput, match=cause):
        open_model(save(saved, tmp_path / "hf", config_of(qwen4exp.spec) | settings))
