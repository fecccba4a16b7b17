"""Elementwise functions and norms that several kernels share."""

import triton.language as tl

from tapgate.kernels.runtime.launch import inline


@inline
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(tl.minimum(-x, 87.0, propagate_nan=tl.PropagateNan.ALL)))


@inline
def silu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x)


@inline
def softplus(x: tl.tensor) -> tl.tensor:
    """Accurate relative to its result, also where `1 + exp(x)` rounds to 1."""
    small = tl.exp(-tl.abs(x))
    rounded = (1.0 + small) - 1.0
    log1p = tl.where(rounded == 0.0, small, tl.log(1.0 + rounded) * (small / tl.where(rounded == 0.0, 1.0, rounded)))
    return tl.maximum(x, 0.0) + log1p


@inline
def inverse_rms(squares: tl.tensor, eps: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The factor of an RMS norm, from the sum of `COUNT` squares."""
    return 1.0 / tl.sqrt(squares * (1.0 / COUNT) + eps)


@inline
def rms_norm(x: tl.tensor, gain: tl.tensor, eps: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Over the last axis, which holds `COUNT` values and then zeros."""
    return x * inverse_rms(tl.sum(x * x, axis=-1, keep_dims=True), eps, COUNT) * gain
