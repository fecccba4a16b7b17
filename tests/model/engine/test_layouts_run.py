"""Layouts through the engine's loader and kernels."""

import pytest
import torch
from gguf_edits import as_ollama, draft_only, fuse_all

from tapgate.model.engine.config import EngineConfig
from tapgate.model.engine.engine import Engine
from tapgate.model.file import open_model
from tapgate.model.taps.stepper import Tapper


def logits(model, device):
    """Of the trunk and of the draft."""
    tapper = Tapper(Engine(model, EngineConfig(ctx=16, depth=2, chunk=16), device))
    trunk = tapper.trunk(0, [200, 150, 270], tapped=False)
    return trunk["result_output"], tapper.draft(tapped=False)["draft.result_output"]


@pytest.fixture(scope="module")
def expected(plain, device):
    return logits(plain, device)


def test_fused_sharded_ollama_file_with_a_separate_draft_gives_the_same_bits(file, expected, tmp_path, device):
    fuse_all(file)
    as_ollama(file)
    draft = file.copy()
    draft_only(draft)
    file.drop("blk.2.")
    model = open_model(file.write_shards(tmp_path / "m", 10, 10)[1], draft.write(tmp_path / "draft"))
    assert all(map(torch.equal, logits(model, device), expected))


def test_a_draft_uses_its_own_embedding_and_head(plain, file, expected, tmp_path, device):
    """Both are the target's with their rows moved, and the target is untouched."""
    file.tensors["blk.2.nextn.shared_head_head.weight"] = plain.raw("output.weight")[::-1], "Q6_K"
    trunk, draft = logits(open_model(file.write(tmp_path / "head")), device)
    assert torch.equal(trunk, expected[0]) and torch.equal(draft.flip(1), expected[1])
    file.tensors["blk.2.nextn.embed_tokens.weight"] = plain.raw("token_embd.weight")[::-1], "Q8_0"
    trunk, other = logits(open_model(file.write(tmp_path / "both")), device)
    assert torch.equal(trunk, expected[0]) and (other.argmax(1) != draft.argmax(1)).all()
