import random
import struct
import tracemalloc

import numpy as np
import pytest
from gguf_edits import V, draft_only

from tapgate.model.errors import BadInput
from tapgate.model.file import open_model
from tapgate.model.files.gguf import shards
from tapgate.model.files.gguf.header import read_header
from tapgate.model.files.inspect import inspect_model

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 22663387424\n"


def refusal(path):
    with pytest.raises(BadInput) as caught:
        open_model(path)
    assert str(caught.value).startswith(f"{path}: ")
    return str(caught.value)


def start(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def text(value):
    return struct.pack("<Q", len(value)) + value


def array(kind, count):
    return start(keys=1) + text(b"k") + struct.pack("<IIQ", 9, kind, count)


def tensor(dims, kind=0, offset=0, name=b"t"):
    return text(name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, kind, offset)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (POINTER.encode(), "Git LFS pointer"),
        (POINTER.replace("\n", "\r\n").encode("utf-8-sig"), "Git LFS pointer"),
        (POINTER.encode("utf-16"), "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "a web page"),
        (text(b"{}"), "a safetensors file"),
        (b"PK\x03\x04", "not a GGUF file"),
        (b"GGUF", "truncated"),
        (start(version=1), "version 1"),
        (start(version=3 << 24), "big-endian"),
        (start(), "lacks general.architecture"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_model_is_named(tmp_path, content, cause):
    (tmp_path / "m").write_bytes(content)
    assert cause in refusal(tmp_path / "m")


def test_a_folder_and_a_missing_file(tmp_path):
    assert "a folder" in refusal(tmp_path)
    assert "no such file" in refusal(tmp_path / "absent")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (start(tensors=1 << 60), "tensors"),
        (start(keys=1 << 60), "metadata keys"),
        (start(keys=1) + struct.pack("<Q", 1 << 30), "bytes in a string"),
        (array(8, 1 << 28), "items in k"),
        (array(4, 1 << 62), "items in k"),
        (array(8, 3) + struct.pack("<Q", (1 << 64) - 1), "claims"),
        (array(9, 1), "value type 9"),
        (start(tensors=1) + text(b"t") + struct.pack("<I", 1 << 31), "dimensions"),
        (start(tensors=1) + tensor([1 << 62] * 4), "truncated"),
        (start(tensors=1) + tensor([8], offset=7), "not aligned"),
        (start(tensors=1) + tensor([100], kind=12), "a Q4_K block holds 256"),
        (start(tensors=2) + tensor([8]) * 2, "listed twice"),
        (start(tensors=2) + tensor([64]) + tensor([8], offset=32, name=b"u"), "overlaps u"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_corrupt_counts_are_refused_in_bounded_memory(tmp_path, content, cause):
    with (tmp_path / "m").open("wb") as sparse:
        sparse.write(content)
        sparse.truncate(4 << 30)  # large enough that its size bounds nothing
    tracemalloc.start()
    message = refusal(tmp_path / "m")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert cause in message and peak < 1 << 20


@pytest.mark.parametrize("length", [30, 2_000, 8_000, 1_000_000, -40])
def test_truncated_download(plain, tmp_path, length):
    (tmp_path / "m").write_bytes(plain.path.read_bytes()[:length])
    assert "truncated" in refusal(tmp_path / "m")


def test_no_damaged_header_gives_a_traceback(plain, tmp_path):
    whole, rng, path = plain.path.read_bytes(), random.Random(0), tmp_path / "m"
    end = min(entry.offset for entry in read_header(plain.path).entries.values())
    places = [*range(whole.index(b"tokenizer.ggml.tokens")), *range(whole.index(b"token_embd"), end, 8)]
    path.write_bytes(whole)
    refused = 0
    with path.open("r+b", buffering=0) as damaged:
        for at in rng.sample(places, 1000):
            damaged.seek(at)
            damaged.write(bytes([rng.choice([0, 1, 6, 7, 8, 9, 128, 255])]))
            refused += not inspect_model(path).can_run
            damaged.seek(at)
            damaged.write(whole[at : at + 1])
    assert refused > 500


def trimmed_draft_file(file):
    draft_only(file)
    file.put("output.weight", np.ones((64, 256)))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda f: f.keys.update({"general.architecture": "qwen3moe"}), "architecture 'qwen3moe' is not supported"),
        (lambda f: f.keys.update({"general.architecture": "clip"}), "vision projector"),
        (lambda f: f.keys.update({"general.type": "adapter"}), "LoRA adapter"),
        (lambda f: f.keys.update({"prism.hadamard.version": 1}), "Hadamard-rotated"),
        (lambda f: f.put("blk.0.ffn_up_exps.scale", np.ones(4)), "per-tensor .scale tensors"),
        (lambda f: f.put("blk.1.attn_k.weight", np.ones((128, 256)), "TQ1_0"), "attn_k.weight is stored as TQ1_0"),
        (lambda f: f.put("blk.1.attn_q.bias", np.ones(512)), "as we compute it: blk.1.attn_q.bias"),
        (lambda f: f.put("blk.1.attn_qkv.weight", np.ones((768, 256))), "both fused and in parts"),
        (lambda f: f.drop("blk.1.attn_v"), "missing tensors: blk.1.attn_v.weight"),
        (lambda f: f.drop(""), "no tensors"),
        (lambda f: f.put("blk.0.ssm_out.weight", np.ones((128, 512))), "it is [128, 512] and should be [256, 256]"),
        (lambda f: f.put("output.weight", np.ones((64, 256))), "output.weight contradicts the metadata"),
        (draft_only, "only a draft: give it with -md"),
        (trimmed_draft_file, "trimmed draft head"),
    ],
)
def test_what_we_do_not_compute_is_refused_by_name(file, tmp_path, edit, cause):
    edit(file)
    assert cause in refusal(file.write(tmp_path / "m"))


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("embedding_length", None, "lacks qwen35moe.embedding_length"),
        ("embedding_length", "256", "whole number"),
        ("embedding_length", 512, "contradicts the metadata"),
        ("block_count", 1 << 30, "no model has so many"),
        ("nextn_predict_layers", 3, "leaves no trunk"),
        ("expert_count", 5, "contradicts the metadata"),
        ("expert_used_count", 9, "only 4 experts"),
        ("expert_group_count", 2, "groups of experts"),
        ("attention.head_count", 0, "at least 1"),
        ("attention.head_count_kv", 3, "must divide"),
        ("attention.head_count_kv", [0, 2, 4], "layers of different sizes"),
        ("attention.value_length", 32, "equal the key length"),
        ("attention.causal", False, "only causal"),
        ("attention.layer_norm_rms_epsilon", float("nan"), "finite"),
        ("attention.recurrent_layers", [True], "a flag for each block"),
        ("rope.dimension_count", 128, "at most the head's 64"),
        ("rope.dimension_sections", [8, 0, 0, 0], "unturned"),
        ("rope.scaling.type", "longrope", "only none, linear and yarn"),
        ("ssm.inner_size", 128, "contradicts 4 value heads of 64"),
        ("ssm.group_count", 3, "must divide"),
        ("ssm.v_head_reordered", False, "grouped order"),
    ],
)
def test_bad_key(file, tmp_path, key, value, cause):
    file.set(key, value)
    assert cause in refusal(file.write(tmp_path / "m"))


def test_unknown_type_is_refused_by_number(plain, tmp_path):
    entry = tensor([256, 288], kind=14, name=b"output.weight")[:-8]
    (tmp_path / "m").write_bytes(plain.path.read_bytes().replace(entry, entry[:-4] + struct.pack("<I", 142)))
    assert "output.weight is stored as unknown type 142" in refusal(tmp_path / "m")


def test_shards_that_are_missing_cut_renamed_or_mixed(file, tmp_path):
    paths = file.write_shards(tmp_path / "a", 20, 20)
    others = file.write_shards(tmp_path / "b", 20, 10)
    last = paths[2].read_bytes()
    paths[2].unlink()
    assert "missing shard 3 of 3, a-00003-of-00003.gguf" in refusal(paths[0])
    paths[2].write_bytes(last[:-100])
    assert "shard 3 of 3, a-00003-of-00003.gguf: truncated" in refusal(paths[0])
    paths[2].write_bytes(paths[1].read_bytes())
    assert "renamed or mixed" in refusal(paths[0])
    paths[2].write_bytes(others[2].read_bytes())
    assert "is in two shards" in refusal(paths[0])
    paths[2].write_bytes(last)
    paths[1].write_bytes(others[1].read_bytes())
    assert "hold 48 tensors and declare 58" in refusal(paths[0])
    assert "the others cannot be found" in refusal(paths[0].rename(tmp_path / "model.gguf"))


def test_limits_hold_for_all_shards_together(file, tmp_path, monkeypatch):
    paths = file.write_shards(tmp_path / "a", 20, 20)
    monkeypatch.setattr(shards, "MAX_HEADER_BYTES", read_header(paths[0]).header_bytes + 1)
    assert "the shards' headers together pass the limit" in refusal(paths[0])
    file.keys["split.count"] = 99_999
    assert "99,999 shards, and the limit is 4,096" in refusal(file.write(tmp_path / "b-00001-of-99999.gguf"))


def test_a_tensor_name_that_is_not_utf8_is_shown(plain, tmp_path):
    (tmp_path / "m").write_bytes(plain.path.read_bytes().replace(b"output.weight", b"outp\xfct.weight", 1))
    assert "outp\ufffdt.weight" in refusal(tmp_path / "m")


def test_merged_shards_are_one_file(file, tmp_path):
    file.keys |= {"split.no": (0, V.UINT16), "split.count": (0, V.UINT16)}
    assert open_model(file.write(tmp_path / "m")).spec.has_draft
