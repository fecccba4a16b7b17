"""A matrix in its packed form."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tapgate.kernels.formats.layouts import LAYOUTS, UNIT
from tapgate.kernels.formats.registry import FORMATS


@dataclass(frozen=True)
class Packed:
    """Rows of one type. Experts lie one after another, as more rows."""

    words: Tensor  # int32 [rows, row words]
    type: str
    columns: int
    codebook: Tensor | None = None
    pool: Tensor | None = None  # int32 [entries, words]: an expert cache, which kernels then read in place of `words`
    entry_of: Tensor | None = None  # int32 [experts]: each expert's entry in the pool

    @property
    def rows(self) -> int:
        return self.words.shape[0]

    @property
    def row_words(self) -> int:
        return self.words.shape[1]

    @property
    def units(self) -> int:
        return self.columns // UNIT

    @property
    def bits_per_weight(self) -> float:
        return self.row_words / self.units

    @property
    def nbytes(self) -> int:
        return self.words.numel() * 4

    @property
    def decode(self) -> Any:
        return FORMATS[self.type].decode

    @property
    def table(self) -> Tensor:
        """What a decoder gets as its codebook. One that has none never reads it."""
        return self.words if self.codebook is None else self.codebook

    @property
    def source(self) -> Tensor:
        """Where kernels read experts."""
        return self.words if self.pool is None else self.pool

    def expert_words(self, experts: int) -> int:
        """From the start of one expert in `source` to the next."""
        return self.words.numel() // experts if self.pool is None else self.pool.shape[1]

    def slice(self, start: int, stop: int) -> "Packed":
        return replace(self, words=self.words[start:stop])

    def fill(self, raw: Tensor) -> None:
        """Repack GGUF rows, uint8 [rows, bytes], into these rows."""
        packed = FORMATS[self.type].repack(raw)
        self.words.view(torch.uint8)[:, : packed.shape[1]].copy_(packed)


def pack(raw: Tensor, type: str, columns: int) -> Packed:
    """Pack GGUF rows into new memory on their own device."""
    words = torch.zeros(len(raw), LAYOUTS[type].row_words(columns), dtype=torch.int32, device=raw.device)
    table = FORMATS[type].table
    matrix = Packed(words, type, columns, table().to(raw.device) if table else None)
    matrix.fill(raw)
    return matrix
