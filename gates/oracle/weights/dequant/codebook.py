"""Types whose codes index a table. The tables come from the `gguf` package."""

from functools import cache

import torch
from gguf import quants
from torch import Tensor

from tapgate.gates.oracle.weights.dequant.bits import fields, half, numbers, planes, scaled

IQ1_SHIFT = 0.125


@cache
def _table(type: str, device: torch.device) -> Tensor:
    """One row of weights for each code."""
    source = getattr(quants, type)
    if hasattr(source, "kvalues"):
        return torch.tensor(source.kvalues, dtype=torch.float32, device=device)[:, None]
    source.init_grid()
    return torch.tensor(source.grid[0, 0], dtype=torch.float32, device=device)


def _look_up(type: str, codes: Tensor) -> Tensor:
    return _table(type, codes.device)[codes.int()].flatten(1)


def _signs(bits: Tensor) -> Tensor:
    """A set bit is -1."""
    return 1 - 2 * bits.float()


def _even_signs(sevens: Tensor) -> Tensor:
    """Eight signs from seven bits: the eighth makes the number of minus signs even."""
    bits = fields(sevens.to(torch.uint8), 1, 7).unflatten(1, (-1, 7))
    return _signs(torch.cat([bits, bits.sum(2, keepdim=True, dtype=torch.uint8) & 1], 2).flatten(1))


def iq1_s(blocks: Tensor) -> Tensor:
    d, low, rest = blocks.split([2, 32, 16], 1)
    words = numbers(rest, torch.int16)
    values = _look_up("IQ1_S", low | fields(words, 3, 4) << 8).unflatten(1, (8, 32))
    return scaled(half(d) * (2 * (words >> 12 & 7) + 1), values + IQ1_SHIFT * _signs(words < 0)[..., None])


def iq1_m(blocks: Tensor) -> Tensor:
    low, high, rest = blocks.split([32, 16, 8], 1)
    nibbles = fields(high, 4, 2)
    d = rest[:, 1::4] >> 4 | rest[:, 3::4] & 0xF0  # the top nibble of each of four words
    values = _look_up("IQ1_M", low | (nibbles & 7).int() << 8).unflatten(1, (32, 8))
    scales = half(d) * (2 * fields(numbers(rest, torch.int16), 3, 4) + 1)
    return scaled(scales, values + IQ1_SHIFT * _signs(nibbles >> 3)[..., None])


def iq2_xxs(blocks: Tensor) -> Tensor:
    d, rest = blocks.split([2, 64], 1)
    codes, tail = (part.flatten(1) for part in rest.unflatten(1, (8, 8)).split(4, 2))
    words = numbers(tail, torch.int32)
    scales = half(d) * (0.5 + (words >> 28 & 15)) * 0.25
    return scaled(scales, _look_up("IQ2_XXS", codes) * _even_signs(fields(words, 7, 4)))


def iq2_xs(blocks: Tensor) -> Tensor:
    d, rest, nibbles = blocks.split([2, 64, 8], 1)
    words = numbers(rest, torch.int16)
    scales = half(d) * (0.5 + fields(nibbles, 4, 2)) * 0.25
    return scaled(scales, _look_up("IQ2_XS", words & 511) * _even_signs(words >> 9 & 127))


def iq2_s(blocks: Tensor) -> Tensor:
    d, low, signs, high, nibbles = blocks.split([2, 32, 32, 8, 8], 1)
    values = _look_up("IQ2_S", low | fields(high, 2, 4).int() << 8)
    return scaled(half(d) * (0.5 + fields(nibbles, 4, 2)) * 0.25, values * _signs(fields(signs, 1, 8)))


def iq3_xxs(blocks: Tensor) -> Tensor:
    d, codes, tail = blocks.split([2, 64, 32], 1)
    words = numbers(tail, torch.int32)
    scales = half(d) * (0.5 + (words >> 28 & 15)) * 0.5
    return scaled(scales, _look_up("IQ3_XXS", codes) * _even_signs(fields(words, 7, 4)))


def iq3_s(blocks: Tensor) -> Tensor:
    d, low, high, signs, nibbles = blocks.split([2, 64, 8, 32, 4], 1)
    values = _look_up("IQ3_S", low | fields(high, 1, 8).int() << 8)
    return scaled(half(d) * (1 + 2 * fields(nibbles, 4, 2)), values * _signs(fields(signs, 1, 8)))


def iq4_nl(blocks: Tensor) -> Tensor:
    d, codes = blocks.split([2, 16], 1)
    return half(d) * _look_up("IQ4_NL", planes(codes, 4, 16))


def iq4_xs(blocks: Tensor) -> Tensor:
    d, high, low, codes = blocks.split([2, 2, 4, 128], 1)
    scales = fields(low, 4, 2) | fields(high, 2, 4) << 4
    return scaled(half(d) * (scales.float() - 32), _look_up("IQ4_NL", planes(codes, 4, 16)))


def mxfp4(blocks: Tensor) -> Tensor:
    """The table holds twice each value, so the scale is 2 ** (exponent - 128), built from its bits."""
    exponent, codes = blocks[:, :1].int(), blocks[:, 1:]
    bits = torch.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23)
    return bits.view(torch.float32) * _look_up("MXFP4", planes(codes, 4, 16))
