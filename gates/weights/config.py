"""The header against the checkpoint's config.json. A wrong key misleads both engines alike."""

import math
from collections.abc import Iterator
from dataclasses import MISSING, asdict, fields, is_dataclass
from typing import Any

from tapgate.gates.verdict import Clause, Failure, Finding
from tapgate.model.files.hf.checkpoint import Checkpoint
from tapgate.model.files.hf.contents import spec_of
from tapgate.model.messages import shown
from tapgate.model.spec import Spec

NAME = "header_matches_config"
DENSE_ATTENTION = "sparse attention written as dense"

_SYNONYMS = {"swish": "silu", "indexed_attention": "full_attention"}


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
    if spec.delta_gate == "silu":  # any other is among the further settings
        implied["output_gate_type"] = "silu"
    if spec.yarn:
        implied["original_max_position_embeddings"] = spec.yarn.original_context
        implied |= {"beta_fast": spec.yarn.beta_fast, "beta_slow": spec.yarn.beta_slow}
    if not spec.experts:
        return implied | {"intermediate_size": spec.ffn_width}
    return implied | {
        "num_experts": spec.experts,
        "num_experts_per_tok": spec.experts_used,
        "moe_intermediate_size": spec.expert_width,
        "shared_expert_intermediate_size": spec.ffn_width,
    }


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))
    if isinstance(ours, float) and isinstance(theirs, int | float):
        return abs(theirs) < 2.0**128 and math.isclose(ours, theirs, rel_tol=2.0**-23)  # the header holds an f32
    return bool(ours == (_SYNONYMS.get(theirs, theirs) if isinstance(theirs, str) else theirs))


def _further_settings(ours: Spec, checkpoint: Checkpoint) -> Iterator[tuple[str, Any, Any]]:
    """The fields of `Spec` that only some architectures set, each with the header's value and the checkpoint's."""
    defaults = {field.name: field.default for field in fields(ours) if field.default is not MISSING}
    if all(getattr(ours, name) == default for name, default in defaults.items()):
        return
    theirs = spec_of(checkpoint)
    for name in defaults:
        own, other = getattr(ours, name), getattr(theirs, name)
        if own and other and is_dataclass(type(own)):
            yield from ((f"{name}.{key}", value, getattr(other, key)) for key, value in asdict(own).items())
        elif (own or other) and (ours.has_draft or not name.startswith("draft_")):
            yield name, own, other


def _further_finding(name: str, own: Any, other: Any) -> Finding:
    if name == "key_blocks" and not any(own) and other:
        layers = tuple(layer for layer, keys in enumerate(other) if keys)
        message = (
            f"attention.compress_ratios is 0 in the header, and indexer_compress_ratio is {max(other)} in config.json, "
            "so the file attends to every key, and differs from the checkpoint once a text passes the indexer's budget"
        )
        return Finding(message, name, NAME, None, layers, (DENSE_ATTENTION,))
    return Finding(f"{name} is {shown(other)} in the checkpoint and {shown(own)} in the header", name, NAME)


def header_matches_config(spec: Spec, checkpoint: Checkpoint) -> Clause:
    if (config := checkpoint.config) is None:
        return Clause.not_run(NAME, "the checkpoint has no config.json")
    ours = {key: value for key, value in _implied(spec).items() if config.get(key) is not None}
    findings = [
        Finding(f"{key} is {shown(config[key])} in config.json and {shown(value)} in the header", key, NAME)
        for key, value in ours.items()
        if not _same(value, config[key])
    ]
    further = list(_further_settings(spec, checkpoint))
    findings += [_further_finding(name, own, other) for name, own, other in further if own != other]
    failure, count = None, len(ours) + len(further)
    if findings:
        failure = Failure("; ".join(finding.message for finding in findings), matches=findings[0].matches)
    return Clause.judged(NAME, count, f"{count} settings", failure, findings)
