"""Faults of our own, one for each tap that no shipped fault reaches, so that every tap has been seen to fail."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np
from torch import Tensor

from tapgate.gates.mutants import tap_trials as trials
from tapgate.gates.mutants.inject import Original, loading, loading_rows, stray_value
from tapgate.gates.mutants.models import MODELS, two_layers, with_spec
from tapgate.gates.mutants.mutant import Mutant, Plant, wrapping
from tapgate.gates.oracle.qwen35 import tap_names
from tapgate.gates.taps.required import engine_taps
from tapgate.model.spec import Spec
from tapgate.model.taps.points import tap_name
from tapgate.model.taps.stepper import Recording
from tapgate.refsets.steps import Graph

STRAY_SHARE = 1e-3

# The weights that each op reads, in the trunk and the draft's block alike.
_MATRICES = {
    "linear_attn_qkv_mixed": "attn_qkv",
    "beta": "ssm_beta",
    "alpha": "ssm_alpha",
    "linear_attn_out": "ssm_out",
    "Qcur_full": "attn_q",
    "Kcur_proj": "attn_k",
    "Vcur": "attn_v",
    "attn_output": "attn_output",
    "attn_out": "attn_output",
    "ffn_moe_logits": "ffn_gate_inp",
    "ffn_moe_gate": "ffn_gate_exps",
    "ffn_moe_up": "ffn_up_exps",
    "ffn_moe_down": "ffn_down_exps",
    "ffn_gate": "ffn_gate_shexp",
    "ffn_up": "ffn_up_shexp",
    "ffn_shexp": "ffn_down_shexp",
    "eh_proj": "nextn.eh_proj",
}
_GAINS = {
    "attn_norm": "attn_norm",
    "attn_post_norm": "post_attention_norm",
    "Qcur_normed": "attn_q_norm",
    "Kcur_normed": "attn_k_norm",
}


def _repeat_the_last_but_one(raw: np.ndarray) -> np.ndarray:
    raw[..., -1, :] = raw[..., -2, :]
    return raw


def _round_to_eight_bits(raw: np.ndarray) -> np.ndarray:
    return ((raw.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.uint8)


def _wrong_expert(tap: str) -> Plant:
    def record(original: Original, recording: Recording, layer: int | None, nodes: Mapping[str, Tensor]) -> None:
        if "ffn_moe_topk" in nodes and tap_name(recording.spec, layer, "ffn_moe_topk") == tap:
            nodes["ffn_moe_topk"][-1, -1] = nodes["ffn_moe_probs"][-1].topk(recording.spec.experts_used + 1).indices[-1]
        original(recording, layer, nodes)

    return wrapping(Recording, "record", record)


def _fault_at(tap: str) -> tuple[str, str, Plant]:
    """A name's ending, a description and the plant."""
    stem, _, layer = tap.partition("-")
    op = stem.removeprefix("mtp_")
    if op in _MATRICES:
        plant = loading_rows(_repeat_the_last_but_one, f"blk.{layer}.{_MATRICES[op]}.weight")
        return "short_tile", "a matmul's last output repeats the one before it", plant
    if op in _GAINS:
        plant = loading_rows(_round_to_eight_bits, f"blk.{layer}.{_GAINS[op]}.weight")
        return "bf16_gain", "a norm's gain is rounded to bf16", plant
    if op == "attn_pregate":
        plant = loading(lambda model: with_spec(model, attention_scale=model.spec.rope_dims**-0.5))
        return "rotary_scale", "scores are scaled by the rotary width, not the head width", plant
    if op == "ffn_moe_topk":
        return "runner_up", "one row's last choice is the next best expert", _wrong_expert(tap)
    return "stray_value", f"one value of one row is off by {STRAY_SHARE:.1%}", stray_value(tap, STRAY_SHARE)


def op_of(tap: str, spec: Spec) -> tuple[str, str]:
    """A tap without its layer's number. Delta and attention layers give one name to two ops."""
    stem, _, layer = tap.partition("-")
    if layer == str(spec.layers):
        return "draft", stem
    return "delta" if stem == "attn_output" and spec.recurrent[int(layer)] else "trunk", stem


def mutants(others: Collection[Mutant]) -> Iterator[Mutant]:
    """A fault at the first tap of each op, unless one of the others is expected at that op."""
    spec, seen = two_layers().spec, {op_of(other.expected, MODELS[other.model]().spec) for other in others}
    graphs: tuple[Graph, ...] = ("trunk", "draft")
    for graph in graphs:
        given = engine_taps(spec, graph)
        for tap in tap_names(spec, graph):
            if tap in given and op_of(tap, spec) not in seen:
                seen.add(op_of(tap, spec))
                ending, fault, plant = _fault_at(tap)
                name = f"{tap.replace('-', '_').replace('.', '_')}_{ending}"
                trial = trials.DRAFT_ROW if graph == "draft" else trials.TRUNK_ROW
                if tap.startswith("attn_pregate"):  # one row has no scores to weigh
                    trial = trials.TRUNK
                yield Mutant(name, fault, tap, plant, trial, model="two layers")
