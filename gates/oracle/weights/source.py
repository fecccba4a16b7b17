"""What the oracle needs from a format of model files."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor


class WeightSource(Protocol):
    """Decodes tensors by canonical name to float32, on its device, with the values that GGUF would hold.

    So value heads are in GGUF's order, norm gains include their 1, and `ssm_a` is -exp(A_log).
    """

    def read(self, name: str, index: slice | np.ndarray = ...) -> Tensor:
        """A tensor, or some of a matrix's rows, without touching its other rows."""

    def rounded_terms(self, name: str, rows: np.ndarray) -> Tensor | None:
        """For each weight in these rows, a term that an engine rounds as it decodes them. None if there is none."""

    def experts(self, name: str, chosen: Tensor) -> Tensor:
        """The matrices of the experts in `chosen`, a tensor on the device."""

    def prefetch(self, name: str) -> None:
        """A hint that all of a tensor will be read in this layer."""

    def next_layer(self) -> None:
        """Drop whatever was kept for the last layer."""


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor to the oracle's device. A copy to a GPU does not wait for the work that is queued there."""
    return tensor.to(device, non_blocking=device.type == "cuda")
