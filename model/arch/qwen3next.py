"""Qwen3-Next and Qwen3-Coder-Next: qwen35moe's maths, with grouped value heads and fused projections."""

from dataclasses import replace

from tapgate.model.arch import hyperparameters, qwen35
from tapgate.model.arch.architecture import Origin, Rows, rows_of, split_name
from tapgate.model.arch.keys import Keys
from tapgate.model.spec import Spec

# GGUF's name for each fused projection, and a checkpoint's. Only older GGUF files have ssm_in.
_SAVED_AS = {"ssm_in": "in_proj_qkvz", "ssm_ba": "in_proj_ba"}


def read_spec(keys: Keys) -> Spec:
    return qwen35.read_spec(keys, hyperparameters.moe_ffn, grouped_value_heads=True)


def interleaved(spec: Spec) -> dict[str, dict[str, Rows]]:
    """Both projections go key head by key head: its q, k, v and z, or its beta and alpha."""
    dim, ratio, groups = spec.delta_dim, spec.value_heads // spec.key_heads, spec.key_heads
    qkvz, ba = (dim, dim, ratio * dim, ratio * dim), (ratio, ratio)
    return {
        "ssm_in": {"attn_qkv": rows_of(qkvz, (0, 1, 2), groups), "attn_gate": rows_of(qkvz, (3,), groups)},
        "ssm_ba": {"ssm_beta": rows_of(ba, (0,), groups), "ssm_alpha": rows_of(ba, (1,), groups)},
    }


def origin(name: str, spec: Spec) -> Origin:
    layer, role = split_name(name)
    for fused, parts in interleaved(spec).items():
        if role in parts:
            return Origin(f"model.layers.{layer}.linear_attn.{_SAVED_AS[fused]}.weight", rows=parts[role])
    return replace(qwen35.origin(name, spec), value_heads=None)


ARCHITECTURE = replace(
    qwen35.MOE,
    name="qwen3next",
    model_types=("qwen3_next",),
    read_spec=read_spec,
    origin=origin,
    interleaved=interleaved,
    pre_tokenizer="qwen2",
    has_rope_sections=False,
)
