"""The quantized bands against ggml's own quantizers."""

import ctypes
from pathlib import Path

import numpy as np
import pytest
import torch

from tapgate.gates.oracle.weights.dequant import dequantize
from tapgate.gates.weights.tolerance import worst_miss
from tapgate.model.files.gguf.types import FLOAT_TYPES, TYPES, row_bytes

QUANTIZED = [kind for kind in TYPES if kind not in FLOAT_TYPES]
ROWS, LENGTH = 32, 256


@pytest.fixture(scope="module")
def round_trip():
    llama_cpp = pytest.importorskip("llama_cpp")
    quantize = ctypes.CDLL(next(Path(llama_cpp.__file__).parent.glob("lib/libggml-base*"))).ggml_quantize_chunk
    quantize.argtypes = [ctypes.c_int, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 3, ctypes.c_void_p]

    def round_trip(values, kind, importance):
        values, importance = values.astype(np.float32), importance.astype(np.float32)
        packed = np.zeros((ROWS, row_bytes(kind, LENGTH)), np.uint8)
        quantize(TYPES[kind].id, values.ctypes.data, packed.ctypes.data, 0, ROWS, LENGTH, importance.ctypes.data)
        return dequantize(torch.from_numpy(packed), kind), torch.from_numpy(values)

    return round_trip


@pytest.mark.parametrize("kind", QUANTIZED)
def test_ggmls_quantizer_is_within_the_band(round_trip, kind):
    rng = np.random.default_rng(0)
    normal = 0.02 * rng.standard_normal((ROWS, LENGTH))
    cases = {
        "normal": normal,
        "heavy tails": 0.02 * rng.standard_t(3, normal.shape),
        "uniform": rng.uniform(-1, 1, normal.shape),
        "outlier columns": normal * np.where(np.arange(LENGTH) % 97, 1, 30),
        "rows down to zero": normal * np.logspace(0, -9, ROWS)[:, None],
    }
    for name, values in cases.items():
        for importance in (np.ones(LENGTH), np.exp(2 * rng.standard_normal(LENGTH))):
            assert worst_miss(*round_trip(values, kind, importance), kind).ratio <= 1, name


@pytest.mark.parametrize("kind", QUANTIZED)
def test_other_weights_are_outside_the_band(round_trip, kind):
    stored, values = round_trip(0.02 * np.random.default_rng(0).standard_normal((ROWS, LENGTH)), kind, np.ones(LENGTH))
    for wrong in (stored.roll(1, 0), stored.roll(32, 1), -stored, 0 * stored, stored * torch.inf):
        assert worst_miss(wrong, values, kind).ratio > 1
