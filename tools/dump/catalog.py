"""The taps that a set holds for each part of a model, and their shapes."""

from tapgate.model.spec import Spec

Shapes = dict[str, tuple[int, ...]]

ROWS = -1  # a shape's first axis, when it counts rows

# In the draft, these FFN taps take the prefix `mtp_`.
_DRAFT_FFN = ("ffn_moe_out", "ffn_shexp", "shared_expert_gate_sigmoid", "ffn_shexp_gated", "ffn_out")


def _flat(width: int, stems: str) -> Shapes:
    return dict.fromkeys(stems.split(), (ROWS, width))


def _delta(spec: Spec) -> Shapes:
    state, window = (spec.value_heads, spec.delta_dim, spec.delta_dim), (spec.conv_width - 1, spec.conv_channels)
    return {
        **_flat(spec.conv_channels, "linear_attn_qkv_mixed conv_output_raw conv_output_silu"),
        **_flat(spec.value_heads, "beta alpha beta_sigmoid a_softplus gate"),
        **_flat(spec.key_heads * spec.delta_dim, "q_conv_predelta k_conv_predelta"),
        **_flat(spec.value_heads * spec.delta_dim, "z attn_output final_output"),
        **_flat(spec.width, "linear_attn_out"),
        **{"state_predelta": state, "new_state": state, "conv_states": window, "conv_state_last": window},
    }


def _attention(spec: Spec) -> Shapes:
    return {
        **_flat(2 * spec.heads * spec.head_dim, "Qcur_full"),
        **_flat(spec.heads * spec.head_dim, "Qcur_normed Qcur attn_pregate attn_gated"),
        **_flat(spec.kv_heads * spec.head_dim, "Kcur_proj Kcur_normed Kcur Vcur"),
    }


def _ffn(spec: Spec) -> Shapes:
    dense = _flat(spec.ffn_width, "ffn_gate ffn_up ffn_swiglu") | _flat(spec.width, "ffn_out")
    if not spec.experts:
        return dense
    inner = (ROWS, spec.experts_used, spec.expert_width)
    return {
        **dense,
        **_flat(spec.experts, "ffn_moe_logits ffn_moe_probs"),
        **_flat(spec.experts_used, "ffn_moe_topk ffn_moe_weights_norm"),
        **{"ffn_moe_gate": inner, "ffn_moe_up": inner, "ffn_moe_swiglu": inner},
        "ffn_moe_down": (ROWS, spec.experts_used, spec.width),
        **_flat(spec.width, "ffn_moe_out ffn_shexp ffn_shexp_gated"),
        **_flat(1, "shared_expert_gate shared_expert_gate_sigmoid"),
    }


def layer_taps(spec: Spec, layer: int) -> Shapes:
    """One trunk layer's taps, with its input."""
    if spec.recurrent[layer]:
        mixer = _delta(spec)
    else:
        mixer = _attention(spec) | _flat(spec.heads * spec.head_dim, "gate_sigmoid") | _flat(spec.width, "attn_output")
    stems = _flat(spec.width, "attn_norm attn_residual attn_post_norm l_out") | mixer | _ffn(spec)
    fed = _flat(spec.width, f"l_out-{layer - 1}" if layer else "model.input_embed")
    return fed | {f"{stem}-{layer}": shape for stem, shape in stems.items()}


def end_taps(spec: Spec) -> Shapes:
    """The embedding, and the head with its input."""
    return _flat(spec.width, f"model.input_embed l_out-{spec.layers - 1} h_nextn") | _flat(spec.vocab, "result_output")


def draft_taps(spec: Spec) -> Shapes:
    own = {
        **_flat(spec.width, "tok_embd h_input enorm hnorm eh_proj attn_norm attn_out attn_residual"),
        **_flat(spec.width, "attn_post_norm post_ffn"),
        **_flat(2 * spec.width, "concat"),
        **_attention(spec),
    }
    stems = {f"mtp_{stem}": shape for stem, shape in own.items()}
    stems |= {f"mtp_{stem}" if stem in _DRAFT_FFN else stem: shape for stem, shape in _ffn(spec).items()}
    head = _flat(spec.width, "draft.h_nextn") | _flat(spec.vocab, "draft.result_output")
    return {f"{stem}-{spec.layers}": shape for stem, shape in stems.items()} | head


def all_taps(spec: Spec, graph: str) -> Shapes:
    """Every tap of the trunk, or of the draft."""
    if graph == "draft":
        return draft_taps(spec)
    shapes = end_taps(spec)
    for layer in range(spec.layers):
        shapes |= layer_taps(spec, layer)
    return shapes
