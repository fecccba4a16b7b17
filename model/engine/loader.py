"""Filling the planned weight buffers from the file."""

import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from tapgate.kernels.formats.packed import Packed
from tapgate.kernels.formats.registry import FORMATS
from tapgate.model.device import Device
from tapgate.model.engine.weight_groups import Part, Segment
from tapgate.model.file import ModelFile

REPACK_GROWTH = 24  # repacking a slice takes at most this many times its size
_SLICE_BYTES = (64 << 10, 32 << 20)
_READERS = 8  # threads that read the file's pages; a gate leaves torch too few for that


def _slices(raw: np.ndarray, nbytes: int) -> Iterator[Tensor]:
    """Runs of whole rows, in order."""
    rows = max(nbytes // raw.shape[-1], 1)
    for matrix in [raw.reshape(-1, raw.shape[-1])] if raw.flags.c_contiguous or raw.ndim == 2 else raw:
        for start in range(0, len(matrix), rows):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The given NumPy array is not writable")
                run = torch.from_numpy(matrix[start : start + rows])
            yield run


class Loader:
    """Repacks on the device, a slice at a time, within `spare` bytes: what the working buffers take later."""

    def __init__(self, model: ModelFile, buffers: Mapping[str, Tensor], device: Device, spare: int) -> None:
        self.model, self.buffers, self.device = model, buffers, device
        self.slice_bytes = min(max(spare // REPACK_GROWTH, _SLICE_BYTES[0]), _SLICE_BYTES[1])
        self._staging = torch.empty(_SLICE_BYTES[1], dtype=torch.uint8, pin_memory=True) if device.is_gpu else None
        self._readers = ThreadPoolExecutor(_READERS)
        self._matrices: dict[str, Packed] = {}

    def part(self, part: Part) -> dict[str, Any]:
        """Each vector as a tensor, and each stack as a tuple of packed matrices."""
        stacks = {role: tuple(self._matrix(segment) for segment in stack) for role, stack in part.stacks.items()}
        return {**stacks, **{role: self._vector(name) for role, name in part.vectors.items()}}

    def _vector(self, name: str) -> Tensor:
        """The conv's weights, the only ones here with two axes, are transposed so that channels are contiguous."""
        kind = gguf.GGMLQuantizationType[self.model.tensors[name].type]
        values = torch.from_numpy(gguf.quants.dequantize(np.array(self.model.raw(name)), kind).T.copy())
        return self.buffers[name].view(values.shape).copy_(values)

    def _on_device(self, raw: Tensor) -> Tensor:
        if self._staging is None:
            return raw
        staged = self._staging[: raw.numel()].view(raw.shape)
        parts = (np.array_split(side.numpy(), _READERS) for side in (staged, raw))
        list(self._readers.map(np.copyto, *parts))
        return staged.to(self.device.name)

    def _matrix(self, segment: Segment) -> Packed:
        if segment.key not in self._matrices:
            table = FORMATS[segment.type].table
            codebook = self.buffers[f"codebook.{segment.type}"].copy_(table()) if table else None
            matrix = self._matrices[segment.key] = Packed(
                self.buffers[segment.key], segment.type, segment.columns, codebook
            )
            row = 0
            for name in segment.names:
                for raw in _slices(self.model.raw(name), self.slice_bytes):
                    matrix.slice(row, row + len(raw)).fill(self._on_device(raw))
                    row += len(raw)
        return self._matrices[segment.key]
