"""Values that carry their rounding error, and the elementwise ops on them.

Each op returns the exact result, and the variance by which a correct engine may differ from it: its inputs' variance
carried through, plus its own rounding. Errors of different elements are taken as independent.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tapgate.gates import pins
from tapgate.gates.oracle import ops
from tapgate.gates.oracle.error.precision import F32, Precision, absorbed, independent_terms, summing
from tapgate.model.spec import Spec


@dataclass(frozen=True)
class Estimate:
    """A float64 value, and the variance of each element."""

    value: Tensor
    variance: Tensor

    @staticmethod
    def exact(value: Tensor) -> "Estimate":
        return Estimate(value, value.new_zeros((), dtype=torch.float64).expand(value.shape))

    def map(self, rearrange: Callable[[Tensor], Tensor]) -> "Estimate":
        """Apply something that only selects or moves elements."""
        return Estimate(rearrange(self.value), rearrange(self.variance))

    def __getitem__(self, index: object) -> "Estimate":
        return self.map(lambda x: x[index])  # type: ignore[index]

    def split(self, rows: list[int]) -> list["Estimate"]:
        return [Estimate(*part) for part in zip(self.value.split(rows), self.variance.split(rows), strict=True)]

    def heads(self, width: int) -> "Estimate":
        """[R, n] -> [R, n / width, width]."""
        return self.map(lambda x: x.unflatten(-1, (-1, width)))

    def flat(self) -> "Estimate":
        return self.map(lambda x: x.flatten(1))

    def widened(self, variance: Tensor) -> "Estimate":
        return Estimate(self.value, self.variance + variance)


def band(variance: Tensor) -> Tensor:
    """How far a correct engine's row, the last axis, may lie from the oracle's."""
    return pins.SIGMAS * variance.sum(-1).sqrt() + pins.PEAK_SIGMAS * variance.amax(-1).sqrt()


def concat(parts: Sequence[Estimate], dim: int = 0) -> Estimate:
    if len(parts) == 1:
        return parts[0]
    return Estimate(torch.cat([p.value for p in parts], dim), torch.cat([p.variance for p in parts], dim))


def carried(function: Callable[[Tensor], Tensor], x: Estimate) -> Estimate:
    """An elementwise function, without its own rounding."""
    y, reach = function(x.value), pins.SECANT_SIGMAS * x.variance.sqrt()
    change = torch.maximum((function(x.value + reach) - y).abs(), (function(x.value - reach) - y).abs())
    return Estimate(y, (change / pins.SECANT_SIGMAS).square())


def add(a: Estimate, b: Estimate, precision: Precision) -> Estimate:
    """A fused add sees terms that their taps hold rounded, so the terms scale the error, not a sum that may cancel."""
    rounded = precision.result(a.value.square() + b.value.square(), times=pins.ADD_ROUNDINGS)
    return Estimate(a.value + b.value, a.variance + b.variance + rounded)


def multiply(a: Estimate, b: Estimate, precision: Precision) -> Estimate:
    y = a.value * b.value
    variance = a.variance * (b.value.square() + b.variance) + b.variance * a.value.square()
    return Estimate(y, variance + precision.result(y.square()))


def weighted_sum(terms: Estimate, dim: int, precision: Precision) -> Estimate:
    """A short sum, which may be rounded after every term."""
    y = terms.value.sum(dim)
    rounded = precision.result(
        terms.value.square().sum(dim) + y.square(), times=pins.SHORT_SUM_GROWTH * terms.value.shape[dim]
    )
    return Estimate(y, terms.variance.sum(dim) + rounded)


def total(terms: Estimate, precision: Precision) -> Estimate:
    """A long sum over the last axis, which is held in f32."""
    y = terms.value.sum(-1)
    summed = (terms.value.square().sum(-1) + y.square()) * summing(terms.value.shape[-1])
    return Estimate(y, terms.variance.sum(-1) + summed + precision.result(y.square()))


def spread(weights: Tensor, v: Tensor, centre: Tensor) -> Tensor:
    """The squared distances of the rows of v [T, D] from `centre` [..., D], summed with `weights` [..., T]."""
    squares = weights @ v.square() - 2 * centre * (weights @ v) + centre.square() * weights.sum(-1, keepdim=True)
    return squares.clamp(min=0)


def _exp_units(x: Tensor) -> Tensor:
    """Relative error of sigmoid(x): exp rounds its argument, which counts where exp(-x) outweighs the 1."""
    return pins.FUNCTION_UNITS + (-x).clamp(min=0)


def sigmoid(x: Estimate, precision: Precision) -> Estimate:
    y = carried(torch.sigmoid, x)
    through_tanh = (pins.SIGMOID_UNITS * F32) ** 2
    return y.widened(precision.result(y.value.square(), f32_units=_exp_units(x.value)) + through_tanh)


def silu(x: Estimate, precision: Precision) -> Estimate:
    y = carried(ops.silu, x)
    return y.widened(precision.result(y.value.square(), f32_units=_exp_units(x.value)))


def softplus(x: Estimate, precision: Precision) -> Estimate:
    """log(1 + exp(x)) errs absolutely, by the rounding of the 1, however small the result."""
    y = carried(ops.softplus, x)
    return y.widened(precision.result(y.value.square()) + (pins.FUNCTION_UNITS * F32 * (1 + y.value)).square())


def signed_root(x: Estimate, precision: Precision) -> Estimate:
    y = carried(ops.signed_root, x)
    return y.widened(precision.result(y.value.square(), f32_units=pins.FUNCTION_UNITS))


def softmax(x: Estimate, precision: Precision) -> Estimate:
    log = x.value.log_softmax(-1)
    p = log.exp()
    scores = x.variance + (F32 * (pins.FUNCTION_UNITS - log)).square()
    own = precision.result(p.square()) + p.square() * (summing(p.shape[-1]) + absorbed(p))
    return Estimate(p, softmax_deviation(log, scores).square() + own)


def softmax_deviation(log: Tensor, scores: Tensor) -> Tensor:
    """The deviation of each probability, from its log and the variance of the scores."""
    reach = pins.SECANT_SIGMAS * (scores + ((2 * log).exp() * scores).sum(-1, keepdim=True)).sqrt()
    return ((log + reach).clamp(max=0).exp() - (log - reach).exp()) / (2 * pins.SECANT_SIGMAS)


def _normalised(x: Estimate, y: Tensor, gain: Tensor | float, total: Tensor, precision: Precision) -> Estimate:
    """For y = gain * x / sqrt(total), where total is the sum of squares and epsilon."""
    squares = x.value.square()
    of_scale = (squares * x.variance).sum(-1, keepdim=True) / total.square() + absorbed(squares / total) / 4
    variance = ((x.variance + squares * of_scale) / total).clamp(max=pins.NORMED_VARIANCE_CAP) * gain**2
    terms = independent_terms(squares) if precision.working == torch.float32 else squares.shape[-1]
    units = (pins.FUNCTION_UNITS + pins.NORM_GROWTH * terms) ** 0.5
    return Estimate(y, variance + precision.result(y.square(), times=pins.SCALED_ROUNDINGS, f32_units=units))


def rms_norm(x: Estimate, gain: Tensor, eps: float, precision: Precision) -> Estimate:
    size = x.value.shape[-1]
    total = x.value.square().sum(-1, keepdim=True) + size * eps
    return _normalised(x, ops.rms_norm(x.value, gain, eps), gain * size**0.5, total, precision)


def l2_norm(x: Estimate, eps: float, precision: Precision) -> Estimate:
    total = x.value.square().sum(-1, keepdim=True) + eps
    return _normalised(x, ops.l2_norm(x.value, eps), 1.0, total, precision)


def conv(window: Estimate, x: Estimate, weight: Tensor, precision: Precision) -> Estimate:
    y, squares = ops.conv(window.value, x.value, weight), weight.square()
    products = ops.conv(window.value.square(), x.value.square(), squares)
    variance = ops.conv(window.variance, x.variance, squares)
    return Estimate(y, variance + precision.result(products + y.square(), f32_units=pins.SHORT_FORMULA_UNITS))


def rope(x: Estimate, positions: Tensor, spec: Spec, precision: Precision) -> Estimate:
    """An f32 frequency is a power of a rounded ratio, so an angle errs in proportion to itself and to its index."""
    angles, factor = ops.rope_angles(positions, spec)
    half = spec.rope_dims // 2
    index = torch.arange(half, device=angles.device)
    units = pins.FUNCTION_UNITS + (0 if precision.exact_angles else pins.ANGLE_UNITS * angles[:, None] * (1 + index))
    pairs = factor**2 * (x.value[..., :half].square() + x.value[..., half : 2 * half].square())
    own = precision.result(pairs / 2, times=pins.ROPE_ROUNDINGS, f32_units=units)
    cos, sin = (factor * angles.cos()[:, None]).square(), (factor * angles.sin()[:, None]).square()
    first, second = x.variance[..., :half], x.variance[..., half : 2 * half]
    rest = x.variance[..., 2 * half :] + precision.result(x.value[..., 2 * half :].square())
    variance = torch.cat([first * cos + second * sin + own, first * sin + second * cos + own, rest], -1)
    return Estimate(ops.rope(x.value, positions, spec), variance)
