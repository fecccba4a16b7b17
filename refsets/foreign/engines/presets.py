"""Name maps for the Qwen3.5 modules of vLLM and SGLang.

The tables name an array `MODULE.output` or `MODULE.inputs.I`, followed by its index if it is one of several tensors.
"""

from collections.abc import Mapping
from typing import Any

Rules = dict[str, Any]

_QKVZ = ["linear_attn_qkv_mixed-{n}", "z-{n}"]
_BA = ["beta-{n}", "alpha-{n}"]
_GATE_UP = ["ffn_gate-{n}", "ffn_up-{n}"]


def _summed(tap: str, fallback: bool = False) -> Rules:
    return {"tap": tap, "shards": "sum", "fallback": fallback}


def _fallback(tap: str) -> Rules:
    return {"tap": tap, "fallback": True}


def _under(module: str, rules: Rules) -> Rules:
    return {module + name: rule for name, rule in rules.items()}


# Each norm adds the residual first, and returns that sum as its second result. Layer 0's has none to add.
_NORMS: Rules = {
    "input_layernorm.output": "attn_norm-{n}",
    "input_layernorm.output.0": "attn_norm-{n}",
    "input_layernorm.output.1": "l_out-{n-1}",
    "post_attention_layernorm.output": "attn_post_norm-{n}",
    "post_attention_layernorm.output.0": "attn_post_norm-{n}",
    "post_attention_layernorm.output.1": "attn_residual-{n}",
}
_DELTA: Rules = {
    "in_proj_qkvz.output": {"split": _QKVZ},
    "in_proj_ba.output": {"split": _BA},
    "norm.inputs.0": _fallback("attn_output-{n}"),
    "norm.output": "final_output-{n}",
    "out_proj.output": _summed("linear_attn_out-{n}"),
}
# `rotary_emb` is left out: one module serves every layer, so its name does not say whose rows it holds.
_ATTENTION: Rules = {
    "qkv_proj.output": {"split": ["Qcur_full-{n}", "Kcur_proj-{n}", "Vcur-{n}"]},
    "q_norm.output": "Qcur_normed-{n}",
    "k_norm.output": "Kcur_normed-{n}",
    "attn.inputs.0": "Qcur-{n}",
    "attn.inputs.1": "Kcur-{n}",
    "attn.output": "attn_pregate-{n}",
    "o_proj.inputs.0": "attn_gated-{n}",
    "o_proj.output": _summed("attn_output-{n}"),
}
_FFN: Rules = {
    "gate.output": "ffn_moe_logits-{n}",
    "shared_expert.gate_up_proj.output": {"split": _GATE_UP},
    "shared_expert.act_fn.output": "ffn_swiglu-{n}",
    "shared_expert.down_proj.output": _summed("ffn_shexp-{n}"),
    "shared_expert_gate.output": "shared_expert_gate-{n}",
    "gate_up_proj.output": {"split": _GATE_UP},
    "act_fn.output": "ffn_swiglu-{n}",
    "down_proj.output": _summed("ffn_out-{n}", fallback=True),
    "output": _summed("ffn_out-{n}"),
}

_VLLM_LAYER = _NORMS | _under("linear_attn.", _DELTA) | _under("self_attn.", _ATTENTION) | _under("mlp.", _FFN)
_SGLANG_LAYER = (
    _NORMS
    | _under("linear_attn.", _DELTA)
    | _ATTENTION
    | _under("mlp.", _FFN | {"topk.output.0": "ffn_moe_weights_norm-{n}", "topk.output.1": "ffn_moe_topk-{n}"})
    | {
        # A packed matmul may bypass both projections. Their results still reach the recurrence: in decode, unsplit.
        "linear_attn.attn.inputs.mixed_qkv.0": {"split": _QKVZ, "fallback": True},
        "linear_attn.attn.inputs.mixed_qkv.1": {"split": _BA, "fallback": True},
        "linear_attn.attn.inputs.mixed_qkv": _fallback("linear_attn_qkv_mixed-{n}"),
        "linear_attn.attn.inputs.b": _fallback("beta-{n}"),
        "linear_attn.attn.inputs.a": _fallback("alpha-{n}"),
        "linear_attn.norm.inputs.1": _fallback("z-{n}"),
        "linear_attn.attn.output": "attn_output-{n}",
        "linear_attn.attn.output.0": "attn_output-{n}",
        "linear_attn.attn.output.1": _fallback("z-{n}"),
    }
)

_DRAFT_INPUTS: Rules = {
    "pre_fc_norm_embedding.inputs.0": "mtp_tok_embd-{draft}",
    "pre_fc_norm_hidden.inputs.0": "mtp_h_input-{draft}",
    "pre_fc_norm_embedding.output": "mtp_enorm-{draft}",
    "pre_fc_norm_hidden.output": "mtp_hnorm-{draft}",
    "fc.output": "mtp_eh_proj-{draft}",
}
_SAME_IN_DRAFT = ("ffn_moe_logits", "ffn_moe_topk", "ffn_moe_weights_norm", "ffn_gate", "ffn_up", "ffn_swiglu")


def _draft_tap(tap: str) -> str:
    stem = tap.removesuffix("-{n}")
    if stem not in (*_SAME_IN_DRAFT, "shared_expert_gate"):
        stem = "mtp_attn_out" if stem == "attn_output" else f"mtp_{stem}"
    return stem + "-{draft}"


def _in_draft(layer: Rules) -> Rules:
    """The rules of an attention layer, with the draft's names."""
    rules: Rules = {}
    for name, rule in layer.items():
        if name.startswith("linear_attn.") or name == "input_layernorm.output.1":
            continue
        if isinstance(rule, str):
            rules[name] = _draft_tap(rule)
        elif "split" in rule:
            rules[name] = rule | {"split": [_draft_tap(tap) for tap in rule["split"]]}
        else:
            rules[name] = rule | {"tap": _draft_tap(rule["tap"])}
    return rules


def _trunk(layer: Rules) -> Rules:
    ends = {"embed_tokens.output": "model.input_embed", "norm.output.0": "h_nextn", "norm.output.1": "l_out-{last}"}
    return _under("model.", ends | _under("layers.{n}.", layer))


def _draft(layer: Rules) -> Rules:
    ends = {"norm.output.0": "draft.h_nextn", "norm.output.1": "mtp_post_ffn-{draft}"}
    return _under("model.", ends | _under("layers.0.", _in_draft(layer)))


def _vllm() -> Rules:
    trunk = _trunk(_VLLM_LAYER) | {"logits_processor.output": "result_output"}
    draft = _under("model.", _DRAFT_INPUTS) | _draft(_VLLM_LAYER) | {"logits_processor.output": "draft.result_output"}
    return trunk | _under("language_model.", trunk) | _under("draft.", draft)


def _sglang() -> Rules:
    """The dumper puts `non_intrusive__` before a name. A pass's file has only outputs, and leaves that word out."""
    trunk, logits = _trunk(_SGLANG_LAYER), "logits_processor.output.next_token_logits"
    draft = _DRAFT_INPUTS | _draft(_SGLANG_LAYER) | {logits: "draft.result_output"}
    return (
        _under("non_intrusive__", trunk | {logits: "result_output"})
        | _under("draft.non_intrusive__", draft)
        | {name.replace(".output", ""): rule for name, rule in trunk.items() if ".output" in name}
        | {"model.forward_batch_info.input_ids": "tokens", "result_output": "result_output"}
    )


PRESETS: Mapping[str, Mapping[str, Any]] = {
    name: {"names": rules | {"tokens": "tokens", "*": None}, "value_heads": "grouped"}
    for name, rules in (("vllm", _vllm()), ("sglang", _sglang()))
}
