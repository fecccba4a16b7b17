"""IQ1, IQ2 and IQ3, whose codes pick points of a grid: eight weights at once, or four in IQ3.

Repacking only gathers each field of GGUF's blocks into a plane, widest elements first.
"""

import torch
import triton.language as tl
from gguf import quants
from torch import Tensor

from tapgate.kernels.formats.codes import Codes, float16, scaled, share
from tapgate.kernels.formats.fields import Weights, half, value
from tapgate.kernels.formats.planes import join
from tapgate.kernels.runtime.launch import inline

ZERO = tl.constexpr(64)


def grid(type: str) -> Tensor:
    """The `gguf` package's grid, plus `ZERO`, a byte to a weight. IQ1's is in eighths, the size of its shift."""
    source = getattr(quants, type)
    source.init_grid()
    points = torch.tensor(source.grid).flatten() * (8 if type.startswith("IQ1") else 1)
    return (points + ZERO.value).to(torch.uint8).view(torch.int32)


def repack_fields(raw: Tensor, sizes: tuple[int, ...], first: int = 1) -> Tensor:
    """Blocks made of fields of these sizes, as planes from field `first` on, and then those before it."""
    fields = raw.reshape(len(raw), -1, sum(sizes)).split(list(sizes), -1)
    return join(*fields[first:], *fields[:first])


@inline
def _point(table: tl.tensor, code: tl.tensor) -> Codes:
    point = value(table, code, 0, tl.int64)
    return point.to(tl.int32), (point >> 32).to(tl.int32)


@inline
def _negate(word: tl.tensor, signs: tl.tensor) -> tl.tensor:
    """Mirror about `ZERO` the bytes whose bit is set among the four lowest of `signs`."""
    ones = ((signs & 15) * 0x00204081) & 0x01010101
    return (word ^ (ones * 127)) + ones


@inline
def _signed(low: tl.tensor, high: tl.tensor, signs: tl.tensor, scale: tl.tensor) -> Weights:
    return scaled(_negate(low, signs), _negate(high, signs >> 4), scale, ZERO)


@inline
def _even(signs: tl.tensor) -> tl.tensor:
    """Seven sign bits, and an eighth that makes their number even. 0x6996 lists the parity of each nibble."""
    return signs | (0x6996 >> ((signs ^ (signs >> 4)) & 15)) << 7


@inline
def _shifted(table: tl.tensor, code: tl.tensor, down: tl.tensor, scale: tl.tensor) -> Weights:
    low, high = _point(table, code)
    shift = tl.where(down, -0x01010101, 0x01010101)
    return scaled(low + shift, high + shift, scale * 0.125, ZERO)


@inline
def _odd(own: tl.tensor) -> tl.tensor:
    return (2 * own + 1).to(tl.float32)


@inline
def decode_iq1_s(row: tl.tensor, table: tl.tensor, unit: tl.tensor, UNITS: tl.constexpr) -> Weights:
    rest = value(row, unit, 2 * UNITS, tl.int16).to(tl.int32)
    code = share(value(row, unit, 0, tl.int32), 8, 1) | share(rest, 3, 1) << 8
    return _shifted(table, code, rest < 0, float16(row, unit // 8, 3 * UNITS) * _odd((rest >> 12) & 7))


@inline
def decode_iq1_m(row: tl.tensor, table: tl.tensor, unit: tl.tensor, UNITS: tl.constexpr) -> Weights:
    """Each of a block's four scale words has four 3-bit scales, under a nibble of the block's own."""
    scales = value(row, unit // 8, 0, tl.int64)
    block = ((scales >> 12) & 0xF) | ((scales >> 24) & 0xF0) | ((scales >> 36) & 0xF00) | ((scales >> 48) & 0xF000)
    own = share(scales >> (16 * (unit % 8 // 2) + 6 * (unit % 2)), 3, 2)
    rest = share(value(row, unit, 5 * UNITS // 2, tl.int16), 4, 1)
    code = share(value(row, unit, UNITS // 4, tl.int32), 8, 1) | (rest & 7) << 8
    return _shifted(table, code, rest > 7, half(block) * _odd(own))


@inline
def decode_iq2_xxs(row: tl.tensor, table: tl.tensor, unit: tl.tensor, UNITS: tl.constexpr) -> Weights:
    word = value(row, unit, 0, tl.int64)
    rest = (word >> 32).to(tl.int32)
    low, high = _point(table, share(word.to(tl.int32), 8, 1))
    scale = float16(row, unit // 8, 4 * UNITS) * _odd((rest >> 28) & 15) * 0.125
    return _signed(low, high, _even(share(rest, 7, 1)), scale)


@inline
def decode_iq2_xs(row: tl.tensor, table: tl.tensor, unit: tl.tensor, UNITS: tl.constexpr) -> Weights:
    word = share(value(row, unit, 0, tl.int64), 16, 1)
    low, high = _point(table, word & 511)
    own = share(value(row, unit, 8 * UNITS, tl.int8), 4, 2)
    return _signed(low, high, _even(word >> 9), float16(row, unit // 8, 9 * UNITS // 2) * _odd(own) * 0.125)


@inline
def decode_iq2_s(row: tl.tensor, table: tl.tensor, unit: tl.tensor, UNITS: tl.constexpr) -> Weights:
    top = share(value(row, unit, 8 * UNITS, tl.int8), 2, 1)
    low, high = _point(table, share(value(row, unit, 0, tl.int32), 8, 1) | top << 8)
    signs = share(value(row, unit, UNITS, tl.int32), 8, 1)
    own = share(value(row, unit, 9 * UNITS, tl.int8), 4, 2)
    return _signed(low, high, signs, float16(row, unit // 8, 5 * UNITS) * _odd(own) * 0.125)


@inline
def decode_iq3_xxs(row: tl.tensor, table: tl.tensor, unit: tl.tensor, UNITS: tl.constexpr) -> Weights:
    codes = share(value(row, unit, 0, tl.int64), 16, 1)
    rest = value(row, unit, 2 * UNITS, tl.int32)
    scale = float16(row, unit // 8, 6 * UNITS) * _odd((rest >> 28) & 15) * 0.25
    return _signed(tl.load(table + (codes & 255)), tl.load(table + (codes >> 8)), _even(share(rest, 7, 1)), scale)


@inline
def decode_iq3_s(row: tl.tensor, table: tl.tensor, unit: tl.tensor, UNITS: tl.constexpr) -> Weights:
    codes = share(value(row, unit, 0, tl.int64), 16, 1)
    top = share(value(row, unit, 8 * UNITS, tl.int8), 2, 1)
    low, high = tl.load(table + ((codes & 255) | (top & 1) << 8)), tl.load(table + ((codes >> 8) | (top & 2) << 7))
    signs = share(value(row, unit, 9 * UNITS // 4, tl.int32), 8, 1)
    own = (value(row, unit // 2, 13 * UNITS, tl.int8).to(tl.int32) >> (4 * (unit % 2))) & 15
    return _signed(low, high, signs, float16(row, unit // 8, 27 * UNITS // 4) * _odd(own))
