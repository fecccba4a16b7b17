import hashlib
import json
import os
import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from small_sets import edit_manifest, fill, install

from tapgate.model.file import open_model
from tapgate.refsets import defaults
from tapgate.refsets.errors import TapSetError
from tapgate.refsets.source import DeclaredPrecision, Info, Producer
from tapgate.refsets.steps import Step, check_order
from tapgate.refsets.store import writer
from tapgate.refsets.store.reader import open_set
from tapgate.refsets.store.writer import SetWriter
from tapgate.tools.cli import main
from tapgate.tools.dump.catalog import ROWS, all_taps


def data_file(folder):
    return max(folder.glob("*.safetensors"))


def flip_a_bit(folder):
    content = bytearray(data_file(folder).read_bytes())
    content[-1] ^= 1
    data_file(folder).write_bytes(content)


def link_out(folder):
    path = data_file(folder)
    path.symlink_to(path.rename(folder.parent / "elsewhere"))


def naming(name):
    return lambda folder: edit_manifest(folder, lambda m: m["steps"][0]["files"].append(name))


def editing(**changes):
    return lambda folder: edit_manifest(folder, lambda m: m.update(changes))


DAMAGE = {
    "is truncated: 100 of": lambda folder: os.truncate(data_file(folder), 100),
    "truncated or not valid JSON": lambda folder: os.truncate(folder / "manifest.json", 100),
    "was altered: its SHA-256": flip_a_bit,
    "was altered: 99999 bytes": lambda folder: os.truncate(data_file(folder), 99999),
    "manifest.json was altered": lambda folder: edit_manifest(folder, lambda m: m["steps"][0].update(tokens=[9, 9])),
    "is unfinished": lambda folder: (folder / "manifest.json").unlink(),
    "is missing": lambda folder: data_file(folder).unlink(),
    "Git LFS pointer": lambda folder: data_file(folder).write_text("version https://git-lfs.github.com/spec/v1"),
    "format version 3 is newer": editing(version=3, unheard_of=1),
    "outside its folder: '../x'": naming("../x"),
    "outside its folder: '/x'": naming("/x"),
    "outside its folder: 'a/../../x'": editing(files={"a/../../x": {"bytes": 1, "sha256": ""}}),
    "is a link that leads out": link_out,
    "has no SHA-256": naming("unlisted"),
    "is no reference set": editing(files=None),
    "not a tap set's manifest": editing(format="other"),
    "lists no steps": editing(steps=[]),
    "'steps' must be a list": editing(steps=3),
    "step 0: each item of 'tokens' must be an integer": editing(steps=[{"tokens": [1.5]}]),
    "no such folder": shutil.rmtree,
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_set_is_refused_with_its_cause(tmp_path, cause):
    install(tmp_path / "set", "model")
    DAMAGE[cause](tmp_path / "set")
    result = CliRunner().invoke(main, ["verify", str(tmp_path / "set")])
    assert result.exit_code == 2
    assert cause in result.stderr


def test_a_set_of_another_model_is_refused(tmp_path):
    fill(tmp_path, "another")
    result = CliRunner().invoke(main, ["verify", str(tmp_path), "-m", str(defaults.MODEL)])
    assert result.exit_code == 2
    assert "made from another model" in result.stderr


def test_no_value_in_a_manifest_gives_a_traceback(tmp_path):
    fill(tmp_path, "model")
    original = (tmp_path / "manifest.json").read_text()
    document = json.loads(original)
    places = [(key,) for key in document] + [("steps", 1, key) for key in document["steps"][1]]
    places += [(key, inner) for key in ("producer", "precision", "files") for inner in document[key]]
    for *path, last in places:
        for value in (-1, 1.5, "", "\ud800", "x" * 300, True, [[]], ["\ud800"], ["x" * 300], {"x": [0, 1]}):
            entry = document = json.loads(original)
            for key in path:
                entry = entry[key]
            if entry[last] != value:
                entry[last] = value
                (tmp_path / "manifest.json").write_text(json.dumps(document))
                with pytest.raises(TapSetError):
                    open_set(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_set_survives_being_moved_and_its_manifest_being_reformatted(tmp_path, encoding):
    identity = install(tmp_path / "set", "model").identity
    moved = (tmp_path / "set").rename(tmp_path / "moved")
    text = json.dumps(json.loads((moved / "manifest.json").read_text()), indent=4)
    (moved / "manifest.json").write_text(text, encoding, newline="\r\n")
    assert open_set(moved, "model").identity == identity


def test_an_open_set_still_reads_after_it_is_replaced(tmp_path):
    install(tmp_path / "set", "a")
    opened = open_set(tmp_path / "set")
    install(tmp_path / "set", "b", replace=True)
    assert opened.read(1, "l_out-0")[0, 0] == ord("a")


def test_taps_stream_to_disk_and_equal_states_are_stored_once(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "FILE_BYTES", 1000)
    state = np.arange(512, dtype=np.float32).reshape(2, 16, 16)
    steps = [Step("trunk", 3, (1, 2), (0, 1), 1, precision="f16"), Step("trunk", 3, (4,), (1,), 1, tapped=False)]
    taps = [
        {"new_state-0": state, "ffn_moe_topk-0": np.eye(2, dtype=np.int32), "z-0": state[0].T},
        {"state_predelta-0": state.copy(), "new_state-0": state + 1},
    ]
    info = Info("m", Producer("p", "b", "cpu", {"x": 1}), DeclaredPrecision("ggml", "f32", "f16"), "shifted", (0,))
    out = SetWriter(tmp_path)
    for step, arrays in zip(steps, taps, strict=True):
        out.begin(step)
        for name, array in arrays.items():
            out.put(name, array)
    assert len(os.listdir(tmp_path)) == 3
    assert out.finish(info).entries[1].same == {"state_predelta-0": (0, "new_state-0")}
    opened = open_set(tmp_path, "m")
    assert (opened.info, opened.steps) == (info, steps)
    for index, arrays in enumerate(taps):
        assert set(opened.names(index)) == set(arrays)
        for name, array in arrays.items():
            np.testing.assert_array_equal(opened.read(index, name).numpy(), array, strict=True)


def test_format_version_1_stays_readable(tmp_path):
    """Written from the docs with none of our code. If this fails, users' sets have stopped opening."""
    header = b'{"new_state-0":{"dtype":"F32","shape":[1,1,2],"data_offsets":[0,8]}}'
    content = struct.pack("<Q", len(header)) + header + struct.pack("<2f", 1.5, -2)
    (tmp_path / "a.safetensors").write_bytes(content)
    assert hashlib.sha256(content).hexdigest() == "184a8006cde9f8f93ebcc8f2438e82c15162160c97364d3515dbc5db7644651f"
    (tmp_path / "manifest.json").write_text(
        """{
      "format": "tapgate-taps", "version": 1, "model": "m", "pairing": "zero-row", "layers": [0],
      "producer": {"name": "é", "build": "1", "backend": "cpu", "settings": {"flash_attention": false}},
      "precision": {"activations": "ggml", "state": "f32", "kv": "f16"},
      "steps": [
        {"graph": "trunk", "slot": 1, "tokens": [7, 8], "positions": [0, 1], "keep": 2, "chained": false,
         "precision": "f16", "tapped": false, "files": ["a.safetensors"], "same": {}},
        {"graph": "trunk", "slot": 1, "tokens": [9], "positions": [2], "keep": 0, "chained": false,
         "precision": null, "tapped": true, "files": [], "same": {"state_predelta-0": [0, "new_state-0"]}}],
      "files": {"a.safetensors":
        {"bytes": 84, "sha256": "184a8006cde9f8f93ebcc8f2438e82c15162160c97364d3515dbc5db7644651f"}},
      "digest": "8fc53ae5ff98cb0b0f6cfd9546a141fda6830df58bf8245aca0058aac6e06860"}""",
        "utf-8",
    )
    opened = open_set(tmp_path, "m")
    assert opened.steps == [Step("trunk", 1, (7, 8), (0, 1), 2, False, "f16", False), Step("trunk", 1, (9,), (2,), 0)]
    assert opened.info.precision == DeclaredPrecision("ggml", "f32", "f16")
    assert torch.equal(opened.read(1, "state_predelta-0"), torch.tensor([[[1.5, -2]]]))


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([("trunk", 0, (1, 2), (0, 2), 2)], "not consecutive"),
        ([("trunk", 0, (1,), (0,), 2)], "keep is 2"),
        ([("trunk", 0, (-1,), (0,), 1)], "negative"),
        ([("trunk", 0, (), (), 0)], "at least one token"),
        ([("trunk", 0, (1,), (0,), 1, True)], "can be chained"),
        ([("draft", 0, (1,), (0,), 0, True)], "no draft step"),
        ([("trunk", 0, (1, 2), (0, 1), 1), ("trunk", 0, (1,), (2,), 1)], "step 1: .* has kept 1 rows"),
    ],
)
def test_impossible_steps_are_refused(steps, cause):
    with pytest.raises(TapSetError, match=cause):
        check_order([Step(*step) for step in steps])


def test_the_embedded_set_is_small_whole_and_holds_every_tap():
    model = open_model(defaults.MODEL)
    opened = open_set(defaults.REFSET, model.identity())
    assert sum(path.stat().st_size for path in defaults.REFSET.iterdir()) < 10_000_000
    assert {(step.graph, step.chained, step.keep < step.rows) for step in opened.steps} >= {
        ("trunk", False, True),
        ("draft", True, True),
    }
    for index, step in enumerate(opened.steps):
        shapes = {name: tuple(opened.read(index, name).shape) for name in opened.names(index)}
        expected = all_taps(model.spec, step.graph)
        assert shapes == {name: tuple(step.rows if n == ROWS else n for n in shape) for name, shape in expected.items()}


def test_verify_gives_json_without_torch():
    script = "import sys; sys.modules['torch'] = None; from tapgate.tools.cli import main; main(['verify', '--json'])"
    result = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, check=True)
    assert json.loads(result.stdout)["producer"]["name"] == "llama.cpp"
