"""Weights from a GGUF file."""

import copy
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tapgate.gates.oracle.weights.dequant import dequantize
from tapgate.gates.oracle.weights.device_copies import DeviceCopies
from tapgate.gates.oracle.weights.source import upload
from tapgate.model.file import ModelFile

Decoder = Callable[[Tensor, str], Tensor]  # from packed rows and their type, to float32

PREFETCHED_BYTES = 512 << 20  # a larger matrix, such as a 16-bit head, goes to the GPU a part at a time


class GgufSource:
    """Reads through the file's mapping. On a GPU, it holds one layer's experts and prefetched matrices, packed."""

    def __init__(self, model: ModelFile, device: str) -> None:
        self._model, self._device = model, torch.device(device)
        self._decode: Decoder = dequantize
        self._copies = DeviceCopies(self._device) if self._device.type == "cuda" else None

    def decoded_by(self, decode: Decoder) -> "GgufSource":
        """The same bytes, read another way."""
        other = copy.copy(self)
        other._decode = decode
        return other

    def read(self, name: str, index: slice | np.ndarray = np.s_[:]) -> Tensor:
        if self._copies and name in self._copies and isinstance(index, slice):
            packed = self._copies[name][index]
        else:
            packed = upload(_as_tensor(self._model.raw(name)[index]), self._device)
        return self._decode(packed, self._model.tensors[name].type)

    def rounded_terms(self, name: str, rows: np.ndarray) -> None:
        """ggml decodes in f32, where its products are exact."""

    def experts(self, name: str, chosen: Tensor) -> Tensor:
        if self._copies is None:
            return self.read(name, chosen.numpy())
        self._start_copy(name)
        return self._decode(self._copies[name][chosen], self._model.tensors[name].type)

    def prefetch(self, name: str) -> None:
        tensor = self._model.tensors[name]
        if len(tensor.shape) > 2 or tensor.nbytes <= PREFETCHED_BYTES:
            self._start_copy(name)

    def next_layer(self) -> None:
        if self._copies:
            self._copies.clear()

    def _start_copy(self, name: str) -> None:
        if self._copies and name not in self._copies:
            self._copies.start(name, _as_tensor(self._model.raw(name)))


def _as_tensor(raw: np.ndarray) -> Tensor:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the mapping is read-only, as is our use
        return torch.from_numpy(raw)
