"""Reading a model's tensors a few rows at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from tapgate.gates.oracle.weights.checkpoint import read_rows
from tapgate.gates.oracle.weights.dequant import dequantize
from tapgate.model.file import Saved, Stored

_ROWS = 1024  # a block has a multiple of this many rows
_WEIGHTS_AT_ONCE = 1 << 21
_WEIGHTS_PER_LINE = 1 << 30


@dataclass(frozen=True)
class RowBlock:
    """Decoded rows of one matrix. A vector is one row."""

    expert: int | None
    start: int
    values: torch.Tensor

    @property
    def rows(self) -> np.ndarray:
        return np.arange(self.start, self.start + len(self.values))


def row_blocks(tensor: Stored | Saved, device: str) -> Iterator[RowBlock]:
    height = tensor.shape[-2] if len(tensor.shape) > 1 else 1
    step = _ROWS * max(_WEIGHTS_AT_ONCE // (_ROWS * tensor.shape[-1]), 1)
    for expert in range(tensor.shape[0]) if len(tensor.shape) == 3 else [None]:
        for start in range(0, height, step):
            rows = np.arange(start, min(start + step, height))
            yield RowBlock(expert, start, _read(tensor, expert, rows, device))


def _read(tensor: Stored | Saved, expert: int | None, rows: np.ndarray, device: str) -> torch.Tensor:
    if isinstance(tensor, Saved):
        return read_rows(tensor.checkpoint, tensor.source, rows, expert or 0, device)
    matrix = np.atleast_2d(tensor.raw()) if expert is None else tensor.raw()[expert]
    return dequantize(torch.from_numpy(matrix[rows]).to(device), tensor.type)


def place(name: str, expert: int | None, row: int, rows: int = 1, column: int | None = None) -> str:
    """Such as `blk.1.ffn_up_exps.weight expert 3 row 9`."""
    matrix = name if expert is None else f"{name} expert {expert}"
    where = f"row {row}" if rows == 1 else f"rows {row} to {row + rows - 1}"
    return f"{matrix} {where}" + ("" if column is None else f" column {column}")


class Progress:
    """Shows a line for each billion weights or so, since one tensor can take minutes."""

    def __init__(self, tensors: Iterable[Stored | Saved], show: Callable[[str], None]) -> None:
        self._total, self._done, self._show = sum(math.prod(tensor.shape) for tensor in tensors), 0, show

    def count(self, blocks: Iterable[RowBlock]) -> Iterator[RowBlock]:
        for block in blocks:
            yield block
            before, self._done = self._done, self._done + block.values.numel()
            if self._done // _WEIGHTS_PER_LINE > before // _WEIGHTS_PER_LINE:
                self._show(f"weights: {self._done / 1e9:.1f} of {self._total / 1e9:.1f} billion")
