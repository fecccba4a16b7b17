"""F32, F16 and BF16. A row is one plane for each word of a lane's eight weights."""

import triton.language as tl
from torch import Tensor

from tapgate.kernels.formats.fields import Weights, half, lane_words
from tapgate.kernels.formats.planes import join
from tapgate.kernels.runtime.launch import inline


def repack_32(raw: Tensor) -> Tensor:
    return join(raw.reshape(len(raw), -1, 8, 4).transpose(1, 2))


def repack_16(raw: Tensor) -> Tensor:
    return join(raw.reshape(len(raw), -1, 4, 4).transpose(1, 2))


@inline
def decode_f32(row: tl.tensor, table: tl.tensor, unit: tl.tensor, UNITS: tl.constexpr) -> Weights:
    weights: tl.tuple = ()
    for p in tl.static_range(8):
        weights += (lane_words(row, unit, 4 * UNITS * p).to(tl.float32, bitcast=True),)
    return weights, 1.0


@inline
def decode_f16(row: tl.tensor, table: tl.tensor, unit: tl.tensor, UNITS: tl.constexpr) -> Weights:
    weights: tl.tuple = ()
    for p in tl.static_range(4):
        pair = lane_words(row, unit, 4 * UNITS * p)
        weights += (half(pair), half(pair >> 16))
    return weights, 1.0


@inline
def decode_bf16(row: tl.tensor, table: tl.tensor, unit: tl.tensor, UNITS: tl.constexpr) -> Weights:
    weights: tl.tuple = ()
    for p in tl.static_range(4):
        pair = lane_words(row, unit, 4 * UNITS * p)
        weights += ((pair << 16).to(tl.float32, bitcast=True), (pair & -65536).to(tl.float32, bitcast=True))
    return weights, 1.0
