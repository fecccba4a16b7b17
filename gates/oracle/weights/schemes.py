"""Plain torch decoders of the quantization schemes of checkpoints. A matrix has N rows of K weights."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tapgate.gates.oracle.weights.small_floats import E4M3, power_of_two_above
from tapgate.model.errors import BadInput
from tapgate.model.files.hf.schemes import Scheme, Weight
from tapgate.model.messages import shown

_FP4_LEVELS = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is the sign
_AWQ_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # the place in its word of each of eight rows
_LEAST_BLOCK_PEAK = 1e-4  # DeepGEMM's floor
_FLOATS = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
}
Index = slice | np.ndarray
_ALL = np.s_[:]


@dataclass(frozen=True)
class SavedMatrix:
    """The parts of one matrix of a weight. `place` is its index in a stack of experts."""

    weight: Weight
    place: int | None
    device: torch.device | str

    def has(self, part: str) -> bool:
        return part in self.weight.parts

    def part(self, part: str, rows: Index = _ALL, columns: Index = _ALL) -> Tensor:
        """Some of a part, as float32 or as the integers that it holds. A vector is one row."""
        entry = self.weight.parts[part]
        bits = np.atleast_2d(entry.bits() if self.place is None else entry.bits()[self.place])
        tensor = torch.from_numpy(np.require(bits[rows][:, columns], requirements=["C", "A", "W"])).to(self.device)
        return tensor.view(_FLOATS[entry.dtype]).float() if entry.dtype in _FLOATS else tensor

    def by_column(self, by_group: Tensor) -> Tensor:
        """Spread [rows, groups] to [rows, K]."""
        length, size = self.weight.shape[-1], self.weight.block[1]
        if not self.has("groups"):
            return by_group.repeat_interleave(min(size, length), 1)[:, :length]
        groups = self.part("groups")[0].long()
        if not 0 <= int(groups.min()) <= int(groups.max()) < by_group.shape[1]:
            raise BadInput(f"{shown(self.weight.parts['groups'].name)} names a group that has no scale")
        return by_group[:, groups]

    def unpacked(self, words: Tensor) -> Tensor:
        """The K codes of each row, which fill its bytes from the lowest bit."""
        bits, data = self.weight.bits, words.contiguous().view(torch.uint8)
        if 8 % bits == 0:
            shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=self.device)
            return (data[..., None] >> shifts & (1 << bits) - 1).flatten(1)[:, : self.weight.shape[-1]]
        start = torch.arange(self.weight.shape[-1], dtype=torch.int32, device=self.device) * bits
        data = torch.nn.functional.pad(data, (0, 1)).int()
        return (data[:, start // 8] | data[:, start // 8 + 1] << 8) >> start % 8 & (1 << bits) - 1

    def field(self, words: Tensor, places: np.ndarray) -> Tensor:
        """From words [rows, n], the code at each row's place in its word."""
        bits = self.weight.bits
        return words >> torch.from_numpy(places * bits).to(self.device, torch.int32)[:, None] & (1 << bits) - 1


def _float(matrix: SavedMatrix, rows: np.ndarray) -> Tensor:
    return matrix.part("codes", rows)


def _fp8(matrix: SavedMatrix, rows: np.ndarray) -> Tensor:
    return matrix.part("codes", rows) * matrix.by_column(matrix.part("scales", rows // matrix.weight.block[0]))


def _nvfp4(matrix: SavedMatrix, rows: np.ndarray) -> Tensor:
    levels = torch.tensor([*_FP4_LEVELS, *(-level for level in _FP4_LEVELS)], device=matrix.device)
    scales = matrix.part("scales", rows)
    scales = scales * matrix.part("multiplier") if matrix.has("multiplier") else scales / matrix.part("divisor")
    return levels[matrix.unpacked(matrix.part("codes", rows)).int()] * matrix.by_column(scales)


def _compressed_int(matrix: SavedMatrix, rows: np.ndarray) -> Tensor:
    """Codes and zero points are both saved with half their range added. Zero points are packed along N."""
    per_word = 32 // matrix.weight.bits
    zeros: Tensor | int = 1 << matrix.weight.bits - 1
    if matrix.has("zeros"):
        zeros = matrix.by_column(matrix.field(matrix.part("zeros", rows // per_word), rows % per_word))
    codes = matrix.unpacked(matrix.part("codes", rows)).float()
    return (codes - zeros) * matrix.by_column(matrix.part("scales", rows))


def _gptq(matrix: SavedMatrix, rows: np.ndarray) -> Tensor:
    per_word = 32 // matrix.weight.bits
    codes = matrix.unpacked(matrix.part("codes", columns=rows).T).float()
    zeros = matrix.field(matrix.part("zeros", columns=rows // per_word).T, rows % per_word) + matrix.weight.zero_offset
    return (codes - matrix.by_column(zeros)) * matrix.by_column(matrix.part("scales", columns=rows).T)


def _awq(matrix: SavedMatrix, rows: np.ndarray) -> Tensor:
    codes = matrix.field(matrix.part("codes", columns=rows // 8).T, _AWQ_NIBBLES[rows % 8])
    zeros = matrix.field(matrix.part("zeros", columns=rows // 8).T, _AWQ_NIBBLES[rows % 8])
    return (codes - matrix.by_column(zeros)) * matrix.by_column(matrix.part("scales", columns=rows).T)


def _mlx_without_bias(matrix: SavedMatrix, rows: np.ndarray) -> Tensor:
    return matrix.unpacked(matrix.part("codes", rows)) * matrix.by_column(matrix.part("scales", rows))


def _mlx(matrix: SavedMatrix, rows: np.ndarray) -> Tensor:
    return _mlx_without_bias(matrix, rows) + matrix.by_column(matrix.part("biases", rows))


DECODERS: dict[Scheme, Callable[[SavedMatrix, np.ndarray], Tensor]] = {
    "float": _float,
    "fp8": _fp8,
    "nvfp4": _nvfp4,
    "compressed_int": _compressed_int,
    "gptq": _gptq,
    "awq": _awq,
    "mlx": _mlx,
}


def decode(weight: Weight, rows: np.ndarray, place: int | None = None, device: torch.device | str = "cpu") -> Tensor:
    """Some rows of a weight, or of the expert at `place` in a stack, as float32 [rows, K]."""
    return DECODERS[weight.scheme](SavedMatrix(weight, place, device), rows).contiguous()


def scaled_codes(weight: Weight, rows: np.ndarray, place: int | None, device: torch.device | str) -> Tensor:
    """What MLX adds a group's bias to."""
    return _mlx_without_bias(SavedMatrix(weight, place, device), rows)


def requantized(weight: Weight, rows: np.ndarray, place: int | None, device: torch.device | str) -> Tensor:
    """Rows of FP8 blocks as DeepGEMM holds them: quantized a second time, with powers of two as scales."""
    (height, length), (tall, wide) = weight.shape[-2:], map(min, weight.block, weight.shape[-2:])
    first, end = int(rows.min()) // tall * tall, min((int(rows.max()) // tall + 1) * tall, height)
    values = decode(weight, np.arange(first, end), place, device)
    padded = torch.nn.functional.pad(values, (0, -length % wide, 0, -len(values) % tall))
    blocks = padded.unflatten(1, (-1, wide)).unflatten(0, (-1, tall))
    peaks = blocks.abs().amax((1, 3), keepdim=True).clamp(min=_LEAST_BLOCK_PEAK)
    scales = power_of_two_above(peaks / E4M3.largest)
    return (E4M3.nearest(blocks / scales) * scales).reshape(padded.shape)[rows - first, :length]
