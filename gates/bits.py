"""Comparing floats by their bits, which tells -0 from 0."""

import torch
from torch import Tensor


def differing_bits(one: Tensor, other: Tensor) -> Tensor:
    """A mask of the elements whose bits differ, for 16-bit or 32-bit floats."""
    bits = torch.int16 if one.element_size() == 2 else torch.int32
    return one.contiguous().view(bits) != other.contiguous().view(bits)
