"""From config.json to a `Spec`, by way of the keys that llama.cpp's converter would write for it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tapgate.model.arch.architecture import Architecture
from tapgate.model.arch.keys import Keys
from tapgate.model.arch.registry import ARCHITECTURES
from tapgate.model.errors import BadInput
from tapgate.model.files.hf.jsonfile import Json
from tapgate.model.messages import shown
from tapgate.model.spec import Spec

# GGUF's key, and config.json's.
_COPIED = {
    "vocab_size": "vocab_size",
    "embedding_length": "hidden_size",
    "context_length": "max_position_embeddings",
    "block_count": "num_hidden_layers",
    "full_attention_interval": "full_attention_interval",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "rope.fraction": "partial_rotary_factor",
    "rope.freq_base": "rope_theta",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "feed_forward_length": "intermediate_size",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_DERIVED = {"attention.recurrent_layers": "layer_types", "rope.dimension_count": "head_dim x partial_rotary_factor"}
# Settings that would change the maths, and the values of each that we compute.
_FIXED: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "decoder_sparse_step": (1,),
    "mlp_only_layers": ([],),
    "norm_topk_prob": (True,),
    "truncate": (True,),
    "mscale": (),
    "mscale_all_dim": (),
}
_LAYER_TYPES = ("full_attention", "indexed_attention", "linear_attention")


def architecture_of(config: Json | None) -> Architecture:
    if config is None:
        raise BadInput("the folder has no config.json")
    kind = config.get("model_type")
    for arch in ARCHITECTURES.values():
        if kind in arch.model_types:
            return arch
    known = ", ".join(arch.model_types[0] for arch in ARCHITECTURES.values())
    raise BadInput(f"model_type '{shown(kind)}' is not supported; only {known} are")


def read_spec(arch: Architecture, config: Json, integers: Mapping[str, list[int]]) -> Spec:
    for key, supported in (_FIXED | {"linear_value_head_dim": (config.get("linear_key_head_dim"),)}).items():
        if config.get(key) not in (None, *supported):
            raise BadInput(f"{key} is {shown(config[key], 60)}, which is not supported")
    keys = _keys(arch, config, integers)
    return _with_gate(_with_yarn_settings(arch.read_spec(keys), keys), config.get("output_gate_type"))


def _with_gate(spec: Spec, gate: Any) -> Spec:
    """transformers takes SiLU unless it is told otherwise, even where llama.cpp always takes the sigmoid."""
    if gate in (None, "silu", "swish"):
        return replace(spec, delta_gate="silu")
    if gate != spec.delta_gate:
        raise BadInput(f"output_gate_type is {shown(gate, 60)}, which is not supported")
    return spec


def _keys(arch: Architecture, config: Json, integers: Mapping[str, list[int]]) -> Keys:
    prefix = f"{arch.name}."
    given = {key: (name, config.get(name)) for key, name in _COPIED.items()} | arch.config_keys(config, integers)
    values = {prefix + key: value for key, (_, value) in given.items() if value is not None}
    keys = Keys(arch.name, 0, values, "config.json", {key: name for key, (name, _) in given.items()} | _DERIVED)
    rotated = keys.count("attention.key_length") * keys.real("rope.fraction", 0.25)
    values[prefix + "rope.dimension_count"] = int(rotated)
    if keys.get("rope.scaling.type", "default") == "default":
        values[prefix + "rope.scaling.type"] = "none"
    if (kinds := config.get("layer_types")) is not None:
        if not isinstance(kinds, list) or any(kind not in _LAYER_TYPES for kind in kinds):
            raise BadInput(f"layer_types is {shown(kinds)}: each must be one of {', '.join(_LAYER_TYPES)}")
        values[prefix + "attention.recurrent_layers"] = [kind == "linear_attention" for kind in kinds]
    return replace(keys, vocab=keys.count("vocab_size"))


def _with_yarn_settings(spec: Spec, keys: Keys) -> Spec:
    """transformers reads these, and llama.cpp does not."""
    if spec.yarn is None:
        return spec
    fast = keys.real("rope.scaling.yarn_beta_fast", 0.0) or spec.yarn.beta_fast
    slow = keys.real("rope.scaling.yarn_beta_slow", 0.0) or spec.yarn.beta_slow
    usual = 1 + 0.1 * math.log(spec.yarn.factor)
    factor = keys.real("rope.scaling.yarn_attn_factor", usual) / usual
    return replace(spec, yarn=replace(spec.yarn, beta_fast=fast, beta_slow=slow), rope_attn_factor=factor)
