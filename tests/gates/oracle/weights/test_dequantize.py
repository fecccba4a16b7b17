import gguf
import numpy as np
import pytest
import torch

from tapgate.gates.oracle.weights import dequant
from tapgate.gates.oracle.weights.dequant import DECODERS, dequantize
from tapgate.model.errors import BadInput


def random_rows(type, shape, weights):
    """Every byte is random, so scales cover subnormals, infinities and NaN as well."""
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]
    return np.random.default_rng(0).integers(0, 256, (*shape, weights // block * size), dtype=np.uint8)


def assert_same_bits(got, raw, type):
    with np.errstate(all="ignore"):
        want = gguf.dequantize(np.ascontiguousarray(raw), gguf.GGMLQuantizationType[type])
    got = got.cpu().numpy()
    assert got.shape == want.shape
    assert np.array_equal(np.isnan(got), np.isnan(want))
    assert np.array_equal(got.view(np.int32)[~np.isnan(want)], want.view(np.int32)[~np.isnan(want)])


@pytest.mark.parametrize("type", DECODERS)
def test_equals_the_gguf_package_bit_for_bit(type, device):
    raw = random_rows(type, (5, 70), 768)
    assert_same_bits(dequantize(torch.from_numpy(raw).to(device.name), type), raw, type)


@pytest.mark.parametrize("type", DECODERS)
def test_takes_strided_single_and_no_rows(type, device):
    raw = random_rows(type, (3, 4), 256)
    rows = torch.from_numpy(raw).to(device.name)
    assert_same_bits(dequantize(rows[:, 1:3], type), raw[:, 1:3], type)
    assert_same_bits(dequantize(rows[1, 1], type), raw[1, 1], type)
    assert dequantize(rows[:0], type).shape == (0, 4, 256)


def test_a_large_tensor_is_decoded_in_parts(monkeypatch):
    monkeypatch.setattr(dequant, "WEIGHTS_AT_ONCE", 1024)
    raw = random_rows("Q5_K", (7,), 768)
    assert_same_bits(dequantize(torch.from_numpy(raw), "Q5_K"), raw, "Q5_K")


def test_refuses_an_unknown_type_and_a_partial_block():
    with pytest.raises(BadInput, match="TQ1_0"):
        dequantize(torch.zeros(54, dtype=torch.uint8), "TQ1_0")
    with pytest.raises(BadInput, match="34 bytes"):
        dequantize(torch.zeros(2, 17, dtype=torch.uint8), "Q8_0")
