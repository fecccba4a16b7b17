"""Q8_0. Planes: each lane's first four codes, its last four, and a float16 scale for each unit."""

import triton.language as tl
from torch import Tensor

from tapgate.kernels.formats.fields import Weights, lane_words, value
from tapgate.kernels.formats.planes import join
from tapgate.kernels.runtime.launch import inline
from tapgate.kernels.runtime.ptx import BYTE_BIAS, ON_GPU, biased_byte


def repack_q8_0(raw: Tensor) -> Tensor:
    blocks = raw.reshape(len(raw), -1, 34)
    unsigned = (blocks[..., 2:] ^ 128).reshape(len(raw), -1, 2, 4)
    return join(unsigned.transpose(1, 2), blocks[..., :2])


@inline
def decode_q8_0(row: tl.tensor, table: tl.tensor, unit: tl.tensor, UNITS: tl.constexpr) -> Weights:
    low, high = lane_words(row, unit, 0), lane_words(row, unit, 4 * UNITS)
    scale = value(row, unit, 16 * UNITS, tl.float16).to(tl.float32)
    weights: tl.tuple = ()
    for p in tl.static_range(8):
        biased = biased_byte(low if p < 4 else high, p % 4)
        if ON_GPU:  # exact in one step only with a true fused multiply-add, which older interpreters lack
            weights += (tl.fma(biased, scale, scale * -(BYTE_BIAS + 128)),)
        else:
            weights += ((biased - (BYTE_BIAS + 128)) * scale,)
    return weights, 1.0
