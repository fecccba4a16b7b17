"""Which module gives which tap, for each architecture. mlx-lm names its modules as transformers does."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from tapgate.model.spec import Spec

Part = Callable[[Tensor, Spec], Tensor]


@dataclass(frozen=True)
class ModuleTap:
    """The oracle's `op` is what the module at `path` returns, or one of its arguments, or a part of either."""

    path: str
    op: str
    argument: int | None = None
    part: Part = lambda tensor, spec: tensor


@dataclass(frozen=True)
class ModuleTaps:
    """A model need not have every module in `layer`."""

    layer: tuple[ModuleTap, ...]  # by path in a layer
    decoder: tuple[ModuleTap, ...]  # by path in the decoder


_EMBEDDING = ModuleTap("embed_tokens", "model.input_embed")
_MIXERS_AND_FFN = (
    ModuleTap("linear_attn.norm", "attn_output", argument=0),
    ModuleTap("linear_attn.norm", "final_output"),
    ModuleTap("linear_attn.out_proj", "linear_attn_out"),
    ModuleTap("self_attn.q_proj", "Qcur_full"),
    ModuleTap("self_attn.k_proj", "Kcur_proj"),
    ModuleTap("self_attn.v_proj", "Vcur"),
    ModuleTap("self_attn.q_norm", "Qcur_normed"),
    ModuleTap("self_attn.k_norm", "Kcur_normed"),
    ModuleTap("self_attn.o_proj", "attn_gated", argument=0),
    ModuleTap("self_attn.o_proj", "attn_output"),
    ModuleTap("mlp.gate_proj", "ffn_gate"),
    ModuleTap("mlp.up_proj", "ffn_up"),
    ModuleTap("mlp.down_proj", "ffn_swiglu", argument=0),
    ModuleTap("mlp.gate", "ffn_moe_logits"),
    ModuleTap("mlp.experts", "ffn_moe_topk", argument=1),  # transformers
    ModuleTap("mlp.experts", "ffn_moe_weights_norm", argument=2),
    ModuleTap("mlp.experts", "ffn_moe_out"),
    ModuleTap("mlp.switch_mlp", "ffn_moe_topk", argument=1),  # mlx-lm
    ModuleTap("mlp.switch_mlp", "ffn_moe_down"),
    ModuleTap("mlp.shared_expert.gate_proj", "ffn_gate"),
    ModuleTap("mlp.shared_expert.up_proj", "ffn_up"),
    ModuleTap("mlp.shared_expert.down_proj", "ffn_swiglu", argument=0),
    ModuleTap("mlp.shared_expert", "ffn_shexp"),
    ModuleTap("mlp.shared_expert_gate", "shared_expert_gate"),
    ModuleTap("mlp", "ffn_out"),
)

# qwen35 and qwen35moe

_NORMS = (
    ModuleTap("input_layernorm", "attn_norm"),
    ModuleTap("post_attention_layernorm", "attn_residual", argument=0),
    ModuleTap("post_attention_layernorm", "attn_post_norm"),
)
_DELTA_PROJECTIONS = (
    ModuleTap("linear_attn.in_proj_qkv", "linear_attn_qkv_mixed"),
    ModuleTap("linear_attn.in_proj_z", "z"),
    ModuleTap("linear_attn.in_proj_b", "beta"),
    ModuleTap("linear_attn.in_proj_a", "alpha"),
)
_QWEN35 = ModuleTaps((*_NORMS, *_DELTA_PROJECTIONS, *_MIXERS_AND_FFN), (_EMBEDDING, ModuleTap("norm", "h_nextn")))

# qwen3next


def _qkvz(fused: Tensor, spec: Spec) -> list[Tensor]:
    """Each key head's q and k lie beside the v and z of its value heads."""
    values = spec.value_heads // spec.key_heads * spec.delta_dim
    parts = fused.unflatten(-1, (spec.key_heads, -1)).split([spec.delta_dim, spec.delta_dim, values, values], -1)
    return [part.flatten(-2) for part in parts]


def _beta_alpha(fused: Tensor, spec: Spec) -> list[Tensor]:
    return [part.flatten(-2) for part in fused.unflatten(-1, (spec.key_heads, 2, -1)).unbind(-2)]


_FUSED_DELTA_PROJECTIONS = (
    ModuleTap("linear_attn.in_proj_qkvz", "linear_attn_qkv_mixed", part=lambda x, s: torch.cat(_qkvz(x, s)[:3], -1)),
    ModuleTap("linear_attn.in_proj_qkvz", "z", part=lambda x, spec: _qkvz(x, spec)[3]),
    ModuleTap("linear_attn.in_proj_ba", "beta", part=lambda x, spec: _beta_alpha(x, spec)[0]),
    ModuleTap("linear_attn.in_proj_ba", "alpha", part=lambda x, spec: _beta_alpha(x, spec)[1]),
)
_QWEN3NEXT = ModuleTaps((*_NORMS, *_FUSED_DELTA_PROJECTIONS, *_MIXERS_AND_FFN), _QWEN35.decoder)

# qwen4exp


def _stream_mixer(path: str, op: str, mixed: str) -> tuple[ModuleTap, ...]:
    return (
        ModuleTap(f"{path}.hc_norm", f"{op}_norm"),
        ModuleTap(f"{path}.input_mix_weight_down", f"{op}_down"),
        ModuleTap(f"{path}.input_mix_weight_up", f"{op}_gate"),
        ModuleTap(f"{path}.block_inject_weight", f"{op}_inject", part=lambda x, spec: x / x.shape[-1]),
        ModuleTap(path, mixed),
    )


def _index_query_and_key(fused: Tensor, spec: Spec) -> tuple[Tensor, ...]:
    assert spec.indexer
    return fused.tensor_split([-spec.indexer.dim], -1)


_QWEN4EXP = ModuleTaps(
    layer=(
        ModuleTap("ple.ple_embedding", "ple_embd"),
        ModuleTap("ple.key_proj", "ple_key"),
        ModuleTap("ple.value_proj", "ple_value"),
        ModuleTap("ple.norm_key", "ple_key_normed"),
        ModuleTap("ple.norm_query", "ple_query_normed"),
        ModuleTap("ple.norm_conv", "ple_gated_value", argument=0),
        ModuleTap("ple.norm_conv", "ple_conv_normed"),
        ModuleTap("ple", "ple_out"),
        ModuleTap("attn_hyper_connection", "ple_residual", argument=0),
        *_stream_mixer("attn_hyper_connection", "hc_attn", "hc_attn_mixed"),
        ModuleTap("self_attn.indexer.index_qk_proj", "indexer_q_proj", part=lambda x, s: _index_query_and_key(x, s)[0]),
        ModuleTap("self_attn.indexer.index_qk_proj", "indexer_k_raw", part=lambda x, s: _index_query_and_key(x, s)[1]),
        ModuleTap("self_attn.indexer.q_layernorm", "indexer_q_normed"),
        ModuleTap("mlp_hyper_connection", "attn_residual", argument=0),
        *_stream_mixer("mlp_hyper_connection", "hc_ffn", "hc_ffn_mixed"),
        *_DELTA_PROJECTIONS,
        *_MIXERS_AND_FFN,
    ),
    decoder=(
        _EMBEDDING,
        ModuleTap("layers.0", "hc_init", argument=0),
        ModuleTap("hyper_connection_mixer", "h_nextn", argument=0),
        *_stream_mixer("hyper_connection_mixer", "hc_head", "result_norm"),
    ),
)

MODULE_TAPS = {"qwen35": _QWEN35, "qwen35moe": _QWEN35, "qwen3next": _QWEN3NEXT, "qwen4exp": _QWEN4EXP}
