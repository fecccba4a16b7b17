"""Comparing floats by their bits, which tells -0 from 0."""

import torch
from torch import Tensor


def bits_of(values: Tensor) -> Tensor:
    """16-bit or 32-bit floats as integers."""
    return values.contiguous().view(torch.int16 if values.element_size() == 2 else torch.int32)


def differing_bits(one: Tensor, other: Tensor) -> Tensor:
    """A mask of the elements whose bits differ."""
    return bits_of(one) != bits_of(other)
