"""Converter faults that a failing tensor can be matched against."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from tapgate.gates.weights.sources import Source

# Checkpoint tensors of one shape, which a wrong name map would exchange without an error.
_LOOKALIKES = (
    ("pre_fc_norm_embedding", "pre_fc_norm_hidden"),
    ("input_layernorm", "post_attention_layernorm"),
    ("in_proj_a", "in_proj_b"),
    ("gate_proj", "up_proj"),
    ("k_proj", "v_proj"),
    ("q_norm", "k_norm"),
    ("mtp.norm", "model.norm"),
    ("lm_head", "model.embed_tokens"),
)


def _lookalikes(source: Source) -> Iterator[Source]:
    for pair in _LOOKALIKES:
        for ours, other in (pair, pair[::-1]):
            if ours in source.names[0]:
                yield replace(source, names=tuple(name.replace(ours, other) for name in source.names))


def faulty_sources(source: Source) -> Iterator[tuple[str, Source]]:
    """What a converter with each known fault would write in place of `source`."""
    if source.plus:
        yield "norm gains lack their +1", replace(source, plus=0.0)
        yield "+1 added to norm gains twice", replace(source, plus=2.0)
    elif source.names[0].endswith("norm.weight"):
        yield "+1 added to ssm_norm, which has none", replace(source, plus=1.0)
    if source.negative_exp:
        yield "A_log stored without -exp", replace(source, negative_exp=False)
    if source.rows is not None or source.columns is not None:
        yield "value heads left grouped, not tiled", replace(source, rows=None, columns=None)
    if source.half is not None:
        yield "experts' gate and up exchanged", replace(source, half=1 - source.half)
    if source.names == ("mtp.fc.weight",):
        width = source.shape[0]
        yield "embedding and hidden halves exchanged", replace(source, columns=torch.arange(2 * width).roll(width))
    for other in _lookalikes(source):
        yield f"taken from {other.label}", other
    yield "rounded to BF16 on the way", replace(source, through=torch.bfloat16)
    yield "rounded to F16 on the way", replace(source, through=torch.float16)
