"""Imitate an engine that quantizes a matmul's input to FP8 or FP4.

As noise, FP8 would be 3% of every matmul. But quantizing is a function of the input, so where the input is tapped the
oracle takes the engine's very codes. Only an element that lies within its own error of a tie counts as noise.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tapgate.gates import pins
from tapgate.gates.oracle.error.estimate import Estimate
from tapgate.gates.oracle.error.precision import F32
from tapgate.gates.oracle.weights.schemes import SavedMatrix
from tapgate.gates.oracle.weights.small_floats import E2M1, E4M3, SmallFloat, power_of_two_above
from tapgate.model.file import ModelFile, Saved
from tapgate.model.files.hf.activation_quant import FP4, MAX_SCALE, UE8M0, UNFUSED, ActivationQuant, has_input_scale

_LEAST_PEAK = 1e-10  # vLLM's and SGLang's floor on a group's largest magnitude


@dataclass(frozen=True)
class _Quantizer:
    """Acts on groups [..., groups, size] that share a scale."""

    words: ActivationQuant
    stored_scale: Tensor | None  # FP8's whole scale, or NVFP4's global one
    working: torch.dtype

    @property
    def format(self) -> SmallFloat:
        return E2M1 if FP4 in self.words else E4M3

    def scale(self, peak: Tensor) -> Tensor:
        dynamic = self._rounded(peak.clamp(min=_LEAST_PEAK) / self.format.largest)
        if self.stored_scale is None:
            return power_of_two_above(dynamic) if UE8M0 in self.words else dynamic
        if FP4 in self.words:
            return E4M3.nearest(dynamic / self.stored_scale) * self.stored_scale
        return self.stored_scale.expand_as(peak)

    def codes(self, x: Tensor, scale: Tensor) -> Tensor:
        scaled = torch.where(scale > 0, x / scale, 0)
        return self.format.nearest(scaled if FP4 in self.words else self._rounded(scaled))

    def _rounded(self, x: Tensor) -> Tensor:
        return x.to(self.working).double() if UNFUSED in self.words else x


def quantized_input(
    x: Estimate, model: ModelFile, name: str, working: torch.dtype, chosen: Tensor | None = None
) -> Estimate:
    """What a right engine multiplies by the weight `name`, given x [R, K], or for experts also [R, used, K].

    If each expert in `chosen` [R, used] has a scale of its own, the result is [R, used, K].
    """
    return _by_group(_estimate, x, model, name, working, chosen)


def really_quantized(
    x: Tensor, model: ModelFile, name: str, working: torch.dtype, chosen: Tensor | None = None
) -> Tensor:
    """The same for an emulated engine, which has no doubts."""
    return _by_group(_emulate, Estimate.exact(x), model, name, working, chosen).value


def _by_group(
    apply: Callable[[Estimate, _Quantizer], Estimate],
    x: Estimate,
    model: ModelFile,
    name: str,
    working: torch.dtype,
    chosen: Tensor | None,
) -> Estimate:
    tensor, words = model.tensors[name], model.activation_quant_of(name)
    if not words or not isinstance(tensor, Saved):
        return x
    stored = _stored_scale(tensor, words, chosen, x.value.device)
    if chosen is not None and stored is not None and stored.ndim and x.value.ndim == 2:
        x = x.map(lambda t: t[:, None].expand(*chosen.shape, -1))
    length, size = tensor.shape[-1], min(tensor.weight.block[1], tensor.shape[-1])
    if tiling := tensor.source.columns:  # groups are runs of columns in the checkpoint's order
        x = x[..., tiling.order(length).argsort()]
    groups = x.map(lambda t: torch.nn.functional.pad(t, (0, -length % size)).unflatten(-1, (-1, size)))
    y = apply(groups, _Quantizer(words, stored, working)).map(lambda t: t.flatten(-2)[..., :length])
    return y[..., tiling.order(length)] if tiling else y


def _stored_scale(tensor: Saved, words: ActivationQuant, chosen: Tensor | None, device: torch.device) -> Tensor | None:
    """One number, or [R, used, 1, 1]."""
    if not has_input_scale(tensor.weight):
        return None

    def scale_of(expert: int) -> float:
        matrix = SavedMatrix(*tensor.source.locate(tensor.checkpoint, expert), "cpu")
        if matrix.has("input_divisor"):
            return float(1 / matrix.part("input_divisor").double())
        return float(matrix.part("input_multiplier"))

    scales = torch.tensor([scale_of(expert) for expert in range(tensor.experts)], dtype=torch.float64, device=device)
    return scales.max() if chosen is None or MAX_SCALE in words else scales[chosen][..., None, None]


def _emulate(x: Estimate, quantizer: _Quantizer) -> Estimate:
    scale = quantizer.scale(x.value.abs().amax(-1, keepdim=True))
    return Estimate.exact(quantizer.codes(x.value, scale) * scale)


def _exact_if_tapped(x: Estimate, working: torch.dtype) -> Estimate:
    """A 16-bit tap comes with the variance of its type, but a 16-bit engine quantizes those very values."""
    if working.itemsize > 2:
        return x
    tapped = (x.value.to(working) == x.value).flatten(-2).all(-1)
    return Estimate(x.value, torch.where(tapped[..., None, None], 0, x.variance))


def _estimate(x: Estimate, quantizer: _Quantizer) -> Estimate:
    x = _exact_if_tapped(x, quantizer.working)
    size, value = x.value.abs(), _emulate(x, quantizer).value
    peak, at = size.max(-1, keepdim=True)
    scale = quantizer.scale(peak)

    # An element is in doubt if the two ends of its range give different codes.
    reach = pins.QUANTIZER_SIGMAS * x.variance.sqrt() + pins.QUANTIZER_UNITS * F32 * size
    least, most = (size - reach).clamp(min=0), size + reach
    low, high = (quantizer.scale(end.amax(-1, keepdim=True)) for end in (least, most))
    if UE8M0 in quantizer.words:  # another power of two gives other codes, but the same values
        low = high = scale
    doubted = quantizer.codes(least, high) != quantizer.codes(most, low)
    if FP4 in quantizer.words:
        doubted |= low != high

    spacing = quantizer.format.spacing(torch.where(scale > 0, size / scale, 0)) * high
    rounding = torch.maximum((value - x.value).square(), spacing.square() / 12)
    follows_peak = quantizer.stored_scale is None and UE8M0 not in quantizer.words
    of_scale = x.variance.gather(-1, at) / peak.clamp(min=_LEAST_PEAK).square() if follows_peak else 0.0
    variance = torch.where(doubted, x.variance + rounding, value.square() * of_scale)
    return Estimate(torch.where(doubted, x.value, value), variance)
