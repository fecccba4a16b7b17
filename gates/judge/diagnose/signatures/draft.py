"""Faults in the draft's feed, weights and cache."""

from dataclasses import replace

import torch

from tapgate.gates.judge.diagnose.signatures.fault import (
    NORMS,
    ROPES,
    Fault,
    gains_plus,
    instead,
    rewired,
    rope_of,
    then,
)
from tapgate.gates.oracle.error.estimate import Estimate
from tapgate.gates.oracle.graph.history import Attention
from tapgate.gates.oracle.graph.nodes import Context
from tapgate.gates.oracle.graph.timeline import History, RowChunk, RowSpan

# The engine's token is unknown, so this one has no faulty op: it is told by where the failure lies.
WRONG_TOKEN = "last_draft_row_takes_a_prediction"


def _without_prompt(chunk: RowChunk) -> History:
    """The cache without the rows that no step wrote or, if there are none, without its first step's."""
    steps = [rows.chunk.step for rows in chunk.earlier]
    lost = None if None in steps or not steps or steps[0] == chunk.step else steps[0]
    return (*(rows for rows in chunk.earlier if rows.chunk.step != lost), RowSpan(chunk, 0, chunk.rows))


def _with_zeros_for_prompt(right: Attention, c: Context, q: Estimate, *cached: Estimate) -> Estimate:
    """The rows that `_without_prompt` drops are there, as zeros."""
    written = {rows.chunk for rows in _without_prompt(c.chunks[0])}
    chunks = [chunk for _, chunk in right.reach(c.chunks[0])]
    return right(
        c, q, *(x if chunk in written else x.map(torch.zeros_like) for x, chunk in zip(cached, chunks, strict=True))
    )


_NO_PROMPT = "draft_never_sees_the_prompt"
_NO_GAIN = "draft_gains_lack_their_one"

FAULTS = tuple(
    replace(fault, graph="draft")
    for fault in (
        Fault(
            "draft_fed_before_the_final_norm",
            ("mtp_h_input",),
            rewired(lambda spec: {"trunk": f"l_out-{spec.layers - 1}"}),
            possible=lambda spec: not spec.streams,  # with streams, that is the right feed
        ),
        Fault(
            "chain_fed_unnormed_output",
            ("mtp_h_input",),
            rewired(lambda spec: {"chain": f"mtp_post_ffn-{spec.layers}"}),
            possible=lambda spec: not spec.streams,
        ),
        Fault(
            "hidden_before_embedding",
            ("mtp_concat",),
            instead(lambda right, c, embedded, hidden: right(c, hidden, embedded)),
        ),
        Fault(_NO_GAIN, ("mtp_enorm", "mtp_hnorm"), gains_plus(-1), silences=True),
        Fault(_NO_GAIN, NORMS, gains_plus(-1), silences=True),
        Fault(
            "rope_scaling_in_the_trunk_only",
            ROPES,
            rope_of(lambda spec: replace(spec, yarn=None, rope_linear_factor=1.0)),
            possible=lambda spec: spec.yarn is not None or spec.rope_linear_factor != 1,
        ),
        Fault("draft_shared_expert_never_loaded", ("ffn_shexp",), then(torch.zeros_like)),
        Fault(_NO_PROMPT, ("attn_pregate",), rewired(lambda spec: {"cache": _without_prompt})),
        Fault(_NO_PROMPT, ("attn_pregate",), instead(_with_zeros_for_prompt)),
    )
)
