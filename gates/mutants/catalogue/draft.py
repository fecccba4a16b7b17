"""Faults of the draft that have shipped in other engines. None of them changes the text that comes out."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tapgate.gates.mutants.catalogue.known import known_fault
from tapgate.gates.mutants.gate_parts import CHAIN, PROMPT
from tapgate.gates.mutants.inject import Original, corrupt_weights, together, wrap_method
from tapgate.model.engine import forward, rope
from tapgate.model.engine.engine import Engine
from tapgate.model.engine.forward import Pass
from tapgate.model.taps.stepper import CopyingProbe


def _feed_before_the_norm(original: Original, p: Pass) -> Tensor:
    """The stream still holds the last layer's output."""
    hidden = p.s.buffers["hidden"][: p.s.count]
    normed = hidden.clone()
    hidden.copy_(p.s.stream)
    fed: Tensor = original(p)
    hidden.copy_(normed)
    return fed


def _leave_the_output_unnormed(original: Original, engine: Engine, *args: Any, **options: Any) -> Tensor:
    logits: Tensor = original(engine, *args, **options)
    rows = engine.chain.count
    engine.buffers["draft.hidden"][:rows].copy_(engine.buffers["stream"][:rows])
    return logits


def _hidden_first(
    original: Original, embedding: Tensor, gain: Tensor, hidden: Tensor, hidden_gain: Tensor, *rest: Any
) -> None:
    original(hidden, hidden_gain, embedding, gain, *rest)


def _tap_the_halves_where_they_are(
    original: Original, probe: CopyingProbe, layer: int | None, nodes: Mapping[str, Tensor]
) -> None:
    other = {"mtp_enorm": "mtp_hnorm", "mtp_hnorm": "mtp_enorm"}
    original(probe, layer, {other.get(node, node): values for node, values in nodes.items()})


def _take_one(raw: np.ndarray) -> np.ndarray:
    return (raw.view(np.float32) - 1).view(np.uint8)


def _unscale_the_draft(original: Original, engine: Engine, *args: Any) -> None:
    original(engine, *args)
    assert engine.draft is not None
    spec, block = replace(engine.spec, yarn=None), engine.draft.block
    cycles = torch.tensor(rope.inv_freq_cycles(spec), dtype=torch.float64, device=engine.device.name)
    unscaled: dict[str, Any] = {"inv_freq_cycles": cycles, "magnitude": rope.magnitude(spec)}
    engine.draft = replace(engine.draft, block=replace(block, mixer=replace(block.mixer, **unscaled)))


def _lose_the_prompt(original: Original, engine: Engine, *args: Any, prefill: bool = False, **options: Any) -> Any:
    logits = original(engine, *args, prefill=prefill, **options)
    if prefill:
        for cache in (engine.caches.keys, engine.caches.values):
            cache[engine.spec.layers].zero_()
    return logits


def _predict_the_last_token(
    original: Original, engine: Engine, *args: Any, prefill: bool = False, **options: Any
) -> Any:
    if prefill:
        engine.rows.tokens[engine.rows.count - 1] = engine.buffers["logits"][0].argmax()
    return original(engine, *args, prefill=prefill, **options)


_DRAFT_GAINS = (
    "enorm",
    "hnorm",
    "shared_head_norm",
    "4.attn_norm",
    "4.post_attention_norm",
    "4.attn_q_norm",
    "4.attn_k_norm",
)

MUTANTS = (
    known_fault(
        "draft_fed_before_the_final_norm", "mtp_hnorm-4",
        wrap_method(forward, "trunk_feed", _feed_before_the_norm),
        PROMPT, "ggml-org/llama.cpp#24025",
    ),
    known_fault(
        "chain_fed_unnormed_output", "mtp_hnorm-4",
        wrap_method(Engine, "propose", _leave_the_output_unnormed),
        CHAIN, "ikawrakow/ik_llama.cpp#1815", step=7,
    ),
    known_fault(
        "hidden_before_embedding", "mtp_concat-4",
        together(
            wrap_method(forward, "norm_pair", _hidden_first),
            wrap_method(CopyingProbe, "record", _tap_the_halves_where_they_are),
        ),
        PROMPT, "ml-explore/mlx-lm#1469",
    ),
    known_fault(
        "draft_gains_lack_their_one", "mtp_enorm-4",
        corrupt_weights(_take_one, *(f".{gain}.weight" for gain in _DRAFT_GAINS)),
        PROMPT, "waybarrios/vllm-mlx#400",
    ),
    known_fault(
        "rope_scaling_in_the_trunk_only", "mtp_Qcur-4",
        wrap_method(Engine, "__init__", _unscale_the_draft),
        PROMPT, "kekzl/imp#913", model="YaRN",
    ),
    known_fault(
        "draft_shared_expert_never_loaded", "mtp_ffn_shexp-4",
        corrupt_weights(np.zeros_like, ".4.ffn_down_shexp.weight"),
        PROMPT, "sgl-project/sglang#35719",
        equivalent="only its down matrix is left as zeros; gate and up have taps of their own, and would fail sooner",
    ),
    known_fault(
        "draft_never_sees_the_prompt", "mtp_attn_pregate-4",
        wrap_method(Engine, "draft_forward", _lose_the_prompt),
        PROMPT, "jundot/omlx#2402",
        equivalent="the prompt's rows are left as zeros; a skipped draft forward would fail sooner, as a missing tap",
    ),
    known_fault(
        "last_draft_row_takes_a_prediction", "mtp_tok_embd-4",
        wrap_method(Engine, "draft_forward", _predict_the_last_token),
        PROMPT, "sgl-project/sglang#28254",
    ),
)  # fmt: skip
