"""Building packed rows with torch. Everything here is uint8."""

import torch
from torch import Tensor


def join(*planes: Tensor) -> Tensor:
    """Lay planes [rows, ...] end to end in each row."""
    return torch.cat([plane.reshape(plane.shape[0], -1) for plane in planes], dim=1)


def split_bits(packed: Tensor, bits: int, dim: int) -> Tensor:
    """Cut bytes into fields of `bits`, low field first, along a new axis `dim`."""
    return torch.stack([(packed >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)], dim=dim)


def bit_plane(codes: Tensor, bits: int) -> Tensor:
    """Pack `bits`-bit codes [rows, ...], in weight order, so that a shift and a mask give four neighbours as bytes.

    Field `f` of byte `j` of a word holds code `4 * f + j` of that word's run of codes.
    """
    fields = codes.reshape(codes.shape[0], -1, 8 // bits, 4)
    plane = fields[:, :, 0].clone()
    for index in range(1, 8 // bits):
        plane |= fields[:, :, index] << (index * bits)
    return plane
