"""Reading numbers out of blocks of bytes. The first axis is always the block."""

import torch
from torch import Tensor


def numbers(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Bytes as little-endian numbers. The copy aligns them."""
    return data.clone(memory_format=torch.contiguous_format).view(dtype)


def half(data: Tensor) -> Tensor:
    return numbers(data, torch.float16).float()


def fields(words: Tensor, bits: int, count: int) -> Tensor:
    """The lowest `count` fields of each word, lowest first: [n, w] to [n, w * count]."""
    shifts = torch.arange(0, bits * count, bits, dtype=words.dtype, device=words.device)
    return (words[..., None] >> shifts & (1 << bits) - 1).flatten(1)


def planes(data: Tensor, bits: int, run: int) -> Tensor:
    """Codes stored by plane: each `run` bytes give the lowest field of every byte, then the next field, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)
    return (data.unflatten(1, (-1, 1, run)) >> shifts[:, None] & (1 << bits) - 1).flatten(1)


def scaled(scales: Tensor, values: Tensor) -> Tensor:
    """Cut each block's values into one equal group for each scale, and multiply: [n, groups, group size]."""
    return scales[..., None] * values.reshape(*scales.shape, -1)
