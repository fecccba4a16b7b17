import errno
import fcntl
import json
import os
import shutil
from collections import Counter
from dataclasses import replace

import gguf
import numpy as np
import pytest
from click.testing import CliRunner

from tapgate.model.errors import BadInput
from tapgate.model.file import open_model
from tapgate.model.gguf.types import TYPES
from tapgate.model.spec import Yarn
from tapgate.model.tokenizer import Tokenizer
from tapgate.tools.cli import main
from tapgate.tools.fixture import PRESETS, random_rows, resized, tiny_model, values, write_fixture, writer

TINY = PRESETS["tiny"]


def weights(model, name):
    return gguf.quants.dequantize(model.raw(name), gguf.GGMLQuantizationType[model.tensors[name].type])


def fixture(*args):
    return CliRunner().invoke(main, ["fixture", "--preset", "tiny", *map(str, args)])


def test_default_has_the_released_files_tensors_and_size():
    recipe = PRESETS["35B-A3B"]
    types = recipe.tensor_types
    assert Counter(types.values()) == {"F32": 368, "Q8_0": 259, "Q4_K": 82, "Q5_K": 38, "Q6_K": 4, "BF16": 2}
    assert [name for name in types if types[name] == "Q6_K"][1:] == [
        f"blk.{layer}.ffn_down_exps.weight" for layer in (34, 38, 39)
    ]
    header = 22_663_387_424 - sum(writer.tensor_bytes(recipe).values())
    assert 10.9e6 < header < 11.0e6  # the real tokenizer


@pytest.mark.parametrize("preset", PRESETS)
def test_every_presets_header_gives_back_its_dimensions(preset, tmp_path):
    recipe = replace(PRESETS[preset], spec=resized(PRESETS[preset].spec, vocab=300, eps=2**-20))
    writer._write_header(tmp_path / "sparse", recipe)
    assert open_model(tmp_path / "sparse").spec == recipe.spec


@pytest.mark.parametrize("kind", TYPES)
def test_random_rows_have_zero_mean_and_the_asked_deviation(kind):
    packed = random_rows(kind, (2, 64, 1024), np.random.default_rng(0), [[0.02], [3.0]])
    rows = gguf.quants.dequantize(packed, gguf.GGMLQuantizationType[kind]).reshape(2, -1) / [[0.02], [3.0]]
    assert np.allclose(rows.std(1), 1, atol=0.1) and np.allclose(rows.mean(1), 0, atol=0.05)


def test_the_seed_alone_decides_the_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(values, "_RUN_WEIGHTS", 1 << 14)
    first = tiny_model(tmp_path / "a")
    monkeypatch.setattr(writer, "_MAX_THREADS", 1)
    assert tiny_model(tmp_path / "b").path.read_bytes() == first.path.read_bytes()
    other = tiny_model(tmp_path / "c", seed=1)
    assert not any(np.array_equal(first.raw(name), other.raw(name)) for name in first.tensors)
    experts = first.raw("blk.0.ffn_up_exps.weight").reshape(1024, -1)
    assert len(np.unique(experts, axis=0)) == 1024


@pytest.mark.parametrize("types", [None, "Q6_K", "F16"])
def test_the_head_counts_for_nine_tokens_in_ten(tmp_path, monkeypatch, types):
    monkeypatch.setattr(values, "_RUN_WEIGHTS", 100 * 256)
    model = tiny_model(tmp_path / "m", types, vocab=2048)
    following = (weights(model, "token_embd.weight") @ weights(model, "output.weight").T).argmax(1)
    assert 0.87 < np.mean(following[128:-4] == np.arange(129, 2045)) < 0.93
    assert following.min() >= 128 and following.max() < 2045  # never broken UTF-8, nor the end of the text


def test_outliers_are_planted(tmp_path):
    plain, loud = (tiny_model(tmp_path / str(on), outliers=on, layers=3) for on in (False, True))

    def spread(model, name):
        sizes = np.linalg.norm(weights(model, name).reshape(model.tensors[name].shape[0], -1), axis=1)
        return sizes.min() / np.median(sizes), sizes.max() / np.median(sizes)

    for name in ("blk.0.attn_norm.weight", "blk.1.attn_qkv.weight", "blk.2.ffn_down_shexp.weight"):
        assert spread(plain, name)[1] < 2 and spread(loud, name)[1] > 500
    for name in ("token_embd.weight", "blk.0.ssm_out.weight"):
        assert spread(plain, name)[0] > 0.3 and spread(loud, name)[0] < 1e-5


def test_types_by_tensor_role_and_default(tmp_path):
    model = tiny_model(tmp_path / "m", {"*": "IQ2_S", "attn_q": "Q5_0", "blk.2.attn_q": "F16", "attn_norm": "BF16"})
    names = ("blk.1.attn_k", "blk.1.attn_q", "blk.2.attn_q", "blk.0.attn_norm", "blk.0.ffn_gate_inp")
    assert [model.tensors[f"{name}.weight"].type for name in names] == ["IQ2_S", "Q5_0", "F16", "BF16", "F32"]


def test_tokenizer_merges_and_round_trips(plain):
    tokenizer, text = Tokenizer(plain.metadata), "ab é 世界\r\n<|im_end|>"
    tokens = tokenizer.encode(text)
    assert tokenizer.decode(tokens) == text and tokenizer.piece(tokens[-1]) == b"<|im_end|>"
    assert len(tokenizer.encode(" a")) == 1


def test_command_options(tmp_path):
    out = tmp_path / "new" / "m.gguf"
    result = fixture(out, "--layers", 5, "--experts", 3, "--vocab", 300, "--yarn", 4, "--type", "q4_0", "--json")
    model = open_model(out)
    assert json.loads(result.stdout)["identity"] == model.identity()
    assert (model.spec.recurrent, model.spec.experts) == ((True, True, True, False, True), 3)
    assert (model.spec.vocab, model.spec.yarn, model.spec.context) == (300, Yarn(4, 262144), 1048576)
    assert model.tensors["output.weight"].type == "Q4_0"
    assert os.listdir(out.parent) == ["m.gguf"]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--type", "Q9_K"], "not a supported type"),
        (["--type", "atn_q=F16"], "no tensor 'atn_q'"),
        (["--type", "ssm_conv1d=Q8_0"], "a Q8_0 block holds 32"),
        (["--type", "attn_norm=Q4_K"], "cannot be Q4_K"),
        (["--yarn", "nan"], "from 1 to 1024"),
        (["--preset", "27B", "--experts", "4"], "dense"),
    ],
)
def test_bad_options_leave_nothing(tmp_path, args, cause):
    result = fixture(tmp_path / "m", *args)
    assert result.exit_code == 2 and cause in result.stderr
    assert not os.listdir(tmp_path)


def test_overwrites_only_when_told(tmp_path):
    (out := tmp_path / "m").write_text("mine")
    assert fixture(out).exit_code == 2 and out.read_text() == "mine"
    assert fixture(tmp_path, "--replace").exit_code == 2
    assert fixture(out, "--replace", "--no-mtp").exit_code == 0 and not open_model(out).spec.has_draft


def test_too_little_room_is_refused_first(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1 << 30)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(BadInput, match=r"needs 21\.11 GiB, and .* has 1\.00 GiB free"):
        write_fixture(tmp_path / "m", PRESETS["35B-A3B"])
    assert not os.listdir(tmp_path)


def test_a_disk_that_fills_keeps_the_old_file(tmp_path, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (out := tmp_path / "m").write_text("mine")
    monkeypatch.setattr(os, "pwrite", full)
    result = fixture(out, "--replace")
    assert result.exit_code == 2 and "No space left" in result.stderr
    assert out.read_text() == "mine" and os.listdir(tmp_path) == ["m"]


def test_a_live_run_is_respected_and_a_dead_ones_file_is_reused(tmp_path):
    with (tmp_path / ".m.partial").open("wb") as other:
        other.write(b"\xff" * (8 << 20))
        fcntl.flock(other, fcntl.LOCK_EX)
        with pytest.raises(BadInput, match="another run"):
            write_fixture(tmp_path / "m", TINY)
    write_fixture(tmp_path / "m", TINY)
    assert os.listdir(tmp_path) == ["m"]
    assert (tmp_path / "m").read_bytes() == tiny_model(tmp_path / "fresh").path.read_bytes()


@pytest.mark.parametrize(
    "options", [{}, {"outliers": True}, {"experts": 0, "value_heads": 6, "tied": True, "yarn": Yarn(4, 64)}]
)
def test_llama_cpp_runs_it_on_text(tmp_path, options):
    llama_cpp = pytest.importorskip("llama_cpp")
    model, text = tiny_model(tmp_path / "m", layers=4, vocab=2048, **options), "the quick brown fox, héllo " * 4
    llama = llama_cpp.Llama(str(model.path), n_ctx=256, n_threads=1, n_threads_batch=1, logits_all=True, verbose=False)
    tokens = llama.tokenize(text.encode())
    assert tokens == Tokenizer(model.metadata).encode(text)
    llama.eval(tokens := list(range(300, 500)))
    logits = llama.scores[: len(tokens)]
    assert np.isfinite(logits).all()
    assert np.mean(logits.argmax(1) == np.add(tokens, not options.get("tied"))) > 0.7
