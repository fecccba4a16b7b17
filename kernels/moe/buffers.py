"""The buffers of one FFN."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class FfnBuffers:
    """What one FFN computes. For routed experts, a row of these is a (row, rank) pair."""

    gate: Tensor  # [rows, width], maybe strided
    up: Tensor  # as gate
    swiglu: Tensor  # [rows, width]
    operand: Tensor  # swiglu again, as the down matmul reads it
    down: Tensor  # [rows, model width]
