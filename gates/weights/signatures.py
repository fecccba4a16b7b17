"""Converter faults that a failing tensor can be matched against."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from tapgate.model.arch.architecture import split_name
from tapgate.model.files.hf.sources import Source

# Checkpoint tensors of one shape, which a wrong name map would exchange without an error.
_LOOKALIKES = (
    ("pre_fc_norm_embedding", "pre_fc_norm_hidden"),
    ("input_layernorm", "post_attention_layernorm"),
    ("in_proj_a", "in_proj_b"),
    ("gate_proj", "up_proj"),
    ("k_proj", "v_proj"),
    ("q_norm", "k_norm"),
    ("q_layernorm", "k_layernorm"),
    ("norm_key", "norm_query"),
    ("attn_hyper_connection", "mlp_hyper_connection"),
    ("mtp.hyper_connection_mixer", "model.hyper_connection_mixer"),
    ("mtp.norm", "model.norm"),
    ("lm_head", "model.embed_tokens"),
)


class Conversion(NamedTuple):
    """What a converter reads, and what else it does to those rows."""

    source: Source
    spoil: Callable[[Tensor], Tensor] = lambda rows: rows


def _lookalikes(source: Source) -> Iterator[Source]:
    for pair in _LOOKALIKES:
        for ours, other in (pair, pair[::-1]):
            if ours in source.names[0]:
                yield replace(source, names=tuple(name.replace(ours, other) for name in source.names))


def _wrong_sources(role: str, source: Source) -> Iterator[tuple[str, Source]]:
    if role == "ssm_norm":
        yield "+1 added to ssm_norm, which has none", replace(source, plus=1.0)
    elif "norm" in role:
        yield "norm gains lack their +1", replace(source, plus=source.plus - 1)
        yield "+1 added to norm gains twice", replace(source, plus=source.plus + 1)
    if source.negative_exp:
        yield "A_log stored without -exp", replace(source, negative_exp=False)
    if source.rows or source.columns:
        yield "value heads left grouped, not tiled", replace(source, rows=None, columns=None)
    if source.half is not None:
        yield "experts' gate and up exchanged", replace(source, half=1 - source.half)
    if (picked := source.picked) and len(picked.runs) > 1:
        start = picked.height - source.shape[0] if picked.runs[0].start else 0
        cut = replace(picked, runs=(range(start, start + source.shape[0]),))
        yield "fused projection cut in two, not key head by key head", replace(source, picked=cut)
    if source.join == "rows":
        yield "shards joined in the order of their names, 10 before 2", replace(source, names=(*sorted(source.names),))
    for other in _lookalikes(source):
        yield f"taken from {other.label}", other


def faulty_conversions(name: str, source: Source) -> Iterator[tuple[str, Conversion]]:
    """How a converter with each known fault would make the tensor `name`, whose right source is `source`."""
    role = split_name(name)[1]
    for fault, wrong in _wrong_sources(role, source):
        yield fault, Conversion(wrong)
    if role == "nextn.eh_proj":
        yield "embedding and hidden halves exchanged", Conversion(source, lambda rows: rows.roll(source.shape[0], 1))
    yield "rounded to BF16 on the way", Conversion(source, lambda rows: rows.bfloat16().float())
    yield "rounded to F16 on the way", Conversion(source, lambda rows: rows.half().float())
