"""The n-gram table is tens of GB, in one GGUF tensor or in a checkpoint's shards. Only the rows asked for are read."""

import json
import os
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from checkpoint_export import config_of, export, tensors_of
from checkpoints import save

from tapgate.gates.oracle.weights import Weights
from tapgate.model.arch.qwen4exp import TABLE
from tapgate.model.file import open_model
from tapgate.tools.fixture import Recipe, tiny_model
from tapgate.tools.fixture.writer import _write_header

MODULE = "model.layers.1.ple.ple_embedding"
SHARDS, SHARD_ROWS = 128, 2_500_000
ROWS = [SHARDS * SHARD_ROWS - 1, 0, SHARD_ROWS, SHARD_ROWS - 1, 10 * SHARD_ROWS + 7, 0]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("table") / "m.gguf", "F32", architecture="qwen4exp")


def test_joined_tensors_equal_those_of_the_gguf_file(small, tmp_path, device):
    ours, saved = Weights(small, device.name), Weights(open_model(export(small, tmp_path)), device.name)
    rows = torch.randperm(small.spec.ngram.rows, generator=torch.Generator().manual_seed(0)).repeat(2)
    assert torch.equal(saved.rows(TABLE, rows), ours.rows(TABLE, rows))
    assert torch.equal(saved.whole("blk.3.nextn.eh_proj.weight"), ours.whole("blk.3.nextn.eh_proj.weight"))


def test_fp8_shards_share_one_scale(small, tmp_path):
    tensors = tensors_of(small, shards=3)
    codes = {name: (8 * values).to(torch.float8_e4m3fn) for name, values in tensors.items() if ".shard_" in name}
    tensors |= codes | {f"{MODULE}.ngram_embedding.weight_scale": torch.tensor(0.125)}
    weights = Weights(open_model(save(tensors, tmp_path, config_of(small.spec, 3))), "cpu")
    rows = torch.arange(0, small.spec.ngram.rows, 97)
    assert torch.equal(weights.rows(TABLE, rows), torch.cat([shard.double() for shard in codes.values()])[rows] / 8)


def sparse_gguf(small, ngram, folder):
    _write_header(path := folder / "m.gguf", Recipe(replace(small.spec, ngram=ngram), {"*": "F32"}))
    return path, path, open_model(path).tensors[TABLE].entry.offset


def sparse_checkpoint(small, ngram, folder):
    tensors = {name: values for name, values in tensors_of(small).items() if ".shard_" not in name}
    tensors[f"{MODULE}.ngram_heads_offsets"] = torch.tensor(ngram.offsets)
    tensors[f"{MODULE}.ngram_heads_vocab_sizes"] = torch.tensor(ngram.moduli)
    save(tensors, folder, config_of(replace(small.spec, ngram=ngram)))
    size, shard = SHARD_ROWS * ngram.dim * 4, {"dtype": "F32", "shape": [SHARD_ROWS, ngram.dim]}
    listed = {
        f"{MODULE}.ngram_embedding.shard_{index}.weight": shard | {"data_offsets": [index * size, (index + 1) * size]}
        for index in range(SHARDS)
    }
    header = json.dumps(listed).encode()
    (file := folder / "table.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(file, 8 + len(header) + SHARDS * size)
    return folder, file, 8 + len(header)


@pytest.mark.parametrize("write", [sparse_gguf, sparse_checkpoint])
def test_a_table_of_41_gb_is_read_by_row(small, tmp_path, write):
    """It has as many rows as the released one. The file is all holes, but for the rows that are read."""
    of_head = SHARDS * SHARD_ROWS // 8
    ngram = replace(small.spec.ngram, offsets=tuple(range(0, 8 * of_head, of_head)), moduli=(of_head,) * 8)
    path, file, start = write(small, ngram, tmp_path)
    expected = np.stack([np.random.default_rng(row).random(ngram.dim, np.float32) for row in ROWS])
    with open(file, "r+b") as opened:
        for row, values in zip(ROWS, expected, strict=True):
            os.pwrite(opened.fileno(), values.tobytes(), start + row * values.nbytes)

    tracemalloc.start()
    model = open_model(path)
    found, identity = Weights(model, "cpu", kept=1 << 28).rows(TABLE, torch.tensor(ROWS)), model.identity()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    file.unlink()
    assert torch.equal(found, torch.from_numpy(expected).double()) and identity
    assert model.tensors[TABLE].nbytes > 40e9 and peak < 20e6
