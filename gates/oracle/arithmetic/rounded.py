"""An emulated engine: each op's result is really rounded, as its declared precision allows."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tapgate.gates.oracle import ops
from tapgate.gates.oracle.arithmetic.exact import Exact
from tapgate.gates.oracle.error import matmul
from tapgate.gates.oracle.error.delta_rule import Scan
from tapgate.gates.oracle.error.estimate import Estimate
from tapgate.gates.oracle.error.precision import F32, FLOATS, Precision
from tapgate.gates.oracle.error.selection import Selection
from tapgate.gates.oracle.weights import Weights
from tapgate.gates.oracle.weights.activations import really_quantized


@dataclass(frozen=True)
class Casts:
    """Where an engine rounds, among the places that a precision leaves open."""

    weights: bool = True  # 16-bit engines: weights, when they are loaded
    unfused: bool = True  # a norm before its gains, and SiLU before its product
    small_blocks: bool = False  # ggml: activations in blocks of 32 for every weight type, as on a GPU
    attention_operands: bool = True  # queries and probabilities
    state_every_row: bool = False  # a 16-bit state after every row, and not once in a chunk

    @staticmethod
    def drawn(seed: int) -> "Casts":
        rng = random.Random(seed)
        return Casts(*(rng.random() < 0.5 for _ in range(5)))


class Rounding:
    """One emulated engine. The seed decides its `casts`, and the f32 noise that stands for its order of summation."""

    def __init__(self, precision: Precision, seed: int = 0, casts: Casts | None = None) -> None:
        self.precision, self.casts, self._seed = precision, casts or Casts.drawn(seed), seed
        self._generators: dict[torch.device, torch.Generator] = {}

    def arithmetic(self, precision: Precision) -> "Rounded":
        return Rounded(precision, self)

    def summed(self, x: Tensor) -> Tensor:
        """x as some f32 sum gives it: within one roundoff."""
        if x.device not in self._generators:
            self._generators[x.device] = torch.Generator(x.device).manual_seed(self._seed)
        noise = x.new_empty(x.shape, dtype=torch.float32).uniform_(-F32, F32, generator=self._generators[x.device])
        return torch.addcmul(x, x, noise)


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).double()


def q8(x: Tensor, block: int = 32, scale: torch.dtype = torch.float16) -> Tensor:
    """ggml's q8_0 and q8_K: 127 steps to the largest value of each block."""
    blocks = x.unflatten(-1, (-1, block))
    step = (blocks.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-300)
    return ((blocks / step).round() * cast(step, scale)).flatten(-2)


def q4_0(x: Tensor) -> Tensor:
    """The value of each block of 32 that is farthest from zero gets the code -8, and the codes end at 7."""
    blocks = x.unflatten(-1, (-1, 32))
    step = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
    return ((blocks / step).nan_to_num().round().clamp(max=7) * cast(step, torch.float16)).flatten(-2)


def half_sum(x: Tensor, y: Tensor) -> Tensor:
    """x @ y on a tensor core that keeps its sum in f16, and so rounds after every 16 terms."""
    total = x.new_zeros(())
    for left, right in zip(x.split(16, -1), y.split(16, -2), strict=True):
        total = cast(total + left @ right, torch.float16)
    return total


class Rounded(Exact):
    """Values stay in float64 tensors, but hold only what the engine's types could."""

    def __init__(self, precision: Precision, engine: Rounding) -> None:
        super().__init__(precision)
        self._engine, self._casts = engine, engine.casts

    def result(self, value: Tensor) -> Estimate:
        return Estimate.exact(cast(value, self.precision.working))

    def parameter(self, value: Tensor) -> Estimate:
        return self.result(value) if self._casts.weights else Estimate.exact(value)

    def stored_window(self, window: Estimate) -> Estimate:
        return Estimate.exact(self._stored(window.value))

    def cached(self, x: Estimate) -> Estimate:
        return Estimate.exact(self._cached(x.value))

    def swiglu(self, gate: Estimate, up: Estimate) -> Estimate:
        return self.multiply(self.silu(gate), up) if self._casts.unfused else super().swiglu(gate, up)

    def rms_norm(self, x: Estimate, gain: Tensor, eps: float) -> Estimate:
        gain = self.parameter(gain).value
        if self._casts.unfused:
            return self.multiply(super().rms_norm(x, torch.ones_like(gain), eps), Estimate.exact(gain))
        return super().rms_norm(x, gain, eps)

    def conv(self, window: Estimate, x: Estimate, weight: Tensor) -> Estimate:
        return super().conv(window, x, self.parameter(weight).value)

    def delta_rule(self, state: Estimate, *rows: Estimate, update: ops.Update | None = None) -> Scan:
        def rounded_update(*row: Tensor) -> Tensor:
            return self._stored((update or ops.delta_step)(*row))

        every_row = self._casts.state_every_row and self.precision.state != "f32"
        scan = super().delta_rule(state, *rows, update=rounded_update if every_row else update)
        return Scan(scan.value, scan.variance, Estimate.exact(self._stored(scan.state.value)))

    def attention(
        self,
        q: Estimate,
        keys: Sequence[Estimate],
        values: Sequence[Estimate],
        tokens: Tensor,
        scale: float,
        selection: Selection | None = None,
    ) -> Estimate:
        k, v = (self._cached(torch.cat([run.value for run in runs])) for runs in (keys, values))
        operands = self.precision.attention_operands if self._casts.attention_operands else torch.float32
        weights = ops.attention_weights(cast(q.value, operands), k, scale, selection.visible if selection else None)
        return self.result(self._engine.summed(ops.weighted_values(cast(weights, operands), v)))

    def choose_blocks(self, q: Estimate, keys: Estimate, seen: Tensor, used: int) -> Estimate:
        """Ties go to the later block, and in the exact oracle to the earlier one: an engine may break them any way."""
        scores = ops.hide_unseen(self._engine.summed(ops.block_scores(q.value, keys.value)), seen)
        from_end = ops.best_blocks(scores.flip(1), used)
        return Estimate.exact((scores.shape[1] - 1 - from_end).where(from_end >= 0, -1))

    def linear(self, x: Estimate, weights: Weights, name: str) -> Estimate:
        rows = self._activations(x.value, weights.model.tensors[name].type)
        rows = really_quantized(rows, weights.model, name, self.precision.working)
        y = torch.cat([self._product(rows, block.value) for block in weights.row_blocks(name)], -1)
        return self.result(self._engine.summed(y))

    def routed(self, x: Estimate, chosen: Tensor, weights: Weights, name: str) -> Estimate:
        rows = self._activations(x.value, weights.model.tensors[name].type)
        rows = really_quantized(rows, weights.model, name, self.precision.working, chosen).flatten(0, -2)
        (y,) = matmul.by_expert(
            lambda index, matrix: [self._product(rows[index], matrix.value)], len(rows), chosen, weights, name
        )
        return self.result(self._engine.summed(y))

    def _activations(self, x: Tensor, stored: str) -> Tensor:
        if self.precision.activations != "ggml":
            return cast(x, FLOATS[self.precision.activations])
        if stored in matmul.FLOAT_TYPES:
            return cast(x, matmul.FLOAT_TYPES[stored])
        if self._casts.small_blocks or stored in matmul.SMALL_BLOCKS:
            return q8(x)
        return q8(x, 256, torch.float32)

    def _product(self, x: Tensor, matrix: Tensor) -> Tensor:
        if self._casts.weights and self.precision.activations in ("f16", "bf16"):
            matrix = cast(matrix, FLOATS[self.precision.activations])
        return half_sum(x, matrix.mT) if self.precision.accumulation == "f16" else x @ matrix.mT

    def _cached(self, x: Tensor) -> Tensor:
        in_blocks = {"q8_0": q8, "q4_0": q4_0}.get(self.precision.kv)
        return in_blocks(x) if in_blocks else cast(x, FLOATS[self.precision.kv])

    def _stored(self, state: Tensor) -> Tensor:
        return cast(state, FLOATS[self.precision.state])
