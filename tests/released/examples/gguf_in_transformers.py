"""Load a qwen35moe GGUF file's trunk into transformers' model, undoing what llama.cpp's converter did.

The examples use this so that they need no checkpoint. With a checkpoint of your own, load it as usual instead.
"""

from pathlib import Path

import gguf
import torch
from transformers import Qwen3_5MoeForCausalLM, Qwen3_5MoeTextConfig

from tapgate.model.file import ModelFile, open_model
from tapgate.model.spec import Spec

RENAMED = {
    "input_layernorm.weight": "attn_norm.weight",
    "post_attention_layernorm.weight": "post_attention_norm.weight",
    "self_attn.q_proj.weight": "attn_q.weight",
    "self_attn.k_proj.weight": "attn_k.weight",
    "self_attn.v_proj.weight": "attn_v.weight",
    "self_attn.o_proj.weight": "attn_output.weight",
    "self_attn.q_norm.weight": "attn_q_norm.weight",
    "self_attn.k_norm.weight": "attn_k_norm.weight",
    "mlp.gate.weight": "ffn_gate_inp.weight",
    "mlp.experts.down_proj": "ffn_down_exps.weight",
    "mlp.shared_expert.gate_proj.weight": "ffn_gate_shexp.weight",
    "mlp.shared_expert.up_proj.weight": "ffn_up_shexp.weight",
    "mlp.shared_expert.down_proj.weight": "ffn_down_shexp.weight",
    "mlp.shared_expert_gate.weight": "ffn_gate_inp_shexp.weight",
}


def load(path: Path, dtype: torch.dtype) -> Qwen3_5MoeForCausalLM:
    file = open_model(path)
    weights = {
        "model.embed_tokens.weight": read(file, "token_embd.weight"),
        "model.norm.weight": read(file, "output_norm.weight") - 1,
        "lm_head.weight": read(file, "output.weight"),
    }
    for layer in range(file.spec.layers):
        weights |= {f"model.layers.{layer}.{name}": value for name, value in layer_weights(file, layer).items()}
    model = Qwen3_5MoeForCausalLM._from_config(
        config(file.spec), dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )
    model.load_state_dict(weights)
    return model.eval()


def config(spec: Spec) -> Qwen3_5MoeTextConfig:
    return Qwen3_5MoeTextConfig(
        vocab_size=spec.vocab,
        hidden_size=spec.width,
        rms_norm_eps=spec.eps,
        num_hidden_layers=spec.layers,
        layer_types=["linear_attention" if recurrent else "full_attention" for recurrent in spec.recurrent],
        num_attention_heads=spec.heads,
        num_key_value_heads=spec.kv_heads,
        head_dim=spec.head_dim,
        rope_parameters={
            "rope_type": "default",
            "rope_theta": spec.rope_base,
            "partial_rotary_factor": spec.rope_dims / spec.head_dim,
        },
        linear_conv_kernel_dim=spec.conv_width,
        linear_key_head_dim=spec.delta_dim,
        linear_value_head_dim=spec.delta_dim,
        linear_num_key_heads=spec.key_heads,
        linear_num_value_heads=spec.value_heads,
        num_experts=spec.experts,
        num_experts_per_tok=spec.experts_used,
        moe_intermediate_size=spec.expert_width,
        shared_expert_intermediate_size=spec.ffn_width,
        tie_word_embeddings=False,
    )


def read(file: ModelFile, name: str) -> torch.Tensor:
    return torch.tensor(gguf.dequantize(file.raw(name), gguf.GGMLQuantizationType[file.tensors[name].type]))


def layer_weights(file: ModelFile, layer: int) -> dict[str, torch.Tensor]:
    spec, prefix = file.spec, f"blk.{layer}."
    stored = {name.removeprefix(prefix): read(file, name) for name in file.tensors if name.startswith(prefix)}
    # The converter adds 1 to these norms' gains, and transformers adds it again at run time.
    weights = {name: stored[old] - ("norm" in name) * 1.0 for name, old in RENAMED.items() if old in stored}
    weights["mlp.experts.gate_up_proj"] = torch.cat([stored["ffn_gate_exps.weight"], stored["ffn_up_exps.weight"]], 1)
    if not spec.recurrent[layer]:
        return weights

    def grouped(tiled: torch.Tensor) -> torch.Tensor:
        """Rows by value head, from the file's order to transformers'."""
        return (
            tiled.unflatten(0, (spec.value_heads // spec.key_heads, spec.key_heads, -1)).transpose(0, 1).flatten(0, 2)
        )

    def values_grouped(qkv: torch.Tensor) -> torch.Tensor:
        keys = 2 * spec.key_heads * spec.delta_dim
        return torch.cat([qkv[:keys], grouped(qkv[keys:])])

    return weights | {
        "linear_attn.in_proj_qkv.weight": values_grouped(stored["attn_qkv.weight"]),
        "linear_attn.conv1d.weight": values_grouped(stored["ssm_conv1d.weight"]).unsqueeze(1),
        "linear_attn.in_proj_z.weight": grouped(stored["attn_gate.weight"]),
        "linear_attn.in_proj_a.weight": grouped(stored["ssm_alpha.weight"]),
        "linear_attn.in_proj_b.weight": grouped(stored["ssm_beta.weight"]),
        "linear_attn.dt_bias": grouped(stored["ssm_dt.bias"]),
        "linear_attn.A_log": grouped(stored["ssm_a"]).neg().log(),
        "linear_attn.norm.weight": stored["ssm_norm.weight"],
        "linear_attn.out_proj.weight": grouped(stored["ssm_out.weight"].T).T,
    }
