"""Matrices that reach the GPU in the background decode as they do on a CPU."""

import gc

import pytest
import torch

from tapgate.gates.oracle.weights import Weights, decoded, device_copies, gguf
from tapgate.gates.oracle.weights.dequant import dequantize
from tapgate.tools.fixture import tiny_model

HEAD, EXPERTS = "output.weight", "blk.0.ffn_up_exps.weight"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(decoded, "AT_ONCE", {"cuda": 4096, "cpu": 4096})
    monkeypatch.setattr(device_copies, "PIECE_BYTES", 10_000)
    return tiny_model(tmp_path / "m.gguf", "Q8_0")


def read(weights):
    chosen = torch.tensor([1, 3], device=weights.device)
    return [torch.cat([m.value for m in weights.row_blocks(HEAD)]).cpu(), weights.experts(EXPERTS, chosen).value.cpu()]


@pytest.mark.needs_gpu
@pytest.mark.parametrize("head_is_too_large", [False, True])
def test_prefetched_weights_keep_their_bits_and_leave_with_their_layer(model, monkeypatch, head_is_too_large):
    head_bytes = model.tensors[HEAD].nbytes
    monkeypatch.setattr(gguf, "PREFETCHED_BYTES", head_bytes - head_is_too_large)
    gc.collect()
    weights, before = Weights(model, "cuda"), torch.cuda.memory_allocated()
    with torch.inference_mode():
        weights.prefetch(HEAD)
        assert (torch.cuda.memory_allocated() >= before + head_bytes) != head_is_too_large
        weights.prefetch(EXPERTS)
        assert all(map(torch.equal, read(weights), read(Weights(model, "cpu"))))
    held = torch.cuda.memory_allocated()
    weights.next_layer()
    assert torch.cuda.memory_allocated() <= held - model.tensors[EXPERTS].nbytes


def test_another_decoder_leaves_the_first_alone(model):
    weights = Weights(model, "cpu")
    right = read(weights)
    negated = read(weights.decoded_by(lambda packed, kind: -dequantize(packed, kind)))
    assert all(torch.equal(-wrong, value) for wrong, value in zip(negated, right, strict=True))
    assert all(map(torch.equal, read(weights), right))
