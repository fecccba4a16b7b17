"""Weights from a Hugging Face or MLX checkpoint, changed on the way as llama.cpp's converter would change them."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tapgate.gates.oracle.weights.schemes import decode, requantized, scaled_codes
from tapgate.model.file import ModelFile, Saved
from tapgate.model.files.hf.activation_quant import UE8M0
from tapgate.model.files.hf.checkpoint import Checkpoint
from tapgate.model.files.hf.schemes import Weight
from tapgate.model.files.hf.sources import Source

Device = torch.device | str
Decoder = Callable[[Weight, np.ndarray, int | None, Device], Tensor]


class CheckpointSource:
    """Decodes one matrix at a time, through the shards' mappings."""

    def __init__(self, model: ModelFile, device: Device) -> None:
        self._model, self._device = model, device

    def read(self, name: str, index: slice | np.ndarray = np.s_[:]) -> Tensor:
        shape = self._model.tensors[name].shape
        if len(shape) == 1:
            return self._rows(name, np.arange(1))[0]
        chosen = np.arange(*index.indices(shape[0])) if isinstance(index, slice) else index
        if len(shape) == 2:
            return self._rows(name, chosen)
        return torch.stack([self._rows(name, np.arange(shape[1]), expert) for expert in chosen.tolist()])

    def rounded_terms(self, name: str, rows: np.ndarray) -> Tensor | None:
        saved = self._saved(name)
        if any(saved.checkpoint.weights[part].scheme != "mlx" for part in saved.source.names):
            return None
        return read_rows(saved.checkpoint, saved.source, rows, 0, self._device, scaled_codes)

    def experts(self, name: str, chosen: Tensor) -> Tensor:
        return self.read(name, chosen.cpu().numpy())

    def prefetch(self, name: str) -> None:
        """Nothing is fetched ahead."""

    def next_layer(self) -> None:
        """Nothing is kept."""

    def _saved(self, name: str) -> Saved:
        saved = self._model.tensors[name]
        assert isinstance(saved, Saved)
        return saved

    def _rows(self, name: str, rows: np.ndarray, expert: int = 0) -> Tensor:
        saved = self._saved(name)
        decoder = requantized if UE8M0 in self._model.activation_quant_of(name) else decode
        return read_rows(saved.checkpoint, saved.source, rows, expert, self._device, decoder)


def read_rows(
    checkpoint: Checkpoint, source: Source, rows: np.ndarray, expert: int, device: Device, decoder: Decoder = decode
) -> Tensor:
    """Rows of one matrix of a canonical tensor, in float32. A vector is one row."""
    rows = source.saved_rows(rows)
    if source.join == "rows":
        values = _from_shards([checkpoint.weights[name] for name in source.names], rows, device, decoder)
    elif source.join == "columns":
        values = torch.cat([decoder(checkpoint.weights[name], rows, None, device) for name in source.names], 1)
    else:
        weight, place = source.locate(checkpoint, expert)
        values = decoder(weight, rows, place, device)
    if source.columns:
        values = values[:, source.columns.order(source.shape[-1])]
    if source.negative_exp:
        return -values.double().exp().float()
    return values + source.plus if source.plus else values


def _from_shards(shards: list[Weight], rows: np.ndarray, device: Device, decoder: Decoder) -> Tensor:
    """Rows of a table that is saved in pieces. It may be tens of GB, so nothing else of it is touched."""
    starts = np.cumsum([0, *(shard.shape[0] for shard in shards)])
    owners = starts.searchsorted(rows, "right") - 1
    values = torch.empty(len(rows), shards[0].shape[1], dtype=torch.float32, device=device)
    for owner in np.unique(owners):
        places = np.flatnonzero(owners == owner)
        values[places] = decoder(shards[owner], rows[places] - starts[owner], None, device)
    return values
