"""A prefill pass: one slot's chunk, with float16 operands in its matmuls."""

from functools import partial

import torch
from torch import Tensor

from tapgate.kernels.attention.prefill import attention_prefill
from tapgate.kernels.attention.rope_and_cache import AttentionLayer
from tapgate.kernels.deltanet.common import DeltaLayer
from tapgate.kernels.deltanet.prefill import delta_prefill
from tapgate.kernels.formats.packed import Packed
from tapgate.kernels.linear import gemv
from tapgate.kernels.linear.gemm import Groups, matmul
from tapgate.kernels.linear.operand import Operand
from tapgate.kernels.moe import routing
from tapgate.kernels.moe.mix import mix_experts
from tapgate.kernels.pointwise import deferred_norm, gating, norms
from tapgate.kernels.pointwise.deferred_norm import Normed
from tapgate.kernels.runtime.side_stream import overlapping
from tapgate.model.engine.forward import Norm, Pass
from tapgate.model.engine.layers import Experts, Stack, slice_stack
from tapgate.model.engine.scratch import shaped


class PrefillPass(Pass):
    _last: Norm

    @property
    def _tapped(self) -> bool:
        return self.probe.records

    def _half(self, name: str, rows: int, columns: int) -> Operand:
        return Operand(shaped(self.s.buffers[name], rows, columns, torch.float16), self.s.buffers[f"{name}_scales"])

    @property
    def _input(self) -> Operand:
        return self._half("input", self.s.count, self.spec.width)

    def _start(self, norm: Norm) -> Operand:
        self._last = norm
        return self._input

    def _norm(self, x: Tensor, norm: Norm, addend: Tensor | None = None, total: Tensor | None = None) -> None:
        norms.norm(x, norm.gain, self.spec.eps, norm.out, self._start(norm), addend, total, self._tapped)

    def enter(self, norm: Norm) -> None:
        self._norm(self.s.stream, norm)

    def project(self, stack: Stack, out: Tensor, tapped: bool) -> None:
        for matrix in stack:
            matmul(matrix, self._input, out[:, : matrix.rows])
            out = out[:, matrix.rows :]

    def operand(self, columns: int) -> Operand:
        return self._half("operand", self.s.count, columns)

    def into_stream(self, matrix: Packed, out: Tensor, residual: Tensor | None, stream: Tensor, norm: Norm) -> None:
        matmul(matrix, self.operand(matrix.columns), out)
        self._norm(out, norm, residual, stream)

    def delta(self, stack: Stack, layer: DeltaLayer, tapped: bool) -> None:
        def project(start: int, stop: int) -> None:
            self.project(slice_stack(stack, start, stop), rows.projected[:, start:stop], tapped)

        rows, z = self.s.delta, self.s.delta.z_columns
        with overlapping(rows.projected, partial(project, z.stop, z.stop + rows.gates.shape[1])):  # beta and alpha
            project(0, z.start)  # q, k and v
        delta_prefill(layer, self.batch, rows, self.s.solved, self._tapped, side_work=partial(project, z.start, z.stop))
        operand = self.operand(rows.gated.shape[1])
        gating.gated_norm(rows.output, layer.gain, layer.eps, rows.z, rows.gated, operand, self._tapped)

    def attend(self, layer: AttentionLayer) -> None:
        rows = self.s.attention
        attention_prefill(layer, self.batch, rows)
        operand = self.operand(rows.gated.shape[1])
        gating.gate_heads(rows.output, rows.q_and_gate, layer.dim, rows.gated, operand, self._tapped)

    def experts(self, routed: Experts, shared_down: Packed, after: Norm) -> None:
        s = self.s
        groups, inner = Groups(s.buffers["pairs"], s.buffers["group_sizes"]), self._half("operand", *s.routed.up.shape)
        with overlapping(s.stream, partial(self._finish_shared_expert, shared_down)):
            routing.route(s.routing)
            routing.group(s.routing.chosen, groups)
            routed = routed.fetched(s.routing.chosen, streaming=True)
            matmul(routed.gate, self._input, s.routed.gate, groups)
            matmul(routed.up, self._input, s.routed.up, groups)
        gating.swiglu(s.routed.gate, s.routed.up, s.routed.swiglu, inner, self._tapped)
        matmul(routed.down, inner, s.routed.down, groups)
        mix_experts(
            s.routed.down, s.ffn.down, s.routing, s.routed_sum, s.ffn_out, s.middle, s.stream,
            after.gain, self.spec.eps, after.out, self._start(after), self._tapped,
        )  # fmt: skip

    def _finish_shared_expert(self, down: Packed) -> None:
        ffn, operand = self.s.ffn, self.operand(self.spec.ffn_width)
        gating.swiglu(ffn.gate, ffn.up, ffn.swiglu, operand, self._tapped)
        matmul(down, operand, ffn.down)

    def head(self, head: Packed, logits: Tensor) -> Tensor:
        """Only the last row's logits are needed, and the decode kernel is the quick way to one row."""
        # The draft reads the last norm's result, which an untapped pass has not yet written.
        norms.norm(self.s.stream, self._last.gain, self.spec.eps, self._last.out, self._input)
        normed = Normed(self.s.buffers["input"], self.s.buffers["squares"], self.spec.eps)
        deferred_norm.enter(self.s.stream[-1:], self._last.gain, normed)
        gemv.project((head,), normed, logits[:1])
        return logits[:1]
