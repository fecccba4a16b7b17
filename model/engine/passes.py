"""One pass of rows through blocks. The wiring is here once; decode and prefill supply the kernels."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from tapgate.kernels.attention import rope_and_cache as attention_inputs
from tapgate.kernels.attention.rope_and_cache import AttentionLayer
from tapgate.kernels.batch import Batch
from tapgate.kernels.deltanet.common import DeltaLayer
from tapgate.kernels.formats.packed import Packed
from tapgate.kernels.linear.operand import Operand
from tapgate.kernels.pointwise import norms as rowwise
from tapgate.model.engine.layers import Block, Experts, Stack, rows_from
from tapgate.model.engine.scratch import Scratch
from tapgate.model.spec import Spec
from tapgate.model.taps import points as taps
from tapgate.model.taps.points import Probe


@dataclass(frozen=True)
class Norm:
    """The norm that reads the stream next, and where its result goes."""

    gain: Tensor
    out: Tensor


class Pass(ABC):
    """Whatever writes the stream also applies, or starts, the norm that reads it next."""

    def __init__(self, spec: Spec, scratch: Scratch, batch: Batch, probe: Probe) -> None:
        self.spec, self.s, self.batch, self.probe = spec, scratch, batch, probe

    def first_norm(self, block: Block) -> Norm:
        return Norm(block.mixer_gain, self.s.mixer_normed)

    def block(self, block: Block, after: Norm) -> None:
        """`s.stream` holds the block's input before, and its output after."""
        s, tapped = self.s, self.probe.wants(block.index)
        self.project(block.mixer_in, s.projected, tapped)
        if isinstance(block.mixer, DeltaLayer):
            self.delta(block.mixer)
        else:
            attention_inputs.attention_inputs(block.mixer, self.batch, s.attention)
            self.attend(block.mixer)
        self.into_stream(block.mixer_out, s.mixer_out, s.stream, s.middle, Norm(block.ffn_gain, s.ffn_normed))
        if tapped:
            self.probe.record(block.index, taps.mixer_taps(self.spec, s, isinstance(block.mixer, DeltaLayer)))
        self.project(block.ffn_in, s.ffn_in, tapped)
        if block.experts:
            self.experts(block.experts, block.ffn_out, after)
        else:
            rowwise.swiglu(s.ffn.gate, s.ffn.up, s.ffn.swiglu, self.operand(self.spec.ffn_width))
            self.into_stream(block.ffn_out, s.ffn_out, s.middle, s.stream, after)
        if tapped:
            self.probe.record(block.index, taps.ffn_taps(self.spec, s))

    def store(self, block: Block) -> None:
        """Only what an attention block leaves in its cache."""
        assert isinstance(block.mixer, AttentionLayer)
        rows, tapped = self.s.attention, self.probe.wants(block.index)
        self.project(rows_from(block.mixer_in, rows.q_and_gate.shape[1]), rows.k_and_v, tapped)
        attention_inputs.attention_inputs(block.mixer, self.batch, rows, store_only=True)
        if tapped:
            self.probe.record(block.index, taps.cache_taps(self.s))

    @abstractmethod
    def enter(self, norm: Norm) -> None:
        """Norm a stream that no matmul wrote."""

    @abstractmethod
    def project(self, stack: Stack, out: Tensor, tapped: bool) -> None:
        """out = the normed stream times the stack. If `tapped`, the norm's result must be written out."""

    @abstractmethod
    def operand(self, columns: int) -> Operand:
        """Where a kernel leaves the input of `into_stream`."""

    @abstractmethod
    def into_stream(self, matrix: Packed, out: Tensor, residual: Tensor | None, stream: Tensor, norm: Norm) -> None:
        """out = the operand times the matrix; stream = residual + out. With no residual, `out` is the stream."""

    @abstractmethod
    def delta(self, layer: DeltaLayer) -> None:
        """From the projections to the operand."""

    @abstractmethod
    def attend(self, layer: AttentionLayer) -> None:
        """From the queries and the cache to the operand."""

    @abstractmethod
    def experts(self, routed: Experts, shared_down: Packed, after: Norm) -> None:
        """From the router's logits to the block's output."""

    @abstractmethod
    def head(self, head: Packed, logits: Tensor) -> Tensor:
        """Write the last norm out, and return the rows of `logits` that were computed."""
