"""Reading a model's tensors a few rows at a time."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from tapgate.gates.oracle.weights.checkpoint import read_rows
from tapgate.gates.oracle.weights.dequant import dequantize
from tapgate.model.file import ModelFile, Saved, Stored

_ROWS_AT_ONCE = 1024
_PROGRESS_BYTES = 1 << 30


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
    for expert in range(tensor.shape[0]) if len(tensor.shape) == 3 else [None]:
        for start in range(0, height, _ROWS_AT_ONCE):
            rows = np.arange(start, min(start + _ROWS_AT_ONCE, height))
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


def with_progress(model: ModelFile, names: Iterable[str], progress: Callable[[str], None]) -> Iterator[str]:
    """The names, with a line of progress after each gibibyte."""
    listed, unreported = list(names), 0
    for done, name in enumerate(listed, 1):
        yield name
        unreported += model.tensors[name].nbytes
        if unreported >= _PROGRESS_BYTES:
            progress(f"weights: {done} of {len(listed)} tensors")
            unreported = 0
