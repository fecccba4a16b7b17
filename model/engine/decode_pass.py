"""A decode pass: fused float32 kernels that give a row the same bits beside any other rows."""

from torch import Tensor

from tapgate.kernels.attention.decode import attention_decode
from tapgate.kernels.attention.rope_and_cache import AttentionLayer
from tapgate.kernels.deltanet.common import DeltaLayer
from tapgate.kernels.deltanet.decode import delta_decode
from tapgate.kernels.formats.packed import Packed
from tapgate.kernels.linear import gemv
from tapgate.kernels.linear.operand import Operand
from tapgate.kernels.moe.down import experts_down
from tapgate.kernels.moe.gate_up import experts_up
from tapgate.kernels.moe.routing import route
from tapgate.kernels.pointwise import deferred_norm
from tapgate.kernels.pointwise.deferred_norm import Normed
from tapgate.model.engine.forward import Norm, Pass
from tapgate.model.engine.layers import Experts, Stack
from tapgate.model.engine.scratch import shaped


class DecodePass(Pass):
    _pending: Norm

    def _start(self, norm: Norm) -> Normed:
        self._pending = norm
        return self._normed

    @property
    def _normed(self) -> Normed:
        return Normed(self.s.buffers["input"], self.s.buffers["squares"], self.spec.eps)

    def enter(self, norm: Norm) -> None:
        deferred_norm.enter(self.s.stream, norm.gain, self._start(norm))

    def project(self, stack: Stack, out: Tensor, tapped: bool) -> None:
        gemv.project(stack, self._normed, out, self._pending.out if tapped else None)

    def operand(self, columns: int) -> Operand:
        return Operand(shaped(self.s.buffers["operand"], self.s.count, columns), self.s.buffers["operand_scales"])

    def into_stream(self, matrix: Packed, out: Tensor, residual: Tensor | None, stream: Tensor, norm: Norm) -> None:
        gemv.project_into_stream(matrix, self.s.buffers["operand"], out, residual, stream, norm.gain, self._start(norm))

    def delta(self, stack: Stack, layer: DeltaLayer, tapped: bool) -> None:
        self.project(stack, self.s.projected, tapped)
        delta_decode(layer, self.batch, self.s.delta, self.s.buffers["operand"])

    def attend(self, layer: AttentionLayer) -> None:
        sums, stats, operand = (self.s.buffers[name] for name in ("split_sums", "split_stats", "operand"))
        attention_decode(layer, self.batch, self.s.attention, sums, stats, operand)

    def experts(self, routed: Experts, shared_down: Packed, after: Norm) -> None:
        s = self.s
        if routed.cache:  # it must know the choices before `experts_up`, which makes them again for itself
            route(s.routing)
            routed = routed.fetched(s.routing.chosen)
        experts_up(routed.gate, routed.up, routed.down, self._normed, s.routing, s.routed, s.ffn)
        experts_down(
            routed.down, shared_down, s.routing, s.routed, s.ffn, s.routed_sum, s.ffn_out, s.middle, s.stream,
            after.gain, self._start(after),
        )  # fmt: skip

    def head(self, head: Packed, logits: Tensor) -> Tensor:
        self.project((head,), logits[: self.s.count], tapped=True)
        return logits[: self.s.count]
