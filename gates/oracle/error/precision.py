"""What an engine declares that it rounds, and the variance of each kind of rounding."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tapgate.gates import pins
from tapgate.refsets.source import precision_of_op

FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn}
STEPS = {"q8_0": 127, "q4_0": 8}  # from zero to a block's largest value


def unit(dtype: torch.dtype) -> float:
    """The unit roundoff: the largest relative error of rounding to nearest."""
    return torch.finfo(dtype).eps / 2


def underflow(dtype: torch.dtype) -> float:
    """The error near zero. Subnormals are kept in f16 and below, and may be flushed in formats with f32's range."""
    smallest = torch.finfo(dtype).tiny
    return smallest if smallest < 1e-30 else smallest * unit(dtype)


F32, F16 = unit(torch.float32), unit(torch.float16)


def one_rounding(dtype: torch.dtype) -> float:
    """Variance of rounding to `dtype`, per square of the value: the error is uniform within the unit roundoff."""
    return unit(dtype) ** 2 / 3


def rounding(squares: Tensor, dtype: torch.dtype, times: float = 1) -> Tensor:
    """Variance of rounding values with these squares to `dtype`."""
    return squares * (times * one_rounding(dtype)) + underflow(dtype) ** 2


def summing(terms: int) -> float:
    """Variance of an f32 sum, per square of its terms and of its result."""
    return F32**2 * (1 + pins.SUM_GROWTH * terms)


def independent_terms(terms: Tensor) -> Tensor:
    """How many unrelated terms would make a serial sum err as much as these positive ones.

    Equal terms, as in a 4-bit embedding, round alike, so m of them count as m squared.
    """
    ordered, size = terms.float().sort().values.contiguous(), terms.shape[-1]
    equal_before = torch.arange(size, device=terms.device) - torch.searchsorted(ordered, ordered)
    return size + 2 * equal_before.where(ordered > 0, 0).sum(-1, keepdim=True).double()


def absorbed(shares: Tensor) -> Tensor:
    """Relative variance of a serial f32 sum of positive terms, from those whose share is too small to be added."""
    return (shares.where(shares < F32, 0).sum(-1, keepdim=True) * pins.ABSORBED_SHARE).square()


def block_rounding(x: Tensor, block: int) -> Tensor:
    """Variance of ggml's rounding of activations: 127 steps to each block's largest value, and an f16 scale."""
    size = x.shape[-1]
    blocks = torch.nn.functional.pad(x, (0, -size % block)).unflatten(-1, (-1, block))
    step = blocks.abs().amax(-1, keepdim=True) / STEPS["q8_0"]
    squares = blocks.square()
    codes = torch.where(blocks.abs() < step / 2, squares, step.square() / 12)
    scale = one_rounding(torch.float16) + (underflow(torch.float16) / step).clamp(max=1).square()
    return (codes + squares * scale).flatten(-2)[..., :size]


def usual_kv(activations: str) -> str:
    """An undeclared KV cache is taken to be 16-bit, as nearly all are."""
    return "bf16" if activations == "bf16" else "f16"


@dataclass(frozen=True)
class Precision:
    """The coarsest that an engine may be. One that is finer anywhere passes too, except as `exact_cache` says."""

    activations: str = "f32"  # f32, f16, bf16, or ggml: f32, rounded for each matmul as its weights' type demands
    state: str = "f32"
    kv: str = "f16"  # a float, fp8, q8_0 or q4_0
    operands_only: bool = False  # 16-bit activations are only the operands of matmuls and attention
    exact_cache: bool = False  # every key and value is read back from the cache, rounded to nearest
    exact_angles: bool = False  # RoPE angles come from float64
    accumulation: str | None = None  # of the sums in matmuls and attention; None leaves it to `half_sum_growth`
    ops: tuple[tuple[str, str], ...] = ()  # (pattern of tap names, activations) for ops that differ from the rest

    def of_op(self, *names: str) -> "Precision":
        """The precision of the op that has these taps."""
        own = next(filter(None, (precision_of_op(self.ops, name) for name in names)), self.activations)
        return self if own == self.activations else replace(self, activations=own)

    @property
    def working(self) -> torch.dtype:
        """The type of each op's result."""
        return torch.float32 if self.operands_only else FLOATS.get(self.activations, torch.float32)

    @property
    def attention_operands(self) -> torch.dtype:
        """The type of queries and probabilities. ggml rounds them to the cache's type, and to TF32 on a GPU."""
        if self.activations == "ggml":
            return torch.bfloat16 if self.kv == "bf16" else torch.float16
        return FLOATS[self.activations]

    def result(self, squares: Tensor, times: float = 1, f32_units: float | Tensor = 0.0) -> Tensor:
        """Variance of a result that is rounded `times` times, after f32 arithmetic that deviates by `f32_units`."""
        relative = times * one_rounding(self.working) + (f32_units * F32) ** 2
        return squares * relative + underflow(self.working) ** 2

    def half_sum_growth(self, ggml: float = 0.0) -> float:
        """The variance that each term adds to a sum held in f16, in squared units. It is 0 for a sum held in f32.

        With no declaration, f16 activations allow a tensor core's f16 sums, and ggml what it does at this op.
        """
        if self.accumulation:
            return pins.SUM_GROWTH if self.accumulation == "f16" else 0.0
        if self.activations == "ggml":
            return ggml
        return pins.HALF_SUM_GROWTH if self.working == torch.float16 else 0.0

    @property
    def sums_attention_in_f16(self) -> bool:
        """One position at a time, as llama.cpp's flash attention does on a CPU."""
        return self.half_sum_growth(ggml=pins.SUM_GROWTH) == pins.SUM_GROWTH

    def accumulating(self, terms: int, ggml: float = 0.0) -> float:
        """`summing`, for a matmul: with 16-bit operands it may run on tensor cores, and it may sum in f16."""
        truncation = 0.0 if self.activations == "f32" else F32 * pins.TRUNCATION_GROWTH * terms
        growth = self.half_sum_growth(ggml)
        return summing(terms) + truncation**2 + (F16**2 * (1 + growth * terms) if growth else 0.0)

    def __str__(self) -> str:
        parts = [f"{self.activations} activations", f"{self.state} state", f"{self.kv} KV cache"]
        if self.accumulation:
            parts.append(f"{self.accumulation} accumulation")
        return ", ".join([*parts, *(f"{pattern} in {own}" for pattern, own in self.ops)])


ENGINE = Precision(operands_only=True, exact_cache=True, exact_angles=True)
LLAMA_CPP = Precision("ggml")
