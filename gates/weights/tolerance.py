"""How far a stored tensor may lie from the values that it was made from."""

import math
from typing import NamedTuple

import torch

from tapgate.gates import pins
from tapgate.model.files.gguf.types import TYPES

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_GROUP_ROWS = 32
_F16_FLUSH = 2.0**-25  # the most that a subnormal f16 scale is off by


class Miss(NamedTuple):
    """The comparison that came nearest to its band, or went furthest past it."""

    ratio: float
    error: float
    band: float
    row: int
    rows: int = 1
    column: int | None = None


def _worst(errors: torch.Tensor, bands: torch.Tensor) -> tuple[float, float, float, int]:
    errors, bands = errors.flatten(), bands.flatten()
    ratios = torch.where(errors == 0, 0.0, errors / bands).nan_to_num(math.inf, math.inf)
    at = int(ratios.argmax())
    return float(ratios[at]), float(errors[at]), float(bands[at]), at


def _float_miss(stored: torch.Tensor, expected: torch.Tensor, kind: str, inexact: bool) -> Miss:
    rounded = expected.to(_DTYPES[kind]).float()
    ulps = pins.WEIGHTS_EXP_ULPS if inexact else 0
    ratio, error, band, at = _worst((stored - rounded).abs(), ulps * torch.finfo(_DTYPES[kind]).eps * rounded.abs())
    return Miss(ratio, error, band, at // stored.shape[1], column=at % stored.shape[1])


def _code_step(kind: str) -> float:
    """The gap between codes, as a share of a block's largest weight. MXFP4's widest gap is that of 3 bits."""
    bits = 3 if kind == "MXFP4" else int(kind.lstrip("IQ")[0])
    return 2.0 ** (1 - bits)


def _grouped(norms: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(norms, (0, -len(norms) % _GROUP_ROWS)).reshape(-1, _GROUP_ROWS).norm(dim=1)


def _quantized_miss(stored: torch.Tensor, expected: torch.Tensor, kind: str) -> Miss:
    block = TYPES[kind].weights
    errors, sizes = (stored - expected).norm(dim=1), expected.norm(dim=1)
    largest = expected.reshape(len(expected), -1, block).abs().amax(dim=2)
    steps = _code_step(kind) * math.sqrt(block) * largest.norm(dim=1)
    # A block so small that its scale is subnormal is stored coarsely: at worst, every weight as the block's minimum.
    flush_error = _F16_FLUSH * pins.WEIGHTS_SCALE_MULTIPLE[block]
    flushed = math.sqrt(block) * (2 * largest).clamp(max=flush_error).norm(dim=1)
    by_row = Miss(*_worst(errors, pins.WEIGHTS_ROW_STEPS * steps + flushed))
    # At one or two bits a step is as large as the weights, so rows together must also do better than zeros would.
    band = torch.minimum(pins.WEIGHTS_GROUP_STEPS * _grouped(steps), pins.WEIGHTS_GROUP_SHARE * _grouped(sizes))
    ratio, error, limit, group = _worst(_grouped(errors), band + _grouped(flushed))
    first = group * _GROUP_ROWS
    by_group = Miss(ratio, error, limit, first, min(_GROUP_ROWS, len(stored) - first))
    return by_row if by_row.ratio > 1 else max(by_row, by_group, key=lambda miss: miss.ratio)


def worst_miss(stored: torch.Tensor, expected: torch.Tensor, kind: str, inexact: bool = False) -> Miss:
    """Judge decoded rows of type `kind`. `inexact` values came through exp, which libraries round differently."""
    return _float_miss(stored, expected, kind, inexact) if kind in _DTYPES else _quantized_miss(stored, expected, kind)
