"""However a manifest, a name map or an engine's file is changed, the end is a result or a named error."""

import copy
import json
import math
import random

import pytest
import torch

from tapgate.gates.compare import compare
from tapgate.gates.report import Report
from tapgate.gates.report.html import render_html
from tapgate.gates.report.junit import render_junit
from tapgate.model.device import Device
from tapgate.model.errors import BadInput
from tapgate.refsets.errors import TapSetError
from tapgate.refsets.foreign.name_map import read_name_map
from tapgate.refsets.foreign.open import input_files, open_taps

MANIFEST = {
    "format": "tapgate-taps",
    "version": 2,
    "producer": {"name": "mine", "settings": {}},
    "precision": {"activations": "f32", "state": "f32", "kv": "fp8", "accumulation": "f32", "ops": ["z=f16"]},
    "pairing": "zero-row",
    "layers": [0, 2],
    "steps": [
        {"tokens": [1, 2, 3], "shards": ["a.pt", "b.pt"], "keep": 3, "precision": "bf16"},
        {"graph": "draft", "tokens": [1, 2, 3], "positions": [0, 1, 2], "tapped": False},
        {"graph": "draft", "tokens": [4], "chained": True},
        {"tokens": [1, 2, 3], "slot": 1, "start": 2, "prefix_from": 0, "file": "b.pt", "same": {"x": [3, "ba.0"]}},
        {"files": ["a.pt"], "sequences": [{"rows": 1}, {"padding": 1}, {"tokens": [3], "slot": 2}]},
    ],
}
NAMES = {
    "names": {
        "ids": "tokens",
        "out.{n}.0": {"tap": "l_out-{n}", "add": "out.{n}.1", "scale": 1.5, "shards": "sum"},
        "ba.{n}": {"split": ["beta-{n}", "alpha-{n}"], "fallback": True},
        "debug*": None,
    },
    "preset": "vllm",
    "value_heads": "grouped",
    "heads_first": ["Qcur"],
}
BATCH = {
    "engine": {"version": "1", "ranks": 1, "kv": "bf16"},
    "graph": "trunk",
    "requests": ["a", "b"],
    "lengths": [2, 1],
    "prompts": {"a": [1, 2]},
    "tokens": [1, 2, 3],
    "positions": [0, 1, 0],
    "logit_rows": [-1, 0, 1],
    "arrays": {"logits_processor.output": torch.ones(2, 8), "model.norm.output.0": torch.ones(3, 8)},
}
ODD = [None, True, 0, 1, 2, -1, 10**30, 1.5, math.nan, math.inf, [], {}, [[]], [0], [None], {"": {}}]
ODD += ["", "\0", "\ud800", "\udce9", "<b>&\x1b", "x" * 300, ".", "*", "{n}", "{rank}", "z-99", "draft", "new_state-0"]


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutated(document, rng):
    """With a value or two replaced, removed, repeated or put under another key."""
    document = copy.deepcopy(document)
    for _ in range(rng.choice([1, 1, 2])):
        found = list(places(document))
        (holder, key), (other, other_key) = rng.choice(found), rng.choice(found)
        value = copy.deepcopy(rng.choice([rng.choice(ODD), other[other_key]]))
        kind = rng.random()
        if kind < 0.15:
            del holder[key]
        elif kind < 0.3 and isinstance(holder, list):
            holder.insert(key, copy.deepcopy(holder[key]))
        elif kind < 0.3:
            holder[value if isinstance(value, str) else str(other_key)] = holder.pop(key)
        else:
            holder[key] = value
    return document


@pytest.fixture
def folder(tmp_path, served):
    rows = torch.ones(3, served.spec.width)
    for scale, name in enumerate("ab", 1):
        arrays = {"ids": [1, 2, 3], "out": [(rows * scale, rows)], "ba.0": torch.ones(3, 12), "debug": rows}
        torch.save(arrays, tmp_path / f"{name}.pt")
    return tmp_path


def read_everything(folder, model, names=None):
    input_files(folder, names)
    taps = open_taps(folder, model.spec, names)
    return [taps.read(step, name) for step in range(len(taps.steps)) for name in taps.names(step)]


@pytest.mark.parametrize("changed", ["manifest.json", "names.json"])
def test_mutated_manifests_and_name_maps(folder, served, changed):
    rng, read, documents = random.Random(changed), 0, {"manifest.json": MANIFEST, "names.json": NAMES}
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    assert len(read_everything(folder, served, folder / "names.json")) == 12
    for _ in range(300):
        (folder / changed).write_text(json.dumps(mutated(documents[changed], rng)))
        try:
            read_everything(folder, served, folder / "names.json")
            read += 1
            if read % 12 == 0:  # judging takes far longer than reading
                result = compare(folder, served, names=folder / "names.json", blind_spots=False)
                report = Report(Device("cpu", "CPU"), [result], {})
                assert render_html(report).encode() and render_junit(report).encode()
        except (TapSetError, BadInput) as error:
            assert str(error)
    assert 24 < read < 276


def test_mutated_passes_of_vllm(tmp_path, served):
    rng, read = random.Random(0), 0
    (tmp_path / "rank0").mkdir()
    for _ in range(200):
        torch.save(mutated(BATCH, rng), tmp_path / "rank0" / "pass00000.pt")
        try:
            read += bool(read_everything(tmp_path, served))
        except TapSetError as error:
            assert str(error)
    assert 20 < read < 180


def test_a_rule_with_many_stars_does_not_backtrack():
    names = read_name_map({"*a" * 40 + "*b": None})
    assert names.keeps("a" * 200)
    assert not names.keeps("a" * 200 + "b")
