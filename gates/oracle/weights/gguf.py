"""A model's weights, decoded on demand and a part at a time."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tapgate.gates.oracle.weights.dequant import dequantize
from tapgate.model.file import ModelFile

AT_ONCE = {"cuda": 1 << 24, "cpu": 1 << 20}  # weights decoded together: few launches, or few cache misses
KEPT = 1 << 24  # decoded weights kept for reuse: all of a small model


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor to the oracle's device. A copy to a GPU does not wait for the work that is queued there."""
    return tensor.to(device, non_blocking=device.type == "cuda")


@dataclass(frozen=True)
class Matrix:
    """Decoded weights [..., N, K], and the type that they were stored in."""

    value: Tensor  # float64
    squares: Tensor  # float32, which is plenty for a variance
    type: str

    @staticmethod
    def of(decoded: Tensor, type: str) -> "Matrix":
        return Matrix(decoded.double(), decoded.square(), type)

    @cached_property
    def block_peaks(self) -> Tensor:
        """The largest square of every 32 weights."""
        return self.squares.unflatten(-1, (-1, 32)).amax(-1)


class Weights:
    """Reads through the file's mapping. On a GPU, it holds one layer's packed experts between uses."""

    def __init__(self, model: ModelFile, device: str) -> None:
        self.model = model
        self.device = torch.device(device)
        self._at_once = AT_ONCE[self.device.type]
        self._decoded: dict[str, Matrix] = {}
        self._packed: dict[str, Tensor] = {}

    def next_layer(self) -> None:
        self._packed.clear()

    def whole(self, name: str) -> Tensor:
        """A small tensor, such as a norm's gains."""
        return self._whole(name).value

    def rows(self, name: str, index: Tensor) -> Tensor:
        return self._decode(name, self._upload(self.model.raw(name)[index.cpu().numpy()])).value

    def row_blocks(self, name: str) -> Iterator[Matrix]:
        rows, columns = self.model.tensors[name].shape
        step = max(1, self._at_once // columns)
        if rows <= step:
            yield self._whole(name)
            return
        raw = self.model.raw(name)
        for start in range(0, rows, step):
            yield self._decode(name, self._upload(raw[start : start + step]))

    def experts_at_once(self, name: str) -> int:
        _, rows, columns = self.model.tensors[name].shape
        return max(1, self._at_once // (rows * columns))

    def experts(self, name: str, chosen: Tensor) -> Matrix:
        """The matrices of the experts in `chosen`, a tensor on the device."""
        count = self.model.tensors[name].shape[0]
        if count <= self.experts_at_once(name):
            every = self._whole(name)
            return every if len(chosen) == count else Matrix(every.value[chosen], every.squares[chosen], every.type)
        if self.device.type == "cpu":
            return self._decode(name, self._upload(self.model.raw(name)[chosen.numpy()]))
        if name not in self._packed:
            self._packed[name] = self._upload(self.model.raw(name))
        return self._decode(name, self._packed[name][chosen])

    def decode(self, packed: Tensor, stored: str) -> Tensor:
        return dequantize(packed, stored)

    def _whole(self, name: str) -> Matrix:
        matrix = self._decoded.pop(name, None) or self._decode(name, self._upload(self.model.raw(name)))
        held = matrix.value.numel() + sum(kept.value.numel() for kept in self._decoded.values())
        while self._decoded and held > KEPT:
            held -= self._decoded.pop(next(iter(self._decoded))).value.numel()
        self._decoded[name] = matrix
        return matrix

    def _upload(self, raw: np.ndarray) -> Tensor:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # the mapping is read-only, as is our use
            return upload(torch.from_numpy(raw), self.device)

    def _decode(self, name: str, packed: Tensor) -> Matrix:
        stored = self.model.tensors[name].type
        return Matrix.of(self.decode(packed, stored), stored)
