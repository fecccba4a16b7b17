"""The tensors that a model of given dimensions has, by canonical name. Shapes are rows first."""

from tapgate.model.spec import Spec

Shapes = dict[str, tuple[int, ...]]


def split_name(name: str) -> tuple[int | None, str]:
    """`blk.3.attn_q.weight` is `(3, "attn_q")`, and `output.weight` is `(None, "output")`."""
    stem = name.removesuffix(".weight").removesuffix(".bias")
    if not stem.startswith("blk."):
        return None, stem
    _, layer, role = stem.split(".", 2)
    return int(layer), role


def _delta(spec: Spec) -> Shapes:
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


def _attention(spec: Spec) -> Shapes:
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


def _ffn(spec: Spec) -> Shapes:
    if not spec.experts:
        return _swiglu("", spec.width, spec.ffn_width)
    return {
        "ffn_gate_inp.weight": (spec.experts, spec.width),
        **_swiglu("_exps", spec.width, spec.expert_width, spec.experts),
        "ffn_gate_inp_shexp.weight": (1, spec.width),
        **_swiglu("_shexp", spec.width, spec.ffn_width),
    }


def _block(spec: Spec, layer: int, mixer: Shapes) -> Shapes:
    parts = {"attn_norm.weight": (spec.width,), **mixer, "post_attention_norm.weight": (spec.width,), **_ffn(spec)}
    return {f"blk.{layer}.{part}": shape for part, shape in parts.items()}


def outer_shapes(spec: Spec) -> Shapes:
    """The embedding, the final norm and the head."""
    table = (spec.vocab, spec.width)
    return {"token_embd.weight": table, "output_norm.weight": (spec.width,), "output.weight": table}


def layer_shapes(spec: Spec) -> Shapes:
    """Every trunk layer."""
    shapes: Shapes = {}
    for layer, recurrent in enumerate(spec.recurrent):
        shapes |= _block(spec, layer, _delta(spec) if recurrent else _attention(spec))
    return shapes


def draft_shapes(spec: Spec) -> Shapes:
    """What a draft must have."""
    prefix = f"blk.{spec.layers}.nextn"
    return _block(spec, spec.layers, _attention(spec)) | {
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
