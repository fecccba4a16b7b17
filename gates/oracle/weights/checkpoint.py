"""Weights from a Hugging Face or MLX checkpoint, changed on the way as llama.cpp's converter would change them."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from tapgate.gates.oracle.weights.schemes import decode
from tapgate.model.files.hf.checkpoint import Checkpoint
from tapgate.model.files.hf.contents import Saved
from tapgate.model.files.hf.sources import Source

Device = torch.device | str


class CheckpointSource:
    """Decodes one matrix at a time, through the shards' mappings."""

    def __init__(self, tensors: Mapping[str, Saved], device: Device) -> None:
        self._tensors, self._device = tensors, device

    def read(self, name: str, index: slice | np.ndarray = np.s_[:]) -> Tensor:
        saved = self._tensors[name]
        if len(saved.shape) == 1:
            return read_rows(saved.checkpoint, saved.source, np.arange(1), 0, self._device)[0]
        chosen = np.arange(saved.shape[0])[index]
        if len(saved.shape) == 2:
            return read_rows(saved.checkpoint, saved.source, chosen, 0, self._device)
        rows = np.arange(saved.shape[1])
        return torch.stack([read_rows(saved.checkpoint, saved.source, rows, e, self._device) for e in chosen.tolist()])

    def experts(self, name: str, chosen: Tensor) -> Tensor:
        return self.read(name, chosen.cpu().numpy())

    def next_layer(self) -> None:
        """Nothing is kept."""


def read_rows(checkpoint: Checkpoint, source: Source, rows: np.ndarray, expert: int, device: Device) -> Tensor:
    """Rows of one matrix of a canonical tensor, in float32. A vector is one row."""
    weight, place = source.locate(checkpoint, expert)
    values = decode(weight, source.saved_rows(rows), place, device)
    if source.columns:
        values = values[:, source.columns.order(source.shape[-1])]
    if source.negative_exp:
        return -values.double().exp().float()
    return values + source.plus if source.plus else values


def read_saved(checkpoint: Checkpoint, name: str, device: Device = "cpu") -> Tensor:
    """A whole weight under its text-only name, decoded to float32 and otherwise as the checkpoint holds it."""
    weight = checkpoint.weights[name if name in checkpoint.weights else f"{name}.weight"]
    rows = np.arange(weight.shape[-2] if len(weight.shape) > 1 else 1)
    places = range(weight.shape[0]) if len(weight.shape) == 3 else [None]
    return torch.stack([decode(weight, rows, place, device) for place in places]).reshape(weight.shape)
