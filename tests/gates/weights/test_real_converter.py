"""The gate on what llama.cpp's converter writes. TAPGATE_LLAMA_SOURCE is llama.cpp as in llama-cpp-python 0.3.38."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from checkpoint_export import export
from gguf_edits import Editable

from tapgate.gates.request import Request
from tapgate.gates.weights.gate import run
from tapgate.model.arch.qwen4exp import TABLE
from tapgate.model.file import open_model
from tapgate.model.text.tokenizer import Tokenizer
from tapgate.tools.fixture import tiny_model

SOURCE = os.environ.get("TAPGATE_LLAMA_SOURCE")
pytestmark = pytest.mark.skipif(not SOURCE, reason="TAPGATE_LLAMA_SOURCE does not name llama.cpp's source")

ARCHITECTURES = ("qwen35moe", "qwen3next", "qwen4exp")
SIZES = {"value_heads": 6, "delta_dim": 32, "expert_width": 64, "ffn_width": 64}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A folder with each checkpoint NAME, and NAME.gguf."""
    from transformers import PreTrainedTokenizerFast

    root = tmp_path_factory.mktemp("converted")
    for name in ARCHITECTURES:
        model = tiny_model(root / f"{name}.fixture", "F32", architecture=name, **SIZES)
        export(model, root / name, torch.bfloat16, shards=12)
        eos = model.metadata["tokenizer.ggml.tokens"][model.spec.vocab - 1]
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(model.metadata)._bpe, eos_token=eos)
        tokenizer.save_pretrained(root / name)
    shutil.copytree(root / "qwen4exp", root / "as-shipped")
    folders = [root / name for name in (*ARCHITECTURES, "as-shipped")]
    command = [sys.executable, Path(__file__).with_name("convert.py"), SOURCE, *folders]
    done = subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return root


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_right_conversion_passes_every_clause(converted, device, name):
    model = open_model(converted / f"{name}.gguf")
    result = run(Request(model, device, checkpoint=converted / name))
    assert [clause.verdict for clause in result.clauses] == ["pass"] * 8, result.findings
    assert model.spec.has_draft


def test_the_converters_dense_attention_is_caught_and_named(converted, device):
    model = open_model(converted / "as-shipped.gguf")
    (finding,) = run(Request(model, device, checkpoint=converted / "as-shipped")).findings
    assert (finding.layers, finding.matches) == ((2,), ("sparse attention written as dense",))
    assert "attend densely" in model.notices[0]


@pytest.fixture
def findings(converted, device, tmp_path):
    """Those of a converted file, after an edit."""

    def findings(name, edit):
        edit(file := Editable.read(converted / f"{name}.gguf"))
        return run(Request(open_model(file.write(tmp_path / "m.gguf")), device, checkpoint=converted / name)).findings

    return findings


@pytest.mark.parametrize(
    ("key", "edit", "setting"),
    [
        ("attention.indexer.top_k", lambda keys: 2 * keys, "indexer.budget"),
        ("attention.compress_ratios", lambda keys: [*keys[:-1], 0], "draft_key_block"),
        ("ple.layer_multipliers", lambda numbers: [int(torch.tensor(n).float()) for n in numbers], "ngram.multipliers"),
        ("ple.eos_token_id", lambda token: token - 1, "ngram.eos"),
    ],
)
def test_a_wrong_setting_of_the_indexer_or_the_table(findings, key, edit, setting):
    (finding,) = findings("qwen4exp", lambda file: file.set(key, edit(file.keys[f"qwen4exp.{key}"])))
    assert finding.tap == setting


def in_name_order(table):
    shards = table.chunk(12)
    return torch.cat([shards[index] for index in sorted(range(12), key=str)])


@pytest.mark.parametrize(
    ("name", "tensor", "fault", "matches"),
    [
        ("qwen4exp", TABLE, in_name_order, "shards joined in the order of their names, 10 before 2"),
        ("qwen4exp", "blk.1.ple_norm_key.weight", lambda w: w - 1, "norm gains lack their +1"),
        ("qwen4exp", "blk.2.indexer.k_norm.weight", lambda w: w - 1, "norm gains lack their +1"),
        ("qwen4exp", "blk.3.nextn.eh_proj.weight", lambda w: w.roll(256, 1), "embedding and hidden halves exchanged"),
        (
            "qwen3next",
            "blk.0.ssm_ba.weight",
            lambda w: w[[0, 1, 2, 6, 7, 8, 3, 4, 5, 9, 10, 11]],
            "fused projection cut in two, not key head by key head",
        ),
    ],
)
def test_a_converter_fault_is_named(findings, name, tensor, fault, matches):
    def edit(file):
        file.put(tensor, fault(torch.from_numpy(file.values(tensor))), file.tensors[tensor][1])

    (finding,) = findings(name, edit)
    assert (finding.tap, finding.matches) == (tensor.replace("ssm_ba", "ssm_alpha"), (matches,))
