"""A decode pass: fused float32 kernels that give a row the same bits beside any other rows."""

from torch import Tensor

from tapgate.kernels.attention import decode as attention_decode
from tapgate.kernels.attention.rope_and_cache import AttentionLayer
from tapgate.kernels.deltanet import decode as delta_decode
from tapgate.kernels.deltanet.common import DeltaLayer
from tapgate.kernels.formats.packed import Packed
from tapgate.kernels.linear import gemv as matvec
from tapgate.kernels.linear.operand import Operand
from tapgate.kernels.moe import down as experts_down
from tapgate.kernels.moe import gate_up as experts_up
from tapgate.kernels.pointwise import deferred_norm as stream
from tapgate.kernels.pointwise.deferred_norm import Normed
from tapgate.model.engine.layers import Experts, Stack
from tapgate.model.engine.passes import Norm, Pass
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
        stream.enter(self.s.stream, norm.gain, self._start(norm))

    def project(self, stack: Stack, out: Tensor, tapped: bool) -> None:
        matvec.project(stack, self._normed, out, self._pending.out if tapped else None)

    def operand(self, columns: int) -> Operand:
        return Operand(shaped(self.s.buffers["operand"], self.s.count, columns), self.s.buffers["operand_scales"])

    def into_stream(self, matrix: Packed, out: Tensor, residual: Tensor | None, stream: Tensor, norm: Norm) -> None:
        matvec.project_into_stream(
            matrix, self.s.buffers["operand"], out, residual, stream, norm.gain, self._start(norm)
        )

    def delta(self, layer: DeltaLayer) -> None:
        delta_decode.delta_decode(layer, self.batch, self.s.delta, self.s.buffers["operand"])

    def attend(self, layer: AttentionLayer) -> None:
        sums, stats, operand = (self.s.buffers[name] for name in ("split_sums", "split_stats", "operand"))
        attention_decode.attention_decode(layer, self.batch, self.s.attention, sums, stats, operand)

    def experts(self, routed: Experts, shared_down: Packed, after: Norm) -> None:
        s = self.s
        experts_up.experts_up(routed.gate, routed.up, routed.down, self._normed, s.routing, s.routed, s.ffn)
        experts_down.experts_down(
            routed.down, shared_down, s.routing, s.routed, s.ffn, s.routed_sum, s.ffn_out, s.middle, s.stream,
            after.gain, self._start(after),
        )  # fmt: skip

    def head(self, head: Packed, logits: Tensor) -> Tensor:
        self.project((head,), logits[: self.s.count], tapped=True)
        return logits[: self.s.count]
