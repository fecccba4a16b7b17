"""Weights from a GGUF file."""

import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tapgate.gates.oracle.weights.source import upload
from tapgate.model.file import ModelFile

Decoder = Callable[[Tensor, str], Tensor]  # from packed rows and their type, to float32


class GgufSource:
    """Reads through the file's mapping. On a GPU, it holds one layer's packed experts between uses."""

    def __init__(self, model: ModelFile, device: str, decode: Decoder) -> None:
        self._model, self._device, self._decode = model, torch.device(device), decode
        self._packed: dict[str, Tensor] = {}

    def read(self, name: str, index: slice | np.ndarray = np.s_[:]) -> Tensor:
        return self._decode(self._upload(self._model.raw(name)[index]), self._model.tensors[name].type)

    def rounded_terms(self, name: str, rows: np.ndarray) -> None:
        """ggml decodes in f32, where its products are exact."""

    def experts(self, name: str, chosen: Tensor) -> Tensor:
        if self._device.type == "cpu":
            return self.read(name, chosen.numpy())
        if name not in self._packed:
            self._packed[name] = self._upload(self._model.raw(name))
        return self._decode(self._packed[name][chosen], self._model.tensors[name].type)

    def next_layer(self) -> None:
        self._packed.clear()

    def _upload(self, raw: np.ndarray) -> Tensor:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # the mapping is read-only, as is our use
            return upload(torch.from_numpy(raw), self._device)
