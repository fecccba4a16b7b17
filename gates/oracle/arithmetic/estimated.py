"""Each op's float64 value, with the variance by which a right engine may differ from it. `error/` has the models."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tapgate.gates import pins
from tapgate.gates.oracle import ops
from tapgate.gates.oracle.arithmetic.exact import Exact
from tapgate.gates.oracle.error import attention, delta_rule, estimate, matmul, routing
from tapgate.gates.oracle.error.estimate import Estimate, concat
from tapgate.gates.oracle.error.precision import FLOATS, rounding
from tapgate.gates.oracle.error.selection import Selection, choose
from tapgate.gates.oracle.weights import Weights
from tapgate.model.spec import Spec


class Estimated(Exact):
    """The arithmetic that bands come from."""

    def embedding(self, rows: Tensor, rounded_terms: Tensor | None) -> Estimate:
        """Where a bias nearly cancels such a term, the term's rounding is far larger than the result's."""
        x = Estimate(rows, self.precision.result(rows.square(), f32_units=pins.SHORT_FORMULA_UNITS))
        return x if rounded_terms is None else x.widened(self.precision.result(rounded_terms.double().square()))

    def parameter(self, value: Tensor) -> Estimate:
        return Estimate(value, self.precision.result(value.square(), f32_units=pins.FUNCTION_UNITS))

    def cast(self, x: Estimate) -> Estimate:
        return x.widened(self.precision.result(x.value.square()))

    def join(self, parts: Sequence[Estimate]) -> Estimate:
        return self.cast(concat(parts, 1))

    def handed_over(self, hidden: Estimate) -> Estimate:
        return hidden if self.precision.working == torch.float32 else self.cast(hidden)

    def stored_window(self, window: Estimate) -> Estimate:
        return self.cast(self.loaded_state(window))

    def loaded_state(self, state: Estimate) -> Estimate:
        if isinstance(state, delta_rule.State):  # the oracle computed it, with this rounding
            return state
        return state.widened(rounding(state.value.square(), FLOATS[self.precision.state]))

    def cached(self, x: Estimate) -> Estimate:
        return attention.cached(x, self.precision)

    def add(self, a: Estimate, b: Estimate) -> Estimate:
        return estimate.add(a, b, self.precision)

    def multiply(self, a: Estimate, b: Estimate) -> Estimate:
        return estimate.multiply(a, b, self.precision)

    def sigmoid(self, x: Estimate) -> Estimate:
        return estimate.sigmoid(x, self.precision)

    def silu(self, x: Estimate) -> Estimate:
        return estimate.silu(x, self.precision)

    def softplus(self, x: Estimate) -> Estimate:
        return estimate.softplus(x, self.precision)

    def signed_root(self, x: Estimate) -> Estimate:
        return estimate.signed_root(x, self.precision)

    def total(self, x: Estimate) -> Estimate:
        return estimate.total(x, self.precision)

    def swiglu(self, gate: Estimate, up: Estimate) -> Estimate:
        return self.multiply(self.silu(gate), up)

    def softmax(self, x: Estimate) -> Estimate:
        return estimate.softmax(x, self.precision)

    def rms_norm(self, x: Estimate, gain: Tensor, eps: float) -> Estimate:
        return estimate.rms_norm(x, gain, eps, self.precision)

    def l2_norm(self, x: Estimate, eps: float) -> Estimate:
        return estimate.l2_norm(x, eps, self.precision)

    def rope(self, x: Estimate, positions: Tensor, spec: Spec) -> Estimate:
        return estimate.rope(x, positions, spec, self.precision)

    def conv(self, window: Estimate, x: Estimate, weight: Tensor) -> Estimate:
        return estimate.conv(window, x, weight, self.precision)

    def delta_rule(self, state: Estimate, *rows: Estimate, update: ops.Update | None = None) -> delta_rule.Scan:
        q, k, v, gate, beta = rows
        scan = delta_rule.delta_rule(state, q, k, v, gate, beta, self.precision)
        if not update:
            return scan
        other = super().delta_rule(state, *rows, update=update)
        return replace(scan, value=other.value, state=replace(scan.state, value=other.state.value))

    def attention(
        self,
        q: Estimate,
        keys: Sequence[Estimate],
        values: Sequence[Estimate],
        tokens: Tensor,
        scale: float,
        selection: Selection | None = None,
    ) -> Estimate:
        return attention.attention(q, keys, values, tokens, scale, self.precision, selection)

    def choose_blocks(self, q: Estimate, keys: Estimate, seen: Tensor, used: int) -> Estimate:
        products = attention.products(q, keys, q.value.shape[-1] ** -0.5, self.precision)
        return choose(products, seen, used, self.precision)

    def linear(self, x: Estimate, weights: Weights, name: str) -> Estimate:
        return matmul.linear(x, weights, name, self.precision)

    def routed(self, x: Estimate, chosen: Tensor, weights: Weights, name: str) -> Estimate:
        return matmul.routed(x, chosen, weights, name, self.precision)

    def choose(self, logits: Estimate, used: int) -> Estimate:
        return routing.choose(logits, used, self.precision)

    def routing_weights(self, probs: Estimate, chosen: Tensor) -> Estimate:
        return routing.weights(probs, chosen, self.precision)

    def mix(self, outputs: Estimate, weights: Estimate, scale: float) -> Estimate:
        scaled = Estimate(scale * weights.value, scale**2 * weights.variance)[..., None]
        return estimate.weighted_sum(self.multiply(outputs, scaled), 1, self.precision)

    def allow_swaps(
        self, mixed: Estimate, chosen: Estimate, logits: Estimate, experts: routing.Experts, scale: float
    ) -> Estimate:
        if not chosen.variance.any():
            return mixed
        return routing.allow_swaps(mixed, chosen.value, routing.scores(logits, self.precision), experts, scale)
