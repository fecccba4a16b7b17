import gguf
import numpy as np
import pytest
from gguf_edits import Editable, V, as_ollama, draft_only, fuse_all, without_draft

from tapgate.model.errors import BadInput
from tapgate.model.file import open_model
from tapgate.model.files import identity
from tapgate.model.files.gguf.types import TYPES
from tapgate.model.spec import Yarn
from tapgate.refsets.defaults import MODEL
from tapgate.tools.fixture import tiny_model


def assert_same_model(model, plain):
    assert model.spec == plain.spec
    assert model.tensors.keys() == plain.tensors.keys()
    for name, stored in plain.tensors.items():
        assert (model.tensors[name].type, model.tensors[name].shape) == (stored.type, stored.shape)
        assert np.array_equal(model.raw(name), plain.raw(name)), name
    assert model.identity() == plain.identity()


def test_keys_and_bytes_are_those_that_the_gguf_package_reads():
    model, theirs = open_model(MODEL), Editable.read(MODEL)
    assert dict(model.metadata) == theirs.keys
    for name, (packed, kind) in theirs.tensors.items():
        assert model.tensors[name].type == kind
        assert np.array_equal(np.squeeze(model.raw(name)), packed)


def test_type_table_is_the_gguf_packages():
    for name, kind in TYPES.items():
        theirs = gguf.GGMLQuantizationType[name]
        assert kind == (theirs.value, *gguf.GGML_QUANT_SIZES[theirs])


def test_identity_follows_weights_and_maths_but_not_labels(plain, file, tmp_path):
    file.keys["general.name"] = "another name"
    assert open_model(file.write(tmp_path / "a")).identity() == plain.identity()
    other = file.copy()
    other.set("rope.freq_base", 5e6)
    assert open_model(other.write(tmp_path / "b")).identity() != plain.identity()
    file.tensors["blk.1.ffn_up_exps.weight"] = (packed := plain.raw("blk.1.ffn_up_exps.weight").copy()), "Q4_K"
    packed[2, 77, 50] ^= 1
    assert open_model(file.write(tmp_path / "c")).identity() != plain.identity()


def test_sampled_identity_ignores_layout_and_reaches_the_last_row(plain, file, tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_WHOLE_BYTES", 0)
    monkeypatch.setattr(identity, "_RUN_BYTES", 512)
    fuse_all(file)
    sampled = open_model(plain.path).identity()
    assert open_model(file.write(tmp_path / "a")).identity() == sampled
    packed, kind = file.tensors["blk.0.ffn_gate_up_exps.weight"]
    packed[-1, -1, -1] ^= 1
    assert kind == "Q4_K" and open_model(file.write(tmp_path / "b")).identity() != sampled


def wide_alignment(file):
    file.keys["general.alignment"] = (256, V.UINT32)


def flat_shared_gate(file):
    file.put("blk.0.ffn_gate_inp_shexp.weight", file.values("blk.0.ffn_gate_inp_shexp.weight")[0])


def interval_only(file):
    file.set("attention.recurrent_layers", None)


@pytest.mark.parametrize("edit", [fuse_all, as_ollama, wide_alignment, flat_shared_gate, interval_only])
def test_layout_gives_the_same_model(plain, file, tmp_path, edit):
    edit(file)
    assert_same_model(open_model(file.write(tmp_path / "sha256-0123")), plain)


@pytest.mark.parametrize("first", [0, 20])
def test_shards_open_from_any_one(plain, file, tmp_path, first):
    paths = file.write_shards(tmp_path / "model [v2]", first, 20)
    for path in paths:
        assert open_model(path).path == paths[0]
        assert_same_model(open_model(path), plain)


def test_shards_open_through_links_either_way(plain, file, tmp_path):
    paths = file.write_shards(tmp_path / "model", 20)
    (tmp_path / "latest.gguf").symlink_to(paths[1])
    assert_same_model(open_model(tmp_path / "latest.gguf"), plain)
    for index, path in enumerate(paths):
        path.symlink_to(path.rename(tmp_path / f"blob{index}"))
    assert_same_model(open_model(paths[1]), plain)


def test_draft_from_its_own_file(plain, file, tmp_path):
    trunk = file.copy()
    without_draft(trunk)
    draft_only(file)
    paths = trunk.write(tmp_path / "trunk"), file.write(tmp_path / "draft")
    assert open_model(paths[0]).no_draft_reason == "the file has no NextN layer"
    model = open_model(*paths)
    assert (model.draft_path, model.no_draft_reason) == (paths[1], None)
    assert_same_model(model, plain)


def test_separate_draft_prefers_its_files_head_and_falls_back_on_the_targets(plain, file, tmp_path):
    draft_only(file)
    file.put("output.weight", np.ones((288, 256)), "F16")
    model = open_model(plain.path, file.write(tmp_path / "own"))
    assert model.tensors["blk.2.nextn.shared_head_head.weight"].type == "F16"
    assert model.tensors["output.weight"].type == "Q6_K"
    file.drop(("output", "token_embd"))
    model = open_model(plain.path, file.write(tmp_path / "bare"))
    assert model.tensors["blk.2.nextn.shared_head_head.weight"].name == "output.weight"
    assert model.tensors["blk.2.nextn.embed_tokens.weight"].name == "token_embd.weight"


def test_draft_with_its_own_embedding_and_head_and_no_norm(file, tmp_path):
    file.put("blk.2.nextn.embed_tokens.weight", np.full((288, 256), 2.0))
    file.put("blk.2.nextn.shared_head_head.weight", np.full((288, 256), 3.0))
    file.drop("blk.2.nextn.shared_head_norm")
    model = open_model(file.write(tmp_path / "m"))
    assert (model.raw("blk.2.nextn.embed_tokens.weight").view(np.float32) == 2).all()
    assert (model.raw("blk.2.nextn.shared_head_head.weight").view(np.float32) == 3).all()
    assert model.tensors["blk.2.nextn.shared_head_norm.weight"].name == "output_norm.weight"


def test_tied_head_is_an_alias_of_the_embedding(tmp_path):
    model = tiny_model(tmp_path / "m", tied=True, experts=0, value_heads=6)
    assert model.spec.architecture == "qwen35"
    assert model.tensors["output.weight"].name == "token_embd.weight"
    assert model.tensors["blk.2.nextn.shared_head_head.weight"].name == "token_embd.weight"


def test_draft_of_another_model_or_with_no_draft_is_refused(plain, tmp_path):
    with pytest.raises(BadInput, match="for another model: its heads is 2, and the model's is 4"):
        open_model(plain.path, tiny_model(tmp_path / "a", vocab=288, heads=2).path)
    with pytest.raises(BadInput, match="cannot be the draft: the file has no NextN layer"):
        open_model(plain.path, tiny_model(tmp_path / "b", vocab=288, has_draft=False).path)


def unconverted(file):
    without_draft(file)
    file.put("mtp.fc.weight", np.ones((256, 512)))


def two_drafts(file):
    file.set("block_count", 4)
    file.set("nextn_predict_layers", 2)
    file.set("attention.recurrent_layers", None)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda f: f.drop("blk.2."), "declares a NextN layer, but its tensors (blk.2.*) are absent"),
        (lambda f: f.drop("blk.2.nextn.hnorm"), "lacks blk.2.nextn.hnorm.weight"),
        (lambda f: f.put("blk.2.nextn.shared_head_head.weight", np.ones((64, 256))), "trimmed draft head"),
        (lambda f: f.tensors.update(d2t=(np.zeros(512, np.uint8), "I64")), "trimmed draft head"),
        (unconverted, "unconverted mtp.* tensors"),
        (two_drafts, "2 NextN layers"),
    ],
)
def test_trunk_opens_when_the_draft_cannot(plain, file, tmp_path, edit, reason):
    edit(file)
    model = open_model(file.write(tmp_path / "m"))
    assert not model.spec.has_draft and reason in model.no_draft_reason
    assert model.tensors.keys() == {name for name in plain.tensors if not name.startswith("blk.2.")}


@pytest.mark.parametrize(
    ("kind", "linear", "yarn"),
    [(None, 4.0, None), ("linear", 4.0, None), ("none", 1.0, None), ("yarn", 1.0, Yarn(4.0, 262144))],
)
def test_rope_scaling_is_read_as_llama_cpp_reads_it(file, tmp_path, kind, linear, yarn):
    file.set("rope.scaling.factor", 4.0)
    if kind:
        file.set("rope.scaling.type", kind)
    spec = open_model(file.write(tmp_path / "m")).spec
    assert (spec.rope_linear_factor, spec.yarn) == (linear, yarn)


def test_keys_that_llama_cpp_ignores_are_ignored_aloud(plain, file, tmp_path):
    file.set("expert_weights_scale", 2.5)
    file.set("attention.scale", 0.125)  # what is used anyway
    model = open_model(file.write(tmp_path / "m"))
    assert model.spec == plain.spec
    assert [notice.split(" and ")[0] for notice in model.notices] == ["qwen35moe.expert_weights_scale is 2.5"]
