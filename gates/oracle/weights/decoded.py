"""A model's weights, decoded on demand and a part at a time."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from tapgate.gates.oracle.weights.checkpoint import CheckpointSource
from tapgate.gates.oracle.weights.gguf import Decoder, GgufSource
from tapgate.gates.oracle.weights.source import WeightSource
from tapgate.model.file import ModelFile

AT_ONCE = {"cuda": 1 << 24, "cpu": 1 << 20}  # weights decoded together: few launches, or few cache misses
KEPT = 1 << 24  # decoded weights kept for reuse: all of a small model


@dataclass(frozen=True)
class Matrix:
    """Decoded weights [..., N, K], and the type that they were stored in."""

    value: Tensor  # float64
    type: str

    @staticmethod
    def of(decoded: Tensor, type: str) -> "Matrix":
        return Matrix(decoded.double(), type)

    @cached_property
    def squares(self) -> Tensor:
        """In float32, which is plenty for a variance."""
        return self.value.float().square_()

    @cached_property
    def block_peaks(self) -> Tensor:
        """The largest square of every 32 weights."""
        return self.squares.unflatten(-1, (-1, 32)).amax(-1)


class Weights:
    """Hands out matrices in parts of bounded size, and keeps the most recent small ones."""

    def __init__(self, model: ModelFile, device: str, kept: int = 0) -> None:
        """A tensor of up to `kept` weights is decoded whole, and stays decoded until others need its place."""
        self.model = model
        self.device = torch.device(device)
        self._at_once = AT_ONCE[self.device.type]
        self._whole_up_to, self._kept = max(kept, self._at_once), max(kept, KEPT)
        self._decoded: dict[str, Matrix] = {}
        self._source: WeightSource = (
            CheckpointSource(model, device) if model.is_checkpoint else GgufSource(model, device)
        )

    def decoded_by(self, decode: Decoder) -> "Weights":
        """A GGUF file's weights as a faulty decoder reads them."""
        assert isinstance(self._source, GgufSource)
        other = copy.copy(self)
        other._source, other._decoded = self._source.decoded_by(decode), {}
        return other

    def prefetch(self, name: str) -> None:
        """Say that this layer will multiply by a matrix. A small one is not worth fetching ahead."""
        if not self._fits(name):
            self._source.prefetch(name)

    def next_layer(self) -> None:
        self._source.next_layer()

    def whole(self, name: str) -> Tensor:
        """A small tensor, such as a norm's gains."""
        return self._whole(name).value

    def rows(self, name: str, index: Tensor) -> Tensor:
        return self._source.read(name, index.cpu().numpy()).double()

    def rounded_terms(self, name: str, index: Tensor) -> Tensor | None:
        return self._source.rounded_terms(name, index.cpu().numpy())

    def row_blocks(self, name: str) -> Iterator[Matrix]:
        rows, columns = self.model.tensors[name].shape
        step = max(1, self._at_once // columns)
        if self._fits(name):
            yield self._whole(name)
            return
        for start in range(0, rows, step):
            yield self._matrix(name, self._source.read(name, slice(start, start + step)))

    def experts_at_once(self, name: str) -> int:
        _, rows, columns = self.model.tensors[name].shape
        return max(1, self._at_once // (rows * columns))

    def experts(self, name: str, chosen: Tensor) -> Matrix:
        """The matrices of the experts in `chosen`, a tensor on the device."""
        count = self.model.tensors[name].shape[0]
        if not self._fits(name):
            return self._matrix(name, self._source.experts(name, chosen))
        every = self._whole(name)
        return every if len(chosen) == count else Matrix(every.value[chosen], every.type)

    def _fits(self, name: str) -> bool:
        return self._size(name) <= self._whole_up_to

    def _size(self, name: str) -> int:
        return math.prod(self.model.tensors[name].shape)

    def _whole(self, name: str) -> Matrix:
        matrix = self._decoded.pop(name, None)
        if matrix is None:
            held = sum(map(self._size, (name, *self._decoded)))
            while self._decoded and held > self._kept:
                held -= self._decoded.pop(next(iter(self._decoded))).value.numel()
            matrix = self._matrix(name, self._source.read(name))
        self._decoded[name] = matrix
        return matrix

    def _matrix(self, name: str, decoded: Tensor) -> Matrix:
        return Matrix.of(decoded, self.model.tensors[name].type)
