"""IQ4_NL, IQ4_XS and MXFP4, whose codes pick one of 16 levels. Planes: nibbles in weight order, then scales."""

import torch
import triton.language as tl
from gguf import quants
from torch import Tensor

from tapgate.kernels.formats.codes import Codes, float16, scaled
from tapgate.kernels.formats.fields import Weights, lane_words, value
from tapgate.kernels.formats.planes import join, split_bits
from tapgate.kernels.runtime.launch import inline
from tapgate.kernels.runtime.ptx import BYTE_BIAS, ON_GPU, biased_byte

ZERO = tl.constexpr(128)


def levels(type: str) -> Tensor:
    """The `gguf` package's levels, plus `ZERO`, as the bytes of four words."""
    return (torch.tensor(getattr(quants, type).kvalues) + ZERO.value).to(torch.uint8).view(torch.int32)


def _nibbles(packed: Tensor) -> Tensor:
    codes = join(split_bits(packed.unflatten(-1, (-1, 16)), 4, dim=-2))
    return codes[:, 0::2] | codes[:, 1::2] << 4


def repack_levels(raw: Tensor, head: int) -> Tensor:
    """Blocks of one unit, which start with `head` bytes of scale."""
    scales, codes = raw.reshape(len(raw), -1, head + 16).split([head, 16], -1)
    return join(_nibbles(codes), scales)


def repack_iq4_xs(raw: Tensor) -> Tensor:
    block, own_top, own_low, codes = raw.reshape(len(raw), -1, 136).split([2, 2, 4, 128], -1)
    own = join(split_bits(own_low, 4, dim=-1)) | join(split_bits(own_top, 2, dim=-1)) << 4
    return join(_nibbles(codes), own, block)


@inline
def _pick_bytes(first: tl.tensor, second: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Byte `i` of the result is the one of two words' eight that nibble `i` of `selector` names."""
    if ON_GPU:
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [first, second, selector], dtype=tl.int32, is_pure=True, pack=1
        )
    else:
        picked = selector & 0
        for i in tl.static_range(4):
            index = selector >> (4 * i)
            picked |= ((tl.where((index & 4) == 0, first, second) >> (8 * (index & 3))) & 255) << (8 * i)
        return picked


@inline
def _four_levels(table: tl.tensor, nibbles: tl.tensor) -> tl.tensor:
    """The levels of the four lowest nibbles, as bytes. The table stays in registers."""
    lower = _pick_bytes(tl.load(table), tl.load(table + 1), nibbles & 0x7777)
    upper = _pick_bytes(tl.load(table + 2), tl.load(table + 3), nibbles & 0x7777)
    return _pick_bytes(lower, upper, ((nibbles >> 1) & 0x4444) | 0x3210)


@inline
def _levels(row: tl.tensor, table: tl.tensor, unit: tl.tensor) -> Codes:
    nibbles = lane_words(row, unit, 0)
    return _four_levels(table, nibbles), _four_levels(table, nibbles >> 16)


@inline
def decode_iq4_nl(row: tl.tensor, table: tl.tensor, unit: tl.tensor, UNITS: tl.constexpr) -> Weights:
    low, high = _levels(row, table, unit)
    return scaled(low, high, float16(row, unit, 8 * UNITS), ZERO)


@inline
def decode_iq4_xs(row: tl.tensor, table: tl.tensor, unit: tl.tensor, UNITS: tl.constexpr) -> Weights:
    own = value(row, unit, 16 * UNITS, tl.uint8).to(tl.int32) - 32
    low, high = _levels(row, table, unit)
    return scaled(low, high, float16(row, unit // 8, 17 * UNITS // 2) * own.to(tl.float32), ZERO)


@inline
def decode_mxfp4(row: tl.tensor, table: tl.tensor, unit: tl.tensor, UNITS: tl.constexpr) -> Weights:
    """The levels are doubled, so the scale is 2 ** (exponent - 128). The two least are subnormal.

    That range is too wide for `scaled`. With 2 ** 16 left to the factor, the bias times any scale is exact and finite.
    """
    word = value(row, unit // 4, 4 * UNITS, tl.int32)  # a load of bytes would give the GEMM's threads other units
    exponent = (word >> (8 * (unit % 4))) & 255
    bits = tl.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23)
    low, high = _levels(row, table, unit)
    scale = bits.to(tl.float32, bitcast=True) * 2.0**-16
    weights: tl.tuple = ()
    for p in tl.static_range(8):
        weights += (tl.fma(biased_byte(low if p < 4 else high, p % 4), scale, scale * -(BYTE_BIAS + ZERO)),)
    return weights, 2.0**16
