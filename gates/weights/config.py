"""The header against the checkpoint's config.json. A wrong key misleads both engines alike."""

import math
from typing import Any

from tapgate.gates.verdict import Clause, Failure, Finding
from tapgate.model.files.messages import shown
from tapgate.model.spec import Spec

NAME = "header_matches_config"


def _implied(spec: Spec) -> dict[str, Any]:
    """The config that the header implies."""
    implied: dict[str, Any] = {
        "hidden_size": spec.width,
        "vocab_size": spec.vocab,
        "num_hidden_layers": spec.layers,
        "layer_types": ["linear_attention" if delta else "full_attention" for delta in spec.recurrent],
        "rms_norm_eps": spec.eps,
        "hidden_act": "silu",
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_dim,
        "partial_rotary_factor": spec.rope_dims / spec.head_dim,
        "rope_theta": spec.rope_base,
        "rope_type": "yarn" if spec.yarn else "default" if spec.rope_linear_factor == 1 else "linear",
        "factor": spec.yarn.factor if spec.yarn else spec.rope_linear_factor,
        "linear_num_key_heads": spec.key_heads,
        "linear_num_value_heads": spec.value_heads,
        "linear_key_head_dim": spec.delta_dim,
        "linear_value_head_dim": spec.delta_dim,
        "linear_conv_kernel_dim": spec.conv_width,
    }
    if spec.yarn:
        implied["original_max_position_embeddings"] = spec.yarn.original_context
    if not spec.experts:
        return implied | {"intermediate_size": spec.ffn_width}
    return implied | {
        "num_experts": spec.experts,
        "num_experts_per_tok": spec.experts_used,
        "moe_intermediate_size": spec.expert_width,
        "shared_expert_intermediate_size": spec.ffn_width,
    }


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, float) and isinstance(theirs, int | float):
        return abs(theirs) < 2.0**128 and math.isclose(ours, theirs, rel_tol=2.0**-23)  # the header holds an f32
    return bool(ours == theirs)


def header_matches_config(spec: Spec, config: dict[str, Any] | None) -> Clause:
    if config is None:
        return Clause.not_run(NAME, "the checkpoint has no config.json")
    ours = {key: value for key, value in _implied(spec).items() if config.get(key) is not None}
    findings = [
        Finding(f"{key} is {shown(config[key])} in config.json and {shown(value)} in the header", key, NAME)
        for key, value in ours.items()
        if not _same(value, config[key])
    ]
    failure = Failure("; ".join(finding.message for finding in findings)) if findings else None
    return Clause.judged(NAME, len(ours), f"{len(ours)} settings", failure, findings)
