"""Each op's float64 value, at no cost for error models. The other arithmetics override these methods."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tapgate.gates.oracle import chunked, ops
from tapgate.gates.oracle.error import matmul, routing
from tapgate.gates.oracle.error.delta_rule import Scan
from tapgate.gates.oracle.error.estimate import Estimate, concat
from tapgate.gates.oracle.error.precision import Precision
from tapgate.gates.oracle.error.selection import Selection
from tapgate.gates.oracle.weights import Weights
from tapgate.model.spec import Spec


class Exact:
    """Every result has a variance of zero. `ops.py` gives the shapes."""

    def __init__(self, precision: Precision) -> None:
        self.precision = precision

    def result(self, value: Tensor) -> Estimate:
        """An op's result, as it is passed on."""
        return Estimate.exact(value)

    # Values that are read or moved.

    def embedding(self, rows: Tensor, rounded_terms: Tensor | None) -> Estimate:
        return self.result(rows)

    def parameter(self, value: Tensor) -> Estimate:
        """A weight that an engine may compute at load time."""
        return Estimate.exact(value)

    def cast(self, x: Estimate) -> Estimate:
        """To the type of this op's results."""
        return self.result(x.value)

    def join(self, parts: Sequence[Estimate]) -> Estimate:
        return concat(parts, 1)

    def handed_over(self, hidden: Estimate) -> Estimate:
        """Rows that one graph passes to another."""
        return hidden

    def stored_window(self, window: Estimate) -> Estimate:
        return window

    def loaded_state(self, state: Estimate) -> Estimate:
        return state

    def cached(self, x: Estimate) -> Estimate:
        """As it comes back from a cache of the KV cache's type."""
        return x

    # Pointwise ops and norms.

    def add(self, a: Estimate, b: Estimate) -> Estimate:
        return self.result(a.value + b.value)

    def multiply(self, a: Estimate, b: Estimate) -> Estimate:
        return self.result(a.value * b.value)

    def sigmoid(self, x: Estimate) -> Estimate:
        return self.result(x.value.sigmoid())

    def silu(self, x: Estimate) -> Estimate:
        return self.result(ops.silu(x.value))

    def softplus(self, x: Estimate) -> Estimate:
        return self.result(ops.softplus(x.value))

    def signed_root(self, x: Estimate) -> Estimate:
        return self.result(ops.signed_root(x.value))

    def total(self, x: Estimate) -> Estimate:
        """The sum over the last axis."""
        return self.result(x.value.sum(-1))

    def swiglu(self, gate: Estimate, up: Estimate) -> Estimate:
        return self.result(ops.swiglu(gate.value, up.value))

    def softmax(self, x: Estimate) -> Estimate:
        return self.result(x.value.softmax(-1))

    def rms_norm(self, x: Estimate, gain: Tensor, eps: float) -> Estimate:
        return self.result(ops.rms_norm(x.value, gain, eps))

    def l2_norm(self, x: Estimate, eps: float) -> Estimate:
        return self.result(ops.l2_norm(x.value, eps))

    def rope(self, x: Estimate, positions: Tensor, spec: Spec) -> Estimate:
        return self.result(ops.rope(x.value, positions, spec))

    # Ops that mix rows.

    def conv(self, window: Estimate, x: Estimate, weight: Tensor) -> Estimate:
        return self.result(ops.conv(window.value, x.value, weight))

    def delta_rule(self, state: Estimate, *rows: Estimate, update: ops.Update | None = None) -> Scan:
        """The rows are q, k, v, the gate and beta, with q and k already given to each value head.

        `update` replaces the state's update, and the rule then runs a row at a time.
        """
        q, k, v, gate, beta = (x.value for x in rows)
        if update:
            value, last = ops.delta_rule(state.value, q, k, v, gate, beta, update)
        else:
            value, last = chunked.delta_rule(state.value, q, k, v, gate, beta)
        out = self.result(value)
        return Scan(out.value, out.variance, Estimate.exact(last))

    def attention(
        self,
        q: Estimate,
        keys: Sequence[Estimate],
        values: Sequence[Estimate],
        tokens: Tensor,
        scale: float,
        selection: Selection | None = None,
    ) -> Estimate:
        """Keys and values come as runs of consecutive rows. Only the error model reads those rows' tokens."""
        k, v = (torch.cat([run.value for run in runs]) for runs in (keys, values))
        return self.result(ops.attention(q.value, k, v, scale, selection.visible if selection else None))

    def choose_blocks(self, q: Estimate, keys: Estimate, seen: Tensor, used: int) -> Estimate:
        """Each row's best blocks, among as many as it has `seen`."""
        return Estimate.exact(ops.best_blocks(ops.hide_unseen(ops.block_scores(q.value, keys.value), seen), used))

    # Matmuls and experts.

    def linear(self, x: Estimate, weights: Weights, name: str) -> Estimate:
        """x [R, K] times the matrix [N, K]."""
        return self.result(torch.cat([x.value @ block.value.mT for block in weights.row_blocks(name)], -1))

    def routed(self, x: Estimate, chosen: Tensor, weights: Weights, name: str) -> Estimate:
        """x [R, K], or [R, used, K], times the matrix of each expert in chosen [R, used]: [R, used, N]."""
        rows = x.value.flatten(0, -2)
        (y,) = matmul.by_expert(lambda index, matrix: [rows[index] @ matrix.value.mT], len(rows), chosen, weights, name)
        return self.result(y)

    def choose(self, logits: Estimate, used: int) -> Estimate:
        return Estimate.exact(ops.top_k(logits.value, used))

    def routing_weights(self, probs: Estimate, chosen: Tensor) -> Estimate:
        return self.result(ops.routing_weights(probs.value, chosen))

    def mix(self, outputs: Estimate, weights: Estimate, scale: float) -> Estimate:
        """The sum of the experts' outputs [R, used, N], each times its weight and `scale`."""
        return self.result((outputs.value * (scale * weights.value)[..., None]).sum(1))

    def allow_swaps(
        self, mixed: Estimate, chosen: Estimate, logits: Estimate, experts: routing.Experts, scale: float
    ) -> Estimate:
        """`mixed`, allowing for an engine that chose other experts on a near-tie."""
        return mixed
