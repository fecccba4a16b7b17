"""The draft: what it is fed, and its full and store-only walks.

The row at position p takes token p and the trunk's hidden row p - 1, after the final norm; position 0 takes zeros.
A chained step takes the draft's own normed output instead.
"""

from torch import Tensor

from tapgate.kernels import batch as slots
from tapgate.kernels.linear import embed
from tapgate.kernels.pointwise import norms as rowwise
from tapgate.model.engine.layers import Draft
from tapgate.model.engine.passes import Norm, Pass


def trunk_feed(p: Pass) -> Tensor:
    """For each row, the trunk's hidden row one position back."""
    buffers = p.s.buffers
    slots.previous_rows(buffers["hidden"], buffers["carry"], p.batch, p.s.middle)
    return p.s.middle


def chained_feed(p: Pass) -> Tensor:
    """The draft's own last output."""
    return p.s.buffers["draft.hidden"][: p.s.count]


def run_draft(p: Pass, draft: Draft, tokens: Tensor, fed: Tensor, store_only: bool) -> Tensor | None:
    """Returns the logits. A store-only walk stops once the cache is written, and has none."""
    s, width, block = p.s, p.spec.width, draft.block
    concat, hidden = s.buffers["draft.concat"][: s.count], s.buffers["draft.hidden"][: s.count]
    embed.embed(draft.ends.embedding, tokens, s.mixer_out)
    rowwise.norm_pair(
        s.mixer_out, draft.embedding_gain, fed, draft.hidden_gain, p.spec.eps, concat, p.operand(2 * width)
    )
    p.into_stream(draft.fuse, s.stream, None, s.stream, p.first_norm(block))
    if p.probe.wants(block.index):
        inputs = {"mtp_tok_embd": s.mixer_out, "mtp_h_input": fed}
        normed = {"mtp_enorm": concat[:, :width], "mtp_hnorm": concat[:, width:], "mtp_concat": concat}
        p.probe.record(block.index, {**inputs, **normed, "mtp_eh_proj": s.stream})
    if store_only:
        p.store(block)
        return None
    p.block(block, after=Norm(draft.ends.gain, hidden))
    logits = p.head(draft.ends.head, s.buffers["draft.logits"])
    p.probe.record(None, {"draft.h_nextn": hidden, "draft.result_output": logits})
    return logits
