"""K-quants: 256 weights in groups, whose small integer scales multiply the block's own."""

import torch
from torch import Tensor

from tapgate.gates.oracle.weights.dequant.bits import half, planes, scaled


def q2_k(blocks: Tensor) -> Tensor:
    scales, codes, d, dmin = blocks.split([16, 64, 2, 2], 1)
    return scaled(half(d) * (scales & 15), planes(codes, 2, 32)) - (half(dmin) * (scales >> 4))[..., None]


def q3_k(blocks: Tensor) -> Tensor:
    high, low, scales_low, scales_high, d = blocks.split([32, 64, 8, 4, 2], 1)
    scales = planes(scales_low, 4, 8) | planes(scales_high, 2, 4) << 4
    codes = planes(low, 2, 32) | planes(high, 1, 32) << 2
    return scaled(half(d) * (scales.float() - 32), codes.float() - 4)


def q4_k(blocks: Tensor) -> Tensor:
    head, codes = blocks.split([16, 128], 1)
    return _affine(head, planes(codes, 4, 32))


def q5_k(blocks: Tensor) -> Tensor:
    head, high, low = blocks.split([16, 32, 128], 1)
    return _affine(head, planes(low, 4, 32) | planes(high, 1, 32) << 4)


def q6_k(blocks: Tensor) -> Tensor:
    low, high, scales, d = blocks.split([128, 64, 16, 2], 1)
    codes = planes(low, 4, 64) | planes(high, 2, 32) << 4
    return scaled(half(d) * scales.view(torch.int8), codes.float() - 32)


def _affine(head: Tensor, codes: Tensor) -> Tensor:
    """Eight groups with a 6-bit scale and minimum each. The last four keep their top bits above the first four's."""
    d, dmin, first_scales, first_minima, rest = head.split([2, 2, 4, 4, 4], 1)
    scales = torch.cat([first_scales & 63, rest & 15 | first_scales >> 6 << 4], 1)
    minima = torch.cat([first_minima & 63, rest >> 4 | first_minima >> 6 << 4], 1)
    return scaled(half(d) * scales, codes) - (half(dmin) * minima)[..., None]
