"""Rounding to FP8 and FP4, in any wider float type."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class SmallFloat:
    mantissa_bits: int
    least_exponent: int  # of a normal number
    largest: float

    def spacing(self, x: Tensor) -> Tensor:
        """The gap between the two numbers that x lies between."""
        _, exponent = torch.frexp(x.abs().clamp(2.0**self.least_exponent, self.largest))
        return torch.exp2(exponent.to(x.dtype) - (1 + self.mantissa_bits))

    def nearest(self, x: Tensor) -> Tensor:
        """Ties go to even, and what is too large saturates."""
        spacing = self.spacing(x)
        return ((x / spacing).round() * spacing).clamp(-self.largest, self.largest)


E4M3 = SmallFloat(3, -6, 448.0)
E2M1 = SmallFloat(1, 0, 6.0)


def power_of_two_above(x: Tensor) -> Tensor:
    """The least power of two that is x or more."""
    mantissa, exponent = torch.frexp(x)
    return torch.where(mantissa == 0.5, x, torch.exp2(exponent.to(x.dtype)))
