"""The trunk, from tokens to logits."""

from collections.abc import Sequence

from torch import Tensor

from tapgate.kernels.linear import embed
from tapgate.model.engine.layers import Block, EmbedAndHead
from tapgate.model.engine.passes import Norm, Pass


def run_trunk(p: Pass, ends: EmbedAndHead, blocks: Sequence[Block], tokens: Tensor) -> Tensor:
    """Returns the logits, and leaves the rows after the final norm in the `hidden` buffer."""
    s, probe = p.s, p.probe
    hidden = s.buffers["hidden"][: s.count]
    norms = [*(p.first_norm(block) for block in blocks), Norm(ends.gain, hidden)]
    embed.embed(ends.embedding, tokens, s.stream)
    probe.record(None, {"model.input_embed": s.stream})
    for index, norm in enumerate(norms):
        replacement = probe.replacement(index)
        if replacement is not None:
            s.stream.copy_(replacement)
        if index == 0 or replacement is not None:
            p.enter(norm)
        if index < len(blocks):
            p.block(blocks[index], after=norms[index + 1])
    logits = p.head(ends.head, s.buffers["logits"])
    probe.record(None, {"h_nextn": hidden, "result_output": logits})
    return logits
