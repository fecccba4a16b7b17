"""A random Hugging Face checkpoint, a converter for it that shares no code with the weights gate, and a reader."""

import json

import numpy as np
import torch
from safetensors.torch import save_file

from tapgate.gates.oracle.weights.schemes import decode

DIMENSIONS = {"vocab": 288, "value_heads": 6, "delta_dim": 32, "expert_width": 64, "ffn_width": 64}
CONFIG = {
    "hidden_size": 256,
    "vocab_size": 288,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "rms_norm_eps": 1e-6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "num_experts_per_tok": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25},
}
MOE_CONFIG = CONFIG | {
    "model_type": "qwen3_5_moe",
    "max_position_embeddings": 4096,
    "full_attention_interval": 2,
    "num_experts": 4,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
DENSE_CONFIG = CONFIG | {"model_type": "qwen3_5_text", "max_position_embeddings": 4096, "intermediate_size": 64}
# Checkpoint name: GGUF name and shape.
_DELTA = {
    "linear_attn.in_proj_qkv.weight": ("attn_qkv.weight", 320, 256),
    "linear_attn.in_proj_z.weight": ("attn_gate.weight", 192, 256),
    "linear_attn.in_proj_a.weight": ("ssm_alpha.weight", 6, 256),
    "linear_attn.in_proj_b.weight": ("ssm_beta.weight", 6, 256),
    "linear_attn.A_log": ("ssm_a", 6),
    "linear_attn.dt_bias": ("ssm_dt.bias", 6),
    "linear_attn.conv1d.weight": ("ssm_conv1d.weight", 320, 1, 4),
    "linear_attn.norm.weight": ("ssm_norm.weight", 32),
    "linear_attn.out_proj.weight": ("ssm_out.weight", 256, 192),
}
_ATTENTION = {
    "self_attn.q_proj.weight": ("attn_q.weight", 512, 256),
    "self_attn.k_proj.weight": ("attn_k.weight", 128, 256),
    "self_attn.v_proj.weight": ("attn_v.weight", 128, 256),
    "self_attn.o_proj.weight": ("attn_output.weight", 256, 256),
    "self_attn.q_norm.weight": ("attn_q_norm.weight", 64),
    "self_attn.k_norm.weight": ("attn_k_norm.weight", 64),
}
_NORMS = {
    "input_layernorm.weight": ("attn_norm.weight", 256),
    "post_attention_layernorm.weight": ("post_attention_norm.weight", 256),
}
_MOE = {
    "mlp.gate.weight": ("ffn_gate_inp.weight", 4, 256),
    "mlp.experts.gate_up_proj": ("ffn_gate_up_exps.weight", 4, 128, 256),
    "mlp.experts.down_proj": ("ffn_down_exps.weight", 4, 256, 64),
    "mlp.shared_expert_gate.weight": ("ffn_gate_inp_shexp.weight", 1, 256),
    "mlp.shared_expert.gate_proj.weight": ("ffn_gate_shexp.weight", 64, 256),
    "mlp.shared_expert.up_proj.weight": ("ffn_up_shexp.weight", 64, 256),
    "mlp.shared_expert.down_proj.weight": ("ffn_down_shexp.weight", 256, 64),
}
_DENSE = {
    "mlp.gate_proj.weight": ("ffn_gate.weight", 64, 256),
    "mlp.up_proj.weight": ("ffn_up.weight", 64, 256),
    "mlp.down_proj.weight": ("ffn_down.weight", 256, 64),
}
_OUTER = {
    "model.embed_tokens.weight": ("token_embd.weight", 288, 256),
    "model.norm.weight": ("output_norm.weight", 256),
    "lm_head.weight": ("output.weight", 288, 256),
    "mtp.fc.weight": ("blk.2.nextn.eh_proj.weight", 256, 512),
    "mtp.pre_fc_norm_embedding.weight": ("blk.2.nextn.enorm.weight", 256),
    "mtp.pre_fc_norm_hidden.weight": ("blk.2.nextn.hnorm.weight", 256),
    "mtp.norm.weight": ("blk.2.nextn.shared_head_norm.weight", 256),
}
# The axis that ends with the value heads, and a head's size on it.
VALUE_HEADS = {
    "attn_qkv.weight": (0, 32),
    "attn_gate.weight": (0, 32),
    "ssm_conv1d.weight": (0, 32),
    "ssm_out.weight": (1, 32),
    "ssm_alpha.weight": (0, 1),
    "ssm_beta.weight": (0, 1),
    "ssm_a": (0, 1),
    "ssm_dt.bias": (0, 1),
}
# GGUF's head h has key head h mod 2. In the checkpoint, heads 0 to 2 have the first key head.
TILED = (0, 3, 1, 4, 2, 5)


def _table(dense):
    table = dict(_OUTER)
    blocks = (("model.layers.0", _DELTA), ("model.layers.1", _ATTENTION), ("mtp.layers.0", _ATTENTION))
    for layer, (prefix, mixer) in enumerate(blocks):
        for name, (ours, *shape) in (_NORMS | mixer | (_DENSE if dense else _MOE)).items():
            table[f"{prefix}.{name}"] = (f"blk.{layer}.{ours}", *shape)
    return table


def random_checkpoint(dense=False):
    generator = torch.Generator().manual_seed(0)
    return {
        name: (0.05 * torch.randn(shape, generator=generator)).bfloat16() for name, (_, *shape) in _table(dense).items()
    }


def tokenizer_json(metadata):
    """The tokenizer of a GGUF header, as the tokenizers package saves it."""
    tokens, types = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]
    words = r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}|\s+"
    return {
        "added_tokens": [
            {"id": token, "content": tokens[token], "special": kind == 3}
            for token, kind in enumerate(types)
            if kind in (3, 4)
        ],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "Split", "pattern": {"Regex": words}}]},
        "model": {
            "type": "BPE",
            "vocab": {tokens[token]: token for token, kind in enumerate(types) if kind == 1},
            "merges": [merge.split(" ") for merge in metadata["tokenizer.ggml.merges"]],
        },
    }


def save_tokenizer(metadata, folder):
    eos = metadata["tokenizer.ggml.tokens"][metadata["tokenizer.ggml.eos_token_id"]]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer_json(metadata)))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": eos}))
    return folder


def in_mlx_layout(tensors):
    """As mlx-lm saves them, but with the draft kept."""
    moved = {}
    for name, values in tensors.items():
        if "norm" in name and "linear_attn" not in name:
            values = values + 1
        moved[f"language_model.{name}"] = values.transpose(1, 2) if "conv1d" in name else values
    return moved


def reordered(values, role, order):
    axis, size = VALUE_HEADS[role]
    before, *heads = values.split([values.shape[axis] - 6 * size] + [size] * 6, axis)
    return torch.cat([before, *(heads[head] for head in order)], axis)


def convert(tensors, file, order=TILED):
    """Replace the tensors of an `Editable`: matrices in Q8_0, experts in Q4_0, and the rest in F32."""
    table, file.tensors = _table(dense="model.layers.0.mlp.up_proj.weight" in tensors), {}
    for name, saved in tensors.items():
        ours, values = table[name][0], saved.float().squeeze()
        role = ours.split(".", 2)[-1]
        if role in VALUE_HEADS:
            values = reordered(values, role, order)
        if role == "ssm_a":
            values = -values.exp()
        if ours.endswith("norm.weight") and role != "ssm_norm.weight":
            values = values + 1
        file.put(ours, values, "F32" if min(values.shape[-2:]) < 32 else ("F32", "Q8_0", "Q4_0")[values.ndim - 1])


def save(tensors, folder, config=CONFIG):
    folder.mkdir(exist_ok=True)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def read_saved(checkpoint, name, device="cpu"):
    """A whole weight under its text-only name, decoded to float32 and otherwise as the checkpoint holds it."""
    weight = checkpoint.weights[name if name in checkpoint.weights else f"{name}.weight"]
    rows = np.arange(weight.shape[-2] if len(weight.shape) > 1 else 1)
    places = range(weight.shape[0]) if len(weight.shape) == 3 else [None]
    return torch.stack([decode(weight, rows, place, device) for place in places]).reshape(weight.shape)
