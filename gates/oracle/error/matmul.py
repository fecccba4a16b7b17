"""Matmuls against dense and routed weights, with the rounding of each precision."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tapgate.gates import pins
from tapgate.gates.oracle.error.estimate import Estimate, concat
from tapgate.gates.oracle.error.precision import (
    F16,
    FLOATS,
    Precision,
    block_rounding,
    one_rounding,
    rounding,
    underflow,
)
from tapgate.gates.oracle.weights import Matrix, Weights, upload
from tapgate.gates.oracle.weights.activations import quantized_input

# ggml rounds activations to the type of float weights.
FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# On a CPU, ggml rounds activations in blocks of 32 for these, and of 256 for other quantized types. A GPU uses 32.
SMALL_BLOCKS = {"Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4"}
# On a GPU, ggml multiplies these types' offsets by the sum of the activations before rounding, held in f16.
_OFFSET = {"Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q4_K", "Q5_K", "IQ1_S"}


@dataclass(frozen=True)
class _Operand:
    """Activations [..., K], with the variance that each part of a weight multiplies."""

    value: Tensor
    by_square: Tensor  # [..., K]: times each squared weight
    by_peak: Tensor | None  # [..., K / 32]: times each block's largest squared weight
    by_result: float  # times the squared result
    constant: Tensor  # [..., 1]
    least: float  # times the squared result: equal weights round alike, so their errors need not average out

    def product(self, y: Tensor, by_square: Tensor, by_peak: Tensor | None = None) -> Estimate:
        """From the sums over K of this operand's parts."""
        variance = by_square + y.square() * self.by_result + self.constant
        if by_peak is not None:
            variance += by_peak
        return Estimate(y, variance.maximum(y.square() * self.least) if self.least > self.by_result else variance)


def _operand(x: Estimate, stored: str, precision: Precision) -> _Operand:
    terms, squares = x.value.shape[-1], x.value.square()
    summed = precision.accumulating(terms, ggml=pins.HALF_SUM_GROWTH if stored == "F16" else 0.0)
    by_square, by_peak = x.variance, None
    operands = FLOATS.get(precision.activations, torch.float32)
    if precision.activations == "ggml":
        if stored == "F32":  # TF32, which a GPU may truncate
            summed += F16**2
        elif stored == "F16":
            operands, summed = torch.float16, summed + one_rounding(torch.float16)
        elif stored == "BF16":
            operands, summed = torch.bfloat16, summed + one_rounding(torch.bfloat16)
        else:
            small = block_rounding(x.value, 32)
            by_square = by_square + (small if stored in SMALL_BLOCKS else block_rounding(x.value, 256).maximum(small))
            summed += one_rounding(torch.float16)
            if stored in _OFFSET:
                sums = x.value.unflatten(-1, (-1, 32)).sum(-1)
                by_peak = small.unflatten(-1, (-1, 32)).sum(-1) + rounding(sums.square(), torch.float16)
    by_square = by_square + rounding(squares, operands, times=pins.OPERAND_ROUNDINGS) + squares * summed
    tiny_weights = squares.sum(-1, keepdim=True) * underflow(operands) ** 2
    result = summed + one_rounding(precision.working)
    constant = tiny_weights + underflow(precision.working) ** 2
    return _Operand(x.value, by_square, by_peak, result, constant, one_rounding(operands))


def _in_f32(variance: Tensor) -> tuple[Tensor, Tensor]:
    """Each row scaled into f32's range, and its scale."""
    scale = variance.amax(-1, keepdim=True).clamp(min=1e-300)
    return (variance / scale).float(), scale


def weighted(variance: Tensor, squares: Tensor) -> Tensor:
    """variance @ squares.T, in f32."""
    scaled, scale = _in_f32(variance)
    return (scaled @ squares.mT) * scale


class Activations(NamedTuple):
    """The input of a matmul: x [R, K] or, for the experts in `chosen` [R, used], also [R, used, K]."""

    x: Estimate
    precision: Precision
    chosen: Tensor | None = None


def linear(x: Estimate, weights: Weights, name: str, precision: Precision) -> Estimate:
    """x [R, K] times the matrix [N, K]."""
    return multiply([Activations(x, precision)], weights, name)[0]


def routed(x: Estimate, chosen: Tensor, weights: Weights, name: str, precision: Precision) -> Estimate:
    """x [R, K], or [R, used, K], times the matrix of each expert in chosen [R, used]: [R, used, N]."""
    return multiply([Activations(x, precision, chosen)], weights, name)[0]


def multiply(inputs: Sequence[Activations], weights: Weights, name: str) -> list[Estimate]:
    """`linear`, or `routed`, of each input, with one decoding of the weights for all."""
    operands = []
    for x, precision, chosen in inputs:
        x = quantized_input(x, weights.model, name, precision.working, chosen)
        if chosen is not None and x.value.ndim == 2:
            x = x[:, None]
        operands.append(_operand(x, weights.model.tensors[name].type, precision))
    if choices := [chosen for _, _, chosen in inputs if chosen is not None]:
        return _routed(operands, torch.cat(choices), weights, name)
    blocks = [[_product(x, block) for x in operands] for block in weights.row_blocks(name)]
    return [concat(parts, -1) for parts in zip(*blocks, strict=True)]


def _product(x: _Operand, matrix: Matrix) -> Estimate:
    by_peak = None if x.by_peak is None else weighted(x.by_peak, matrix.block_peaks)
    return x.product(x.value @ matrix.value.mT, weighted(x.by_square, matrix.squares), by_peak)


def _routed(operands: Sequence[_Operand], chosen: Tensor, weights: Weights, name: str) -> list[Estimate]:
    """The operands are [R, 1 or used, K]. The loop over experts is long, so it takes all their rows, and only sums."""
    variances = [[x.by_square for x in operands]]
    if any(x.by_peak is not None for x in operands):
        variances.append([torch.zeros_like(x.value[..., ::32]) if x.by_peak is None else x.by_peak for x in operands])
    scaled, scales = zip(*(_in_f32(torch.cat(parts)) for parts in variances), strict=True)
    values, squares, *peaks = (x.flatten(0, 1) for x in (torch.cat([x.value for x in operands]), *scaled))

    def sums(index: Tensor, matrix: Matrix) -> list[Tensor]:
        by_peak = (x[index] @ matrix.block_peaks.mT for x in peaks)
        return [values[index] @ matrix.value.mT, squares[index] @ matrix.squares.mT, *by_peak]

    y, *summed = by_expert(sums, len(values), chosen, weights, name)
    rows = [len(operand.value) for operand in operands]
    parts = (total.split(rows) for total in (y, *map(torch.mul, summed, scales)))
    return [operand.product(*own) for operand, *own in zip(operands, *parts, strict=True)]


def by_expert(
    product: Callable[[Tensor, Matrix], list[Tensor]], inputs: int, chosen: Tensor, weights: Weights, name: str
) -> list[Tensor]:
    """Decode each touched expert once, and gather what `product` gives for it as [R, used, N].

    `product` takes indices [E, n] into the `inputs` rows of activations, and the matrices of those E experts.
    """
    pairs = chosen.numel()
    experts, table, counts = _pairs_by_expert(chosen)
    results: list[Tensor] = []
    step = weights.experts_at_once(name)
    for start in range(0, len(experts), step):
        places = table[start : start + step, : int(counts[start : start + step].max())]
        index = places.clamp(max=pairs - 1) // (pairs // inputs)
        parts = product(index, weights.experts(name, experts[start : start + step]))
        results = results or [part.new_empty(pairs + 1, part.shape[-1]) for part in parts]  # a spare row for padding
        for result, part in zip(results, parts, strict=True):
            result[places] = part
    return [result[:-1].unflatten(0, chosen.shape) for result in results]


def _pairs_by_expert(chosen: Tensor) -> tuple[Tensor, Tensor, np.ndarray]:
    """The experts that are touched, a padded table of the (row, choice) pairs of each, and how many each has."""
    flat = chosen.flatten().cpu().numpy()
    experts, counts = np.unique(flat, return_counts=True)
    table = np.full((len(experts), counts.max()), len(flat))
    table[np.arange(counts.max()) < counts[:, None]] = np.argsort(flat, kind="stable")
    return upload(torch.from_numpy(experts), chosen.device), upload(torch.from_numpy(table), chosen.device), counts
