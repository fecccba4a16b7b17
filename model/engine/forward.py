"""The forward pass of the trunk and of the draft. The wiring is here once; a `Pass` supplies the kernels.

Every result goes into a fixed buffer of `p.s`, where a probe may copy it as a tap. Whatever writes the residual stream
also applies, or starts, the norm that reads it next, so each step is told that norm.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from tapgate.kernels.attention.rope_and_cache import AttentionLayer, attention_inputs
from tapgate.kernels.batch import Batch, previous_rows
from tapgate.kernels.deltanet.common import DeltaLayer
from tapgate.kernels.formats.packed import Packed
from tapgate.kernels.linear.embed import embed
from tapgate.kernels.linear.operand import Operand
from tapgate.kernels.pointwise.gating import swiglu
from tapgate.kernels.pointwise.norms import norm_pair
from tapgate.model.engine.layers import Block, Draft, EmbedAndHead, Experts, Stack, slice_stack
from tapgate.model.engine.scratch import Scratch
from tapgate.model.spec import Spec
from tapgate.model.taps.points import Probe, cache_taps, ffn_taps, mixer_taps


@dataclass(frozen=True)
class Norm:
    """The norm that reads the stream next, and where its result goes."""

    gain: Tensor
    out: Tensor


def run_trunk(p: "Pass", ends: EmbedAndHead, blocks: Sequence[Block], tokens: Tensor) -> Tensor:
    """Returns the logits, and leaves the rows after the final norm in the `hidden` buffer."""
    s, probe = p.s, p.probe
    hidden = s.buffers["hidden"][: s.count]
    norms = [*(Norm(block.mixer_gain, s.mixer_normed) for block in blocks), Norm(ends.gain, hidden)]
    embed(ends.embedding, tokens, s.stream)
    probe.record(None, {"model.input_embed": s.stream})
    for index, norm in enumerate(norms):
        replacement = probe.replacement(index)
        if replacement is not None:
            s.stream.copy_(replacement)
        if index == 0 or replacement is not None:
            p.enter(norm)
        if index < len(blocks):
            run_block(p, blocks[index], after=norms[index + 1])
    logits = p.head(ends.head, s.buffers["logits"])
    probe.record(None, {"h_nextn": hidden, "result_output": logits})
    return logits


def run_block(p: "Pass", block: Block, after: Norm) -> None:
    """`s.stream` holds the block's input before, and its output after."""
    s, tapped = p.s, p.probe.wants(block.index)
    if isinstance(block.mixer, DeltaLayer):
        p.delta(block.mixer_in, block.mixer, tapped)
    else:
        p.project(block.mixer_in, s.projected, tapped)
        attention_inputs(block.mixer, p.batch, s.attention)
        p.attend(block.mixer)
    p.into_stream(block.mixer_out, s.mixer_out, s.stream, s.middle, Norm(block.ffn_gain, s.ffn_normed))
    if tapped:
        p.probe.record(block.index, mixer_taps(p.spec, s, isinstance(block.mixer, DeltaLayer)))

    p.project(block.ffn_in, s.ffn_in, tapped)
    if block.experts:
        p.experts(block.experts, block.ffn_out, after)
    else:
        swiglu(s.ffn.gate, s.ffn.up, s.ffn.swiglu, p.operand(p.spec.ffn_width), tapped)
        p.into_stream(block.ffn_out, s.ffn_out, s.middle, s.stream, after)
    if tapped:
        p.probe.record(block.index, ffn_taps(p.spec, s))


def trunk_feed(p: "Pass") -> Tensor:
    """The draft's input at position n: the trunk's hidden row n - 1, after the final norm, or zeros at position 0."""
    previous_rows(p.s.buffers["hidden"], p.s.buffers["carry"], p.batch, p.s.middle)
    return p.s.middle


def chained_feed(p: "Pass") -> Tensor:
    """The input of a chained draft step: the draft's own last output, after its norm."""
    return p.s.buffers["draft.hidden"][: p.s.count]


def run_draft(p: "Pass", draft: Draft, tokens: Tensor, fed: Tensor, fill_kv: bool) -> Tensor | None:
    """Returns the logits. With `fill_kv` it stops once the KV cache is written, and has none."""
    s, width, block = p.s, p.spec.width, draft.block
    concat, hidden = s.buffers["draft.concat"][: s.count], s.buffers["draft.hidden"][: s.count]
    embed(draft.ends.embedding, tokens, s.mixer_out)
    norm_pair(s.mixer_out, draft.embedding_gain, fed, draft.hidden_gain, p.spec.eps, concat, p.operand(2 * width))
    p.into_stream(draft.fuse, s.stream, None, s.stream, Norm(block.mixer_gain, s.mixer_normed))
    if p.probe.wants(block.index):
        inputs = {"mtp_tok_embd": s.mixer_out, "mtp_h_input": fed}
        normed = {"mtp_enorm": concat[:, :width], "mtp_hnorm": concat[:, width:], "mtp_concat": concat}
        p.probe.record(block.index, {**inputs, **normed, "mtp_eh_proj": s.stream})
    if fill_kv:
        write_kv(p, block)
        return None
    run_block(p, block, after=Norm(draft.ends.gain, hidden))
    logits = p.head(draft.ends.head, s.buffers["draft.logits"])
    p.probe.record(None, {"draft.h_nextn": hidden, "draft.result_output": logits})
    return logits


def write_kv(p: "Pass", block: Block) -> None:
    """Only what an attention block leaves in its cache."""
    assert isinstance(block.mixer, AttentionLayer)
    rows, tapped = p.s.attention, p.probe.wants(block.index)
    p.project(slice_stack(block.mixer_in, rows.q_and_gate.shape[1]), rows.k_and_v, tapped)
    attention_inputs(block.mixer, p.batch, rows, fill_kv=True)
    if tapped:
        p.probe.record(block.index, cache_taps(p.s))


class Pass(ABC):
    """A batch of rows, their buffers, and the kernels that differ between decode and prefill."""

    def __init__(self, spec: Spec, scratch: Scratch, batch: Batch, probe: Probe) -> None:
        self.spec, self.s, self.batch, self.probe = spec, scratch, batch, probe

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
    def delta(self, stack: Stack, layer: DeltaLayer, tapped: bool) -> None:
        """From the normed stream, through the stack's projections, to the operand."""

    @abstractmethod
    def attend(self, layer: AttentionLayer) -> None:
        """From the queries and the cache to the operand."""

    @abstractmethod
    def experts(self, routed: Experts, shared_down: Packed, after: Norm) -> None:
        """From the router's logits to the block's output."""

    @abstractmethod
    def head(self, head: Packed, logits: Tensor) -> Tensor:
        """Write the last norm out, and return the rows of `logits` that were computed."""
