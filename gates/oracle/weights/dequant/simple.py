"""Floats, and the types with one scale for 32 weights."""

import torch
from torch import Tensor

from tapgate.gates.oracle.weights.dequant.bits import fields, half, numbers, planes


def f32(blocks: Tensor) -> Tensor:
    return numbers(blocks, torch.float32)


def f16(blocks: Tensor) -> Tensor:
    return half(blocks)


def bf16(blocks: Tensor) -> Tensor:
    return numbers(blocks, torch.bfloat16).float()


def q4_0(blocks: Tensor) -> Tensor:
    d, codes = blocks.split([2, 16], 1)
    return half(d) * (planes(codes, 4, 16).float() - 8)


def q4_1(blocks: Tensor) -> Tensor:
    d, minimum, codes = blocks.split([2, 2, 16], 1)
    return half(d) * planes(codes, 4, 16) + half(minimum)


def q5_0(blocks: Tensor) -> Tensor:
    d, high, low = blocks.split([2, 4, 16], 1)
    return half(d) * ((planes(low, 4, 16) | fields(high, 1, 8) << 4).float() - 16)


def q5_1(blocks: Tensor) -> Tensor:
    d, minimum, high, low = blocks.split([2, 2, 4, 16], 1)
    return half(d) * (planes(low, 4, 16) | fields(high, 1, 8) << 4) + half(minimum)


def q8_0(blocks: Tensor) -> Tensor:
    d, codes = blocks.split([2, 32], 1)
    return half(d) * codes.view(torch.int8)
