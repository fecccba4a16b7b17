"""Qwen3.5 and 3.6, dense and MoE: their keys, their tensors, and where a checkpoint keeps each."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from tapgate.model.arch import hyperparameters
from tapgate.model.arch.architecture import Architecture, Origin, Shapes, in_block, split_name
from tapgate.model.arch.keys import Keys
from tapgate.model.spec import Spec


def read_spec(keys: Keys, ffn: Callable[[Keys], dict[str, Any]], grouped_value_heads: bool = False) -> Spec:
    width, context = keys.count("embedding_length"), keys.count("context_length")
    attention = hyperparameters.attention(keys, width)
    return Spec(
        architecture=keys.architecture,
        width=width,
        vocab=keys.vocab,
        context=context,
        eps=keys.real("attention.layer_norm_rms_epsilon"),
        recurrent=hyperparameters.recurrent_layers(keys),
        has_draft=False,
        expert_scale=1.0,
        **attention,
        **hyperparameters.rope(keys, attention["head_dim"], context),
        **hyperparameters.delta(keys, grouped_value_heads),
        **ffn(keys),
    )


def delta_shapes(spec: Spec) -> Shapes:
    values = spec.value_heads * spec.delta_dim
    return {
        "attn_qkv.weight": (spec.conv_channels, spec.width),
        "attn_gate.weight": (values, spec.width),
        "ssm_alpha.weight": (spec.value_heads, spec.width),
        "ssm_beta.weight": (spec.value_heads, spec.width),
        "ssm_a": (spec.value_heads,),
        "ssm_dt.bias": (spec.value_heads,),
        "ssm_conv1d.weight": (spec.conv_channels, spec.conv_width),
        "ssm_norm.weight": (spec.delta_dim,),
        "ssm_out.weight": (spec.width, values),
    }


def attention_shapes(spec: Spec) -> Shapes:
    return {
        "attn_q.weight": (2 * spec.heads * spec.head_dim, spec.width),
        "attn_k.weight": (spec.kv_heads * spec.head_dim, spec.width),
        "attn_v.weight": (spec.kv_heads * spec.head_dim, spec.width),
        "attn_q_norm.weight": (spec.head_dim,),
        "attn_k_norm.weight": (spec.head_dim,),
        "attn_output.weight": (spec.width, spec.heads * spec.head_dim),
    }


def _swiglu(suffix: str, width: int, inner: int, *experts: int) -> Shapes:
    return {
        f"ffn_gate{suffix}.weight": (*experts, inner, width),
        f"ffn_up{suffix}.weight": (*experts, inner, width),
        f"ffn_down{suffix}.weight": (*experts, width, inner),
    }


def ffn_shapes(spec: Spec) -> Shapes:
    if not spec.experts:
        return _swiglu("", spec.width, spec.ffn_width)
    return {
        "ffn_gate_inp.weight": (spec.experts, spec.width),
        **_swiglu("_exps", spec.width, spec.expert_width, spec.experts),
        "ffn_gate_inp_shexp.weight": (1, spec.width),
        **_swiglu("_shexp", spec.width, spec.ffn_width),
    }


def _block(spec: Spec, layer: int, mixer: Shapes) -> Shapes:
    gains = (spec.width,)
    return in_block(layer, {"attn_norm.weight": gains, **mixer, "post_attention_norm.weight": gains} | ffn_shapes(spec))


def outer_shapes(spec: Spec) -> Shapes:
    """The embedding, the final norm and the head."""
    table = (spec.vocab, spec.width)
    return {"token_embd.weight": table, "output_norm.weight": (spec.width,), "output.weight": table}


def layer_shapes(spec: Spec) -> Shapes:
    """Every trunk layer."""
    shapes: Shapes = {}
    for layer, recurrent in enumerate(spec.recurrent):
        shapes |= _block(spec, layer, delta_shapes(spec) if recurrent else attention_shapes(spec))
    return shapes


def draft_shapes(spec: Spec) -> Shapes:
    """What a draft must have."""
    prefix = f"blk.{spec.layers}.nextn"
    return _block(spec, spec.layers, attention_shapes(spec)) | {
        f"{prefix}.eh_proj.weight": (spec.width, 2 * spec.width),
        f"{prefix}.enorm.weight": (spec.width,),
        f"{prefix}.hnorm.weight": (spec.width,),
    }


def draft_fallbacks(spec: Spec) -> dict[str, str]:
    """What a draft may have of its own, and the outer tensor that it uses otherwise."""
    prefix = f"blk.{spec.layers}.nextn"
    return {
        f"{prefix}.embed_tokens.weight": "token_embd.weight",
        f"{prefix}.shared_head_norm.weight": "output_norm.weight",
        f"{prefix}.shared_head_head.weight": "output.weight",
    }


_EMBEDDING, _HEAD, _NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
_OUTSIDE_LAYERS = {
    "token_embd": Origin(_EMBEDDING),
    "output_norm": Origin(_NORM, plus_one=True),
    "output": Origin(_HEAD, (_EMBEDDING,)),
    "nextn.eh_proj": Origin("mtp.fc.weight"),
    "nextn.enorm": Origin("mtp.pre_fc_norm_embedding.weight", plus_one=True),
    "nextn.hnorm": Origin("mtp.pre_fc_norm_hidden.weight", plus_one=True),
    "nextn.shared_head_norm": Origin("mtp.norm.weight", (_NORM,), plus_one=True),
    "nextn.embed_tokens": Origin("mtp.embed_tokens.weight", ("mtp.layers.0.embed_tokens.weight", _EMBEDDING)),
    "nextn.shared_head_head": Origin("mtp.lm_head.weight", ("mtp.layers.0.shared_head.head.weight", _HEAD, _EMBEDDING)),
}
_IN_LAYER = {
    "attn_norm": Origin("input_layernorm.weight", plus_one=True),
    "post_attention_norm": Origin("post_attention_layernorm.weight", plus_one=True),
    "attn_qkv": Origin("linear_attn.in_proj_qkv.weight", value_heads="rows"),
    "attn_gate": Origin("linear_attn.in_proj_z.weight", value_heads="rows"),
    "ssm_alpha": Origin("linear_attn.in_proj_a.weight", value_heads="rows", per_head=True),
    "ssm_beta": Origin("linear_attn.in_proj_b.weight", value_heads="rows", per_head=True),
    "ssm_a": Origin("linear_attn.A_log", negative_exp=True, value_heads="columns", per_head=True),
    "ssm_dt": Origin("linear_attn.dt_bias", value_heads="columns", per_head=True),
    "ssm_conv1d": Origin("linear_attn.conv1d.weight", value_heads="rows"),
    "ssm_norm": Origin("linear_attn.norm.weight"),
    "ssm_out": Origin("linear_attn.out_proj.weight", value_heads="columns"),
    "attn_q": Origin("self_attn.q_proj.weight"),
    "attn_k": Origin("self_attn.k_proj.weight"),
    "attn_v": Origin("self_attn.v_proj.weight"),
    "attn_q_norm": Origin("self_attn.q_norm.weight", plus_one=True),
    "attn_k_norm": Origin("self_attn.k_norm.weight", plus_one=True),
    "attn_output": Origin("self_attn.o_proj.weight"),
    "ffn_gate_inp": Origin("mlp.gate.weight"),
    "ffn_gate_inp_shexp": Origin("mlp.shared_expert_gate.weight"),
    **{f"ffn_{part}": Origin(f"mlp.{part}_proj.weight") for part in ("gate", "up", "down")},
    **{f"ffn_{part}_shexp": Origin(f"mlp.shared_expert.{part}_proj.weight") for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": Origin(f"mlp.experts.{part}_proj") for part in ("gate", "up", "down")},
}


def origin(name: str, spec: Spec) -> Origin:
    layer, role = split_name(name)
    if role in _OUTSIDE_LAYERS:
        return _OUTSIDE_LAYERS[role]
    return in_layer(_IN_LAYER[role], layer, spec)


def in_layer(origin: Origin, layer: int | None, spec: Spec) -> Origin:
    prefix = "mtp.layers.0" if layer == spec.layers else f"model.layers.{layer}"
    return replace(origin, name=f"{prefix}.{origin.name}")


MOE = Architecture(
    name="qwen35moe",
    model_types=("qwen3_5_moe", "qwen3_5_moe_text"),
    read_spec=partial(read_spec, ffn=hyperparameters.moe_ffn),
    outer_shapes=outer_shapes,
    layer_shapes=layer_shapes,
    draft_shapes=draft_shapes,
    draft_fallbacks=draft_fallbacks,
    origin=origin,
)
DENSE = replace(
    MOE,
    name="qwen35",
    model_types=("qwen3_5", "qwen3_5_text"),
    read_spec=partial(read_spec, ffn=hyperparameters.dense_ffn),
)
