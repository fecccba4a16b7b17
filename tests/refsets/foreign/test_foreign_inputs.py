import json
import os
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from safetensors.torch import save_file
from small_sets import fill

from tapgate.gates.oracle.forward import Oracle
from tapgate.model.file import open_model
from tapgate.model.spec import Streams
from tapgate.refsets import Recorder
from tapgate.refsets.defaults import MODEL
from tapgate.refsets.errors import TapSetError
from tapgate.refsets.foreign.open import apply_map, open_taps
from tapgate.refsets.steps import Step
from tapgate.tools.cli import main
from tapgate.tools.fixture import PRESETS

SPEC = replace(PRESETS["tiny"].spec, width=4, key_heads=2, value_heads=6, delta_dim=3, heads=2, head_dim=3)
TOKENS = torch.tensor([5, 6, 7])
X = torch.arange(12.0).reshape(3, 4)


def save(path, arrays):
    """The suffix chooses the container; with none it is a folder of .npy."""
    if path.suffix == ".safetensors":
        save_file({name: array.clone() for name, array in arrays.items()}, path)
    elif path.suffix == ".pt":
        torch.save(arrays, path)
    elif path.suffix == ".npz":
        np.savez_compressed(path, **{name: np.asarray(array) for name, array in arrays.items()})
    else:
        path.mkdir()
        for name, array in arrays.items():
            np.save(path / f"{name}.npy", np.asarray(array))
    return path


def mapped(name, tap, names, rows=3):
    recorder = Recorder()
    with recorder.step(range(rows)):
        recorder.tap(name, tap)
    return apply_map(recorder, SPEC, names).read(0, name)


@pytest.mark.parametrize("container", ["t.safetensors", "t.npz", "t.pt", "t"])
def test_one_pass_gives_a_trunk_step_and_the_draft_forward(tmp_path, container):
    arrays = {"tokens": TOKENS[None], "l_out-0": X, "odd": X, "mtp_enorm-2": X + 1, "ffn_up-2": X, "draft.h_nextn": X}
    taps = open_taps(save(tmp_path / container, arrays), SPEC)
    assert taps.steps == [Step(graph, 0, (5, 6, 7), (0, 1, 2), 3) for graph in ("trunk", "draft")]
    assert [set(taps.names(index)) for index in (0, 1)] == [
        {"l_out-0", "odd"},
        {"mtp_enorm-2", "ffn_up-2", "draft.h_nextn"},
    ]
    assert torch.equal(taps.read(1, "mtp_enorm-2"), X + 1)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_safetensors_of_any_float_type(tmp_path, dtype):
    path = save(tmp_path / "t.safetensors", {"tokens": TOKENS.to(torch.uint32), "l_out-0": X.to(dtype)})
    assert torch.equal(open_taps(path.rename(tmp_path / "no suffix"), SPEC).read(0, "l_out-0").double(), X.double())


@pytest.mark.parametrize(
    "array",
    [
        *(X.numpy().astype(dtype) for dtype in ("<f2", ">f4", "<f8", np.longdouble)),
        np.asfortranarray(X.numpy()),
        X.bfloat16().view(torch.int16).numpy().view("V2"),
    ],
)
def test_numpy_of_any_float_type_and_order(tmp_path, array):
    path = save(tmp_path / "t.npz", {"tokens": TOKENS.double(), "l_out-0": array})
    assert torch.equal(open_taps(path, SPEC).read(0, "l_out-0").double(), X.double())


def test_shifted_pairing_gives_the_draft_the_next_tokens(tmp_path):
    short = save(tmp_path / "a.npz", {"tokens": TOKENS, "mtp_enorm-2": X[:2]})
    assert open_taps(short, SPEC, pairing="shifted").steps[1] == Step("draft", 0, (6, 7), (0, 1), 2)
    whole = {"tokens": TOKENS, "mtp_enorm-2": X}
    with pytest.raises(TapSetError, match=r"draft\.tokens"):
        open_taps(save(tmp_path / "b.npz", whole), SPEC, pairing="shifted")
    taps = open_taps(save(tmp_path / "c.npz", whole | {"draft.tokens": [6, 7, 9]}), SPEC, pairing="shifted")
    assert (taps.steps[1].tokens, taps.info.pairing, list(taps.names(1))) == ((6, 7, 9), "shifted", ["mtp_enorm-2"])
    streams = save(tmp_path / "d.npz", {"tokens": TOKENS, "mtp_hnorm-2": X.repeat(1, 4)})
    with pytest.raises(TapSetError, match=r"draft\.tokens"):
        open_taps(streams, replace(SPEC, streams=Streams(4, 32)), pairing="shifted")


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"l_out-0": X}, "no array named 'tokens'"),
        ({"tokens": X.long()}, "one sequence"),
        ({"tokens": [1.5]}, "not exact token ids"),
        ({"tokens": [-1]}, "negative"),
        ({"tokens": []}, "at least one token"),
        ({"tokens": ["a"]}, "not real numbers"),
        ({"tokens": np.array([{}])}, "Object arrays"),
    ],
)
def test_bad_tokens_are_refused(tmp_path, arrays, cause):
    with pytest.raises(TapSetError, match=cause):
        open_taps(save(tmp_path / "t.npz", arrays), SPEC)


@pytest.mark.parametrize("container", ["t.safetensors", "t.npz", "t.pt", "t/l_out-0.npy"])
@pytest.mark.parametrize("share", [0, 0.3, 0.95])
def test_a_truncated_file_is_refused(tmp_path, container, share):
    path = save(tmp_path / container.split("/")[0], {"tokens": TOKENS, "l_out-0": X})
    os.truncate(tmp_path / container, int(share * (tmp_path / container).stat().st_size))
    with pytest.raises(TapSetError, match=container):
        open_taps(path, SPEC).read(0, "l_out-0")


def test_other_things_are_refused_by_name(tmp_path):
    with pytest.raises(TapSetError, match="holds no taps"):
        open_taps(tmp_path, SPEC)
    torch.save(TOKENS, tmp_path / "t.pt")
    np.save(tmp_path / "one.npy", X)
    for name, cause in {"t.pt": "is one tensor", "one.npy": "is one array", "absent": "No such file"}.items():
        with pytest.raises(TapSetError, match=cause):
            open_taps(tmp_path / name, SPEC)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_small_manifest_fills_in_positions_and_kept_rows(tmp_path, encoding):
    save(tmp_path / "a.npz", {"tokens": TOKENS, "out.0": X})
    save(tmp_path / "b", {"out.0": X})
    steps = [
        {"file": "a.npz"},
        {"graph": "draft", "tokens": [5, 6, 7]},
        {"graph": "draft", "tokens": [8], "keep": 0},
        {"graph": "draft", "tokens": [9], "chained": True},
        {"tokens": [8, 9, 1], "keep": 2, "file": "b"},
        {"graph": "draft", "tokens": [8, 9, 1], "keep": 2},
        {"tokens": [4], "slot": 1},
        {"tokens": [4]},
        {"tokens": [4], "start": 0},
    ]
    (tmp_path / "manifest.json").write_text(json.dumps({"steps": steps}, indent=1), encoding, newline="\r\n")
    for path in (tmp_path, tmp_path / "manifest.json"):
        taps = open_taps(path, SPEC, {"out.{n}": "l_out-{n}"}, model="any")
        assert [step.start for step in taps.steps] == [0, 0, 3, 4, 3, 3, 0, 5, 0]
        assert [step.keep for step in taps.steps] == [3, 3, 0, 0, 2, 2, 1, 1, 1]
        assert list(taps.names(0)) == list(taps.names(4)) == ["l_out-0"]


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ({"tokens": [1], "kept": 1}, "did you mean 'keep'"),
        ({"tokens": [1], "start": 3}, "has kept 0 rows"),
        ({"tokens": [1], "file": "absent.npz"}, "is missing"),
        ({"tokens": [1], "file": "../t.npz"}, "outside its folder"),
        ({"tokens": [1], "file": "x" * 300}, "is missing"),
        ({}, "no 'tokens'"),
        ({"tokens": [1], "start": 2, "prefix_from": 3}, "takes 2 rows from slot 3, which has kept 0"),
        ({"tokens": [1], "prefix_from": 3}, "past position 0"),
        ({"tokens": [1], "file": "\ud800.npz"}, "lone surrogate"),
        ({"sequences": []}, "lists none"),
        ({"sequences": [{"slot": 1}]}, "needs its 'tokens'"),
        ({"sequences": [{"tokens": [1], "rows": 2}]}, "needs its 'tokens'"),
        ({"sequences": [{"tokens": [1]}, {"padding": -1}]}, "negative"),
        ({"sequences": [{"tokens": [1]}], "keep": 1}, "unknown key 'keep'"),
    ],
)
def test_a_mistake_in_a_manifest_is_named(tmp_path, step, cause):
    (tmp_path / "manifest.json").write_text(json.dumps({"steps": [step]}))
    with pytest.raises(TapSetError, match=cause):
        open_taps(tmp_path, SPEC)


def test_a_tap_set_is_still_held_to_its_model_and_hashes(tmp_path):
    name = min(fill(tmp_path, "m").checksums)
    with pytest.raises(TapSetError, match="another model"):
        open_taps(tmp_path, SPEC, model="other")
    os.truncate(tmp_path / name, 9)
    with pytest.raises(TapSetError, match="truncated"):
        open_taps(tmp_path, SPEC, model="m")


def test_a_name_map_renames_and_drops(tmp_path):
    rules = {"ids": "tokens", "layers.{n}.out": "l_out-{n}", "debug*": None}
    (tmp_path / "map.json").write_text(json.dumps({"names": rules}), "utf-16")
    path = save(tmp_path / "t.npz", {"ids": TOKENS, "layers.01.out": X, "layersX1.out": X, "debug.x": X, "z-0": X})
    assert set(open_taps(path, SPEC, tmp_path / "map.json").names(0)) == {"l_out-1", "layersX1.out", "z-0"}


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ({"names": {"a": "z-0", "b": "z-0"}}, "both 'a' and 'b'"),
        ({"names": {"a": "z-{n}"}}, "exactly once"),
        ({"value_head": "grouped"}, "did you mean 'value_heads'"),
        ({"state": "k,v"}, "not one of vk, kv"),
        ({"names": {"a": 3}}, "must be a string"),
        ({"a": {"tap": "z-0", "scael": 2}}, "did you mean 'scale'"),
        ({"a": {"tap": "z-0", "scale": 0}}, "other than zero"),
        ({"a": {"tap": "z-0", "add": "c"}}, "no such array"),
        ({"a": {"tap": "z-0", "split": ["z-0", "beta-0"]}}, "either 'tap', or 'split'"),
        ({"a": {"split": ["z-0", "beta-0"], "scale": 2}}, "not to a 'split'"),
        ({"a": {"tap": "z-0", "shards": "cat"}}, "not sum or join"),
        ({"preset": "trt"}, "not one of vllm, sglang"),
        ("trt", r"no such preset \(vllm, sglang\)"),
    ],
)
def test_a_mistake_in_a_name_map_is_named(tmp_path, names, cause):
    with pytest.raises(TapSetError, match=cause):
        open_taps(save(tmp_path / "t.npz", {"tokens": TOKENS, "a": X, "b": X}), SPEC, names)


def test_other_orders_become_ours():
    torch.manual_seed(0)
    grouped = [0, 2, 4, 1, 3, 5]  # their head h uses key head h // 3, and ours h % 2
    theirs = {"value_heads": "grouped", "state": "kv", "conv_window": "channels-first", "query_gate": "split"}
    heads, keys, state = torch.randn(3, 6, 3), torch.randn(3, 2, 3), torch.randn(6, 3, 3)
    mixed, their_mixed = (torch.cat([keys, -keys, v], 1).flatten(1) for v in (heads, heads[:, grouped]))
    query = torch.randn(3, 2, 2, 3)
    for name, given, ours in [
        ("z-0", heads[None, :, grouped], heads),
        ("attn_output-0", heads[:, grouped], heads),
        ("attn_output-1", heads, heads),
        ("beta-0", heads[:, grouped, 0], heads[..., 0]),
        ("conv_output_silu-0", their_mixed, mixed),
        ("conv_states-0", their_mixed.T, mixed),
        ("conv_state_last-0", torch.cat([their_mixed[:1] * 9, their_mixed]).T[None], mixed),
        ("q_conv_predelta-0", keys.repeat_interleave(3, 1), keys),
        ("k_conv_predelta-0", keys, keys),
        ("new_state-0", state[grouped].mT, state),
        ("Qcur_full-1", query.transpose(1, 2), query),
        ("z-0", X, X),
    ]:
        assert torch.equal(mapped(name, given, theirs).flatten(), ours.flatten()), name
    assert torch.equal(mapped("Qcur-1", state[None, :3].transpose(1, 2), {"heads_first": ["Qcur"]})[0], state[:3])
    assert mapped("q_conv_predelta-0", heads, theirs).numel() == heads.numel()  # copies that differ are not hidden


@pytest.mark.parametrize(("text", "code"), [("caf\udce9", 0), ("\ud800", 2)])
def test_a_surrogate_in_a_manifest_reaches_every_report_or_is_named(tmp_path, text, code):
    """The first is how Python spells a Latin-1 file name."""
    tokens, name = [1, 2, 3], os.fsdecode(b"caf\xe9.npz")
    step = Step("trunk", 0, tuple(tokens), (0, 1, 2), 3)
    taps = Oracle(open_model(MODEL)).run([step])
    save(tmp_path / name, {"attn_norm-0": taps.read(0, "attn_norm-0").float(), "caf\xe9": X})
    steps = [{"tokens": tokens, "file": name}]
    (listed := tmp_path / os.fsdecode(b"caf\xe9.json")).write_text(
        json.dumps({"producer": {"name": text}, "steps": steps})
    )
    reports = ["--html", tmp_path / "r.html", "--junit", tmp_path / "r.xml", "--json"]
    result = CliRunner().invoke(main, ["compare", str(listed), "--precision", "f32", "--no-blind-spots", *reports])
    assert result.exit_code == code, result.output
    assert ElementTree.parse(tmp_path / "r.xml") if code == 0 else "lone surrogate" in result.output
