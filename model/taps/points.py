"""Which buffer holds which of llama.cpp's nodes. The kernels that really run write all of them."""

from collections.abc import Mapping

from torch import Tensor

from tapgate.model.engine.scratch import Scratch
from tapgate.model.spec import Spec

# In the draft's block. The other taps of its FFN keep their trunk names.
_DRAFT_RENAMED = {"attn_output": "mtp_attn_out", "l_out": "mtp_post_ffn"}
_DRAFT_PREFIXED = frozenset(
    (
        *("attn_norm", "Qcur_full", "Kcur_proj", "Vcur", "Qcur_normed", "Kcur_normed", "Qcur", "Kcur"),
        *("attn_pregate", "attn_gated", "attn_residual", "attn_post_norm"),
        *("ffn_moe_out", "ffn_shexp", "shared_expert_gate_sigmoid", "ffn_out"),
    )
)


def tap_name(spec: Spec, layer: int | None, node: str) -> str:
    if layer is None:
        return node
    if layer == spec.layers:
        node = f"mtp_{node}" if node in _DRAFT_PREFIXED else _DRAFT_RENAMED.get(node, node)
    return f"{node}-{layer}"


class Probe:
    """A pass's observer. This one sees nothing and changes nothing."""

    records = False

    def wants(self, layer: int) -> bool:
        return False

    def record(self, layer: int | None, nodes: Mapping[str, Tensor]) -> None:
        """`nodes` are scratch, valid until the next launch. `layer` is None outside the blocks."""

    def replacement(self, layer: int) -> Tensor | None:
        """Rows to use in place of a trunk layer's input or, after the last layer, the final norm's."""
        return None


def cache_taps(s: Scratch) -> dict[str, Tensor]:
    rows, keys = s.attention, s.attention.k.shape[1]
    return {
        "attn_norm": s.mixer_normed,
        "Kcur_proj": rows.k_and_v[:, :keys],
        "Vcur": rows.k_and_v[:, keys : 2 * keys],
        "Kcur_normed": rows.k_normed,
        "Kcur": rows.k,
    }


def _attention_taps(s: Scratch) -> dict[str, Tensor]:
    rows = s.attention
    return cache_taps(s) | {
        "Qcur_full": rows.q_and_gate,
        "Qcur_normed": rows.q_normed,
        "Qcur": rows.q,
        "attn_pregate": rows.output,
        "attn_gated": rows.gated,
        "attn_output": s.mixer_out,
    }


def _delta_taps(spec: Spec, s: Scratch) -> dict[str, Tensor]:
    rows, heads, keys = s.delta, spec.value_heads, spec.key_heads * spec.delta_dim
    scores = rows.projected[:, rows.z_columns.stop :]
    return {
        "attn_norm": s.mixer_normed,
        "linear_attn_qkv_mixed": rows.projected[:, : rows.z_columns.start],
        "z": rows.z,
        "beta": scores[:, :heads],
        "alpha": scores[:, heads : 2 * heads],
        "beta_sigmoid": rows.gates[:, :heads],
        "gate": rows.gates[:, heads:],
        "conv_output_silu": rows.convolved,
        "q_conv_predelta": rows.unit[:, :keys],
        "k_conv_predelta": rows.unit[:, keys:],
        "attn_output": rows.output,
        "final_output": rows.gated,
        "linear_attn_out": s.mixer_out,
    }


def mixer_taps(spec: Spec, s: Scratch, recurrent: bool) -> dict[str, Tensor]:
    return (_delta_taps(spec, s) if recurrent else _attention_taps(s)) | {"attn_residual": s.middle}


def ffn_taps(spec: Spec, s: Scratch) -> dict[str, Tensor]:
    nodes = {"attn_post_norm": s.ffn_normed, "ffn_gate": s.ffn.gate, "ffn_up": s.ffn.up, "ffn_swiglu": s.ffn.swiglu}
    if spec.experts:
        pairs = (s.count, spec.experts_used, -1)
        nodes |= {
            "ffn_moe_logits": s.routing.logits[:, :-1],
            "ffn_moe_probs": s.routing.probs,
            "ffn_moe_topk": s.routing.chosen,
            "ffn_moe_weights_norm": s.routing.weights,
            "ffn_moe_gate": s.routed.gate.view(pairs),
            "ffn_moe_up": s.routed.up.view(pairs),
            "ffn_moe_swiglu": s.routed.swiglu.view(pairs),
            "ffn_moe_down": s.routed.down.view(pairs),
            "ffn_moe_out": s.routed_sum,
            "ffn_shexp": s.ffn.down,
            "shared_expert_gate": s.routing.logits[:, -1:],
            "shared_expert_gate_sigmoid": s.routing.shared_weight,
        }
    return nodes | {"ffn_out": s.ffn_out, "l_out": s.stream}
