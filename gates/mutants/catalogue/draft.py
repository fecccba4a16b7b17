"""Faults of the draft that have shipped in other engines. None of them changes the text that comes out."""

import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tapgate.gates.mutants import tap_trials as trials
from tapgate.gates.mutants.inject import Original, loading_rows, together
from tapgate.gates.mutants.mutant import Mutant, wrapping
from tapgate.model.engine import draft, rope
from tapgate.model.engine.engine import Engine
from tapgate.model.engine.passes import Pass
from tapgate.model.taps.stepper import Recording


def _feed_before_the_norm(original: Original, p: Pass) -> Tensor:
    """The stream still holds the last layer's output."""
    hidden = p.s.buffers["hidden"][: p.s.count]
    normed = hidden.clone()
    hidden.copy_(p.s.stream)
    fed: Tensor = original(p)
    hidden.copy_(normed)
    return fed


def _hidden_first(
    original: Original, embedding: Tensor, gain: Tensor, hidden: Tensor, hidden_gain: Tensor, *rest: Any
) -> None:
    original(hidden, hidden_gain, embedding, gain, *rest)


def _tap_the_halves_where_they_are(
    original: Original, recording: Recording, layer: int | None, nodes: Mapping[str, Tensor]
) -> None:
    other = {"mtp_enorm": "mtp_hnorm", "mtp_hnorm": "mtp_enorm"}
    original(recording, layer, {other.get(node, node): values for node, values in nodes.items()})


def _take_one(raw: np.ndarray) -> np.ndarray:
    return (raw.view(np.float32) - 1).view(np.uint8)


def _unscale_the_draft(original: Original, engine: Engine, *args: Any) -> None:
    original(engine, *args)
    assert engine.draft is not None
    spec, block = replace(engine.spec, yarn=None), engine.draft.block
    turns = torch.tensor(rope.turns(spec), dtype=torch.float64, device=engine.device.name)
    unscaled: dict[str, Any] = {"turns": turns, "magnitude": rope.magnitude(spec)}
    engine.draft = replace(engine.draft, block=replace(block, mixer=replace(block.mixer, **unscaled)))


def _skip_the_prompt(original: Original, engine: Engine, *args: Any, prefill: bool = False, **options: Any) -> Any:
    return None if prefill else original(engine, *args, **options)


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
    Mutant(
        "draft_fed_before_the_final_norm", "draft fed the hidden row before the final norm",
        "mtp_hnorm-4", wrapping(draft, "trunk_feed", _feed_before_the_norm), trials.DRAFT, "ggml-org/llama.cpp#24025",
    ),
    Mutant(
        "chain_fed_unnormed_output", "chained step fed the draft's un-normed output",
        "mtp_hnorm-4", wrapping(draft, "chained_feed", lambda _, p: p.s.stream.clone()), trials.CHAIN,
        "ikawrakow/ik_llama.cpp#1815", step=3,
    ),
    Mutant(
        "hidden_before_embedding", "hidden and embedding concatenated in the wrong order",
        "mtp_concat-4",
        together(
            wrapping(pkgutil.resolve_name("tapgate.kernels.pointwise.norms"), "norm_pair", _hidden_first),
            wrapping(Recording, "record", _tap_the_halves_where_they_are),
        ),
        trials.DRAFT, "ml-explore/mlx-lm#1469",
    ),
    Mutant(
        "draft_gains_lack_their_one", "draft norm gains lack their +1",
        "mtp_enorm-4", loading_rows(_take_one, *(f".{gain}.weight" for gain in _DRAFT_GAINS)), trials.DRAFT,
        "waybarrios/vllm-mlx#400",
    ),
    Mutant(
        "rope_scaling_in_the_trunk_only", "RoPE scaling applied to the trunk only",
        "mtp_Qcur-4", wrapping(Engine, "__init__", _unscale_the_draft), trials.DRAFT, "kekzl/imp#913", model="YaRN",
    ),
    Mutant(
        "draft_shared_expert_never_loaded", "draft's shared expert never loaded",
        "mtp_ffn_shexp-4", loading_rows(np.zeros_like, ".4.ffn_down_shexp.weight"), trials.DRAFT,
        "sgl-project/sglang#35719",
        equivalent="only its down matrix is left as zeros; gate and up have taps of their own, and would fail sooner",
    ),
    Mutant(
        "draft_never_sees_the_prompt", "draft cache never sees the prompt",
        "mtp_attn_pregate-4", wrapping(Engine, "walk", _skip_the_prompt), trials.PROMPT_THEN_PROPOSAL,
        "jundot/omlx#2402",
    ),
    Mutant(
        "last_draft_row_takes_a_prediction", "a chunk's last draft row takes a predicted token, not the known one",
        "mtp_tok_embd-4", wrapping(Engine, "walk", _predict_the_last_token), trials.WALKED_CHUNK,
        "sgl-project/sglang#28254",
    ),
)  # fmt: skip
