"""`Spec`'s fields for the parts that architectures share. The keys that count, and their defaults, are llama.cpp's."""

from typing import Any

from tapgate.model.arch.keys import Keys
from tapgate.model.spec import Yarn

MAX_BLOCKS = 4096
MAX_HEADS = 4096
MAX_EXPERTS = 1 << 16


def recurrent_layers(keys: Keys) -> tuple[bool, ...]:
    """For each trunk layer, whether it is a delta layer."""
    blocks = keys.count("block_count")
    if blocks > MAX_BLOCKS:
        raise keys.refuse("block_count", f"no model has so many; the limit is {MAX_BLOCKS:,}")
    layers = blocks - keys.count("nextn_predict_layers", 0, least=0)
    if layers < 1:
        raise keys.refuse("nextn_predict_layers", f"that leaves no trunk in {blocks} blocks")
    listed, kv_heads = keys.get("attention.recurrent_layers", ()), keys.get("attention.head_count_kv", 1)
    if listed != ():
        flags = listed if isinstance(listed, list) else [listed] * blocks
        if len(flags) not in (layers, blocks) or any(flag not in (0, 1) for flag in flags) or any(flags[layers:]):
            raise keys.refuse("attention.recurrent_layers", "it needs a flag for each block, false for NextN")
        return tuple(bool(flag) for flag in flags[:layers])
    if isinstance(kv_heads, list) and 0 in kv_heads[:layers]:  # Ollama marks a delta layer with no KV heads
        if len(kv_heads) not in (layers, blocks):
            raise keys.refuse("attention.head_count_kv", f"it needs an entry for each of {blocks} blocks")
        return tuple(heads == 0 for heads in kv_heads[:layers])
    interval = keys.count("full_attention_interval", 4)
    return tuple((layer + 1) % interval != 0 for layer in range(layers))


def _check_sections(keys: Keys, rope_dims: int) -> None:
    """Text has one position on M-RoPE's first three axes and 0 on the fourth, so no pair may fall to the fourth."""
    key = "rope.dimension_sections"
    sections = keys.get(key, ())
    if sections == ():
        return
    if not isinstance(sections, list) or len(sections) not in (3, 4) or any(type(n) is not int for n in sections):
        raise keys.refuse(key, "it must hold three or four whole numbers")
    sectors = min(rope_dims // 2, sum(sections))
    last = range(max(sectors - 3, 0), sectors)  # each axis takes every third pair, so its last decides
    if sectors < 1 or any(sector >= 3 * sections[sector % 3] for sector in last):
        raise keys.refuse(key, "it would leave channels unturned for text, which is not supported")


def rope(keys: Keys, head_dim: int, context: int) -> dict[str, Any]:
    dims = keys.count("rope.dimension_count", head_dim)
    if dims % 2 or dims > head_dim:
        raise keys.refuse("rope.dimension_count", f"it must be even, and at most the head's {head_dim}")
    _check_sections(keys, dims)
    base = keys.real("rope.freq_base", 10000.0)
    if base <= 1:
        raise keys.refuse("rope.freq_base", "it must be above 1")
    kind = keys.get("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise keys.refuse("rope.scaling.type", "only none, linear and yarn are supported")
    factor = keys.real("rope.scaling.factor", keys.real("rope.scale_linear", 0.0)) or 1.0
    if kind == "yarn" and factor < 1:
        raise keys.refuse("rope.scaling.factor", "YaRN needs 1 or more")
    original = keys.count("rope.scaling.original_context_length", 0, least=0) or context
    return {
        "rope_dims": dims,
        "rope_base": base,
        "rope_linear_factor": factor if kind == "linear" else 1.0,
        "rope_attn_factor": keys.real("rope.scaling.attn_factor", 1.0),
        "yarn": Yarn(factor, original) if kind == "yarn" else None,
    }


def attention(keys: Keys, width: int) -> dict[str, Any]:
    heads = keys.count("attention.head_count")
    kv_heads = keys.count("attention.head_count_kv", heads)
    head_dim = keys.count("attention.key_length", width // heads)
    if heads % kv_heads:
        raise keys.refuse("attention.head_count_kv", f"it must divide the {heads} query heads")
    if keys.count("attention.value_length", head_dim) != head_dim:
        raise keys.refuse("attention.value_length", f"it must equal the key length, {head_dim}")
    if not keys.get("attention.causal", True):
        raise keys.refuse("attention.causal", "only causal attention is supported")
    return {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "attention_scale": head_dim**-0.5}


def delta(keys: Keys, grouped: bool) -> dict[str, Any]:
    key_heads, value_heads = keys.count("ssm.group_count"), keys.count("ssm.time_step_rank")
    dim = keys.count("ssm.state_size")
    if value_heads > MAX_HEADS:
        raise keys.refuse("ssm.time_step_rank", f"the limit is {MAX_HEADS:,} value heads")
    if value_heads % key_heads:
        raise keys.refuse("ssm.group_count", f"it must divide the {value_heads} value heads")
    if keys.count("ssm.inner_size", value_heads * dim) != value_heads * dim:
        raise keys.refuse("ssm.inner_size", f"that contradicts {value_heads} value heads of {dim}")
    if not grouped and key_heads not in (1, value_heads) and not keys.get("ssm.v_head_reordered", True):
        raise keys.refuse("ssm.v_head_reordered", "value heads in Hugging Face's grouped order are not supported")
    return {
        "key_heads": key_heads,
        "value_heads": value_heads,
        "grouped_value_heads": grouped,
        "delta_dim": dim,
        "conv_width": keys.count("ssm.conv_kernel", least=2),
    }


def dense_ffn(keys: Keys) -> dict[str, Any]:
    return {"experts": 0, "experts_used": 0, "expert_width": 0, "ffn_width": keys.count("feed_forward_length")}


def moe_ffn(keys: Keys) -> dict[str, Any]:
    experts, used = keys.count("expert_count"), keys.count("expert_used_count")
    if experts > MAX_EXPERTS:
        raise keys.refuse("expert_count", f"the limit is {MAX_EXPERTS:,}")
    if used > experts:
        raise keys.refuse("expert_used_count", f"there are only {experts} experts")
    if keys.count("expert_group_count", 0, least=0) > 1:
        raise keys.refuse("expert_group_count", "routing by groups of experts is not supported")
    plain = keys.count("feed_forward_length", 0, least=0)
    return {
        "experts": experts,
        "experts_used": used,
        "expert_width": keys.count("expert_feed_forward_length", plain // used or None),
        "ffn_width": keys.count("expert_shared_feed_forward_length", plain or None),
    }
