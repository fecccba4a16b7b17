"""Whatever is done to a model's headers and settings, using it ends in a result or in a named error."""

import contextlib
import copy
import json
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest
from checkpoint_export import export
from checkpoints import MOE_CONFIG, random_checkpoint, read_saved, save, save_tokenizer
from gguf_edits import Editable, V
from safetensors.torch import load_file

from tapgate.gates.weights import vocabulary
from tapgate.gates.weights.config import header_matches_config
from tapgate.model.errors import BadInput
from tapgate.model.file import open_model
from tapgate.model.files.hf.checkpoint import Checkpoint
from tapgate.model.files.inspect import inspect_model
from tapgate.tools.fixture import tiny_model

SAMPLES = sorted((Path(__file__).parents[2] / "gates/oracle/weights/samples").iterdir())
ODD_VALUES = [
    *(None, True, 0, 1, -1, 3, 64, 2**31, 2**64, 10**400, 0.5, -0.0, 1e308, float("nan"), float("inf")),
    *("", "yarn", "U8", "I32", "F8_E4M3", "\ud800", "a\0/..", [], [0], [1, 1], [[]], [None, "a"], {}, {"a": {}}),
]
ODD_KEYS = [0, -1, 3, (2**63, V.UINT64), 0.5, float("nan"), True, "x", [0], [1, 2, 3], [0.5], ["a"], [True, False]]


def mutated(document, rng):
    """A copy with one value, at any depth, replaced or removed."""
    document = parent = copy.deepcopy(document)
    while True:
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.8):
            break
        parent = parent[key]
    if rng.random() < 0.2:
        del parent[key]
    else:
        parent[key] = rng.choice(ODD_VALUES)
    return document


def outcomes(path, write, document, use, runs):
    """Use `runs` mutations of a document, and count the refusals. Any other exception fails the test."""
    rng, counts = random.Random(path.name), Counter()
    for _ in range(runs):
        write(path, mutated(document, rng))
        try:
            use()
            counts["result"] += 1
        except BadInput as error:
            assert str(error).isprintable() and len(str(error)) < 1000
            counts["refused"] += 1
    return counts


def write_json(path, document):
    path.write_text(json.dumps(document))


@pytest.fixture
def folder(plain, tmp_path):
    rope = MOE_CONFIG["rope_parameters"] | {"rope_type": "yarn", "factor": 2.0, "beta_fast": 32, "attention_factor": 1}
    config = {"model_type": "qwen3_5_moe", "text_config": MOE_CONFIG | {"rope_parameters": rope, "eos_token_id": 1}}
    save_tokenizer(plain.metadata, save(random_checkpoint(), tmp_path, config))
    write_json(tmp_path / "model.safetensors.index.json", {"weight_map": {"a": "model.safetensors"}})
    write_json(tmp_path / "generation_config.json", {"eos_token_id": [1, 2], "temperature": 1.0})
    settings = {"eos_token": {"content": "a"}, "added_tokens_decoder": {"287": {"content": "<a>", "special": True}}}
    write_json(tmp_path / "tokenizer_config.json", settings)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "runs"),
    [
        ("config.json", 300),
        ("model.safetensors.index.json", 40),
        ("tokenizer.json", 150),
        ("tokenizer_config.json", 60),
    ],
)
def test_mutated_settings(plain, folder, name, runs):
    def use():
        model = open_model(folder)
        ours, theirs = vocabulary.Vocabulary(plain.metadata), vocabulary.Vocabulary(model.metadata)
        header_matches_config(plain.spec, model.checkpoint)
        vocabulary.tokenizer_matches_checkpoint(ours, theirs)
        vocabulary.special_tokens_match_checkpoint(ours, theirs, model.checkpoint)

    use()
    assert outcomes(folder / name, write_json, json.loads((folder / name).read_text()), use, runs)["refused"]


@pytest.mark.parametrize("architecture", ["qwen3next", "qwen4exp"])
def test_mutated_settings_of_the_other_architectures(architecture, tmp_path):
    sizes = {"delta_dim": 32, "expert_width": 32, "ffn_width": 32}
    model = tiny_model(tmp_path / "m.gguf", architecture=architecture, **sizes)
    folder, file = export(model, tmp_path / "hf", shards=2), Editable.read(model.path)

    def use():
        header_matches_config(model.spec, Checkpoint(folder))
        open_model(folder)

    config = folder / "config.json"
    assert min(outcomes(config, write_json, json.loads(config.read_text()), use, 200).values()) > 20

    rng, keys, refused = random.Random(0), [key for key in file.keys if key.startswith(architecture)], 0
    for _ in range(80):
        changed = file.copy()
        changed.keys[rng.choice(keys)] = rng.choice(ODD_KEYS)
        refused += not inspect_model(changed.write(tmp_path / "changed")).can_judge
    assert 20 < refused < 80


def decode_all(folder):
    checkpoint = Checkpoint(folder)
    for name, weight in checkpoint.weights.items():
        if weight.scheme != "float":
            assert read_saved(checkpoint, name).shape == weight.shape


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_mutated_quantization_settings_and_tensor_headers(sample, tmp_path):
    folder = shutil.copytree(sample, tmp_path / "m")
    whole = (folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")

    def write_header(path, document):
        text = json.dumps(document).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text + whole[end:])

    def use():
        decode_all(folder)

    for path in sorted(folder.glob("*.json")):
        assert outcomes(path, write_json, json.loads(path.read_text()), use, 30)["result"]
        shutil.copy(sample / path.name, path)
    assert outcomes(folder / "model.safetensors", write_header, json.loads(whole[8:end]), use, 40)["refused"]


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_parts_of_other_shapes_never_decode_to_a_wrong_shape(sample, tmp_path):
    tensors, config = load_file(sample / "model.safetensors"), Checkpoint(sample).config
    edits = (lambda t: t[None], lambda t: t.flatten(), lambda t: t[:-1], lambda t: t[..., :1], lambda t: t[:0])
    refused = 0
    for name, values in tensors.items():
        for edit in (*edits, lambda t: t.transpose(0, -1), lambda t: t.double()):
            save(tensors | {name: edit(values[None] if values.ndim == 0 else values)}, tmp_path, config)
            refused += 1
            with contextlib.suppress(BadInput):
                decode_all(tmp_path)
                refused -= 1
    assert refused > len(tensors)


def test_gguf_keys_of_other_types(file, plain, tmp_path):
    rng, refused = random.Random(0), 0
    theirs = vocabulary.Vocabulary(plain.metadata)
    for _ in range(120):
        changed = file.copy()
        changed.keys[rng.choice(list(file.keys))] = rng.choice(ODD_KEYS)
        report = inspect_model(changed.write(tmp_path / "m"))
        refused += not report.can_run
        if report.can_judge:
            ours = vocabulary.Vocabulary(open_model(report.path).metadata)
            vocabulary.tokenizer_matches_checkpoint(ours, theirs)
            assert all(type(token) is int for token in ours.stop_tokens())
    assert 20 < refused < 100
