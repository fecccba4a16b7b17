"""Write a GGUF fixture of any architecture as a Hugging Face checkpoint, which transformers loads.

This undoes llama.cpp's converter by its own table of names, and shares none with tapgate's reader.
"""

import json
import re

import gguf
import numpy as np
import torch
from checkpoints import save_tokenizer
from safetensors.torch import save_file

CLASSES = {
    "qwen35": ("qwen3_5_text", "Qwen3_5ForCausalLM"),
    "qwen35moe": ("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"),
    "qwen3next": ("qwen3_next", "Qwen3NextForCausalLM"),
    "qwen4exp": ("qwen4_exp_text", "Qwen4ExpForCausalLM"),
}
# Applied in order to each of GGUF's names.
_RENAMES = (
    (r"hc_(attn|ffn|head)_|(?<=output_)hc_", r"hc_\1."),
    (r"(hc_\w*)\.norm", r"\1.hc_norm"),
    (r"(hc_\w*)\.(down|up)", r"\1.input_mix_weight_\2"),
    (r"\.inject", ".block_inject_weight"),
    (r"hc_attn", "attn_hyper_connection"),
    (r"hc_ffn", "mlp_hyper_connection"),
    (r"^output_hc_", "model.hyper_connection_mixer"),
    (r"hc_head", "hyper_connection_mixer"),
    (r"^token_embd", "model.embed_tokens"),
    (r"^output_norm", "model.norm"),
    (r"^output", "lm_head"),
    (r"^blk\.\d+\.nextn", "mtp"),
    (r"eh_proj", "fc"),
    (r"\.enorm", ".pre_fc_norm_embedding"),
    (r"\.hnorm", ".pre_fc_norm_hidden"),
    (r"shared_head_norm", "norm"),
    (r"attn_norm", "input_layernorm"),
    (r"post_attention_norm", "post_attention_layernorm"),
    (r"attn_qkv", "linear_attn.in_proj_qkv"),
    (r"attn_gate", "linear_attn.in_proj_z"),
    (r"ssm_(a|b)(lpha|eta)", r"linear_attn.in_proj_\1"),
    (r"ssm_a$", "linear_attn.A_log"),
    (r"ssm_dt.bias", "linear_attn.dt_bias"),
    (r"ssm_out", "linear_attn.out_proj"),
    (r"ssm_", "linear_attn."),
    (r"attn_([qk]_norm)", r"self_attn.\1"),
    (r"attn_([qkvo])(utput)?\.", r"self_attn.\1_proj."),
    (r"indexer\.([qk])_norm", r"indexer.\1_layernorm"),
    (r"indexer", "self_attn.indexer"),
    (r"ple_(key|value)", r"ple.\1_proj"),
    (r"ple_", "ple."),
    (r"ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
    (r"ffn_gate_inp", "mlp.gate"),
    (r"ffn_(\w+)_shexp", r"mlp.shared_expert.\1_proj"),
    (r"ffn_(\w+)_exps", r"mlp.experts.\1_proj"),
    (r"ffn_(\w+)", r"mlp.\1_proj"),
    (r"^blk", "model.layers"),
)
_TABLE = "per_layer_token_embd.weight"


def export(model, folder, dtype=torch.float32, shards=128):
    """`shards` is the number of the n-gram table's. Returns the folder."""
    folder.mkdir(exist_ok=True)
    tensors = {
        name: (values.to(dtype) if values.is_floating_point() else values).contiguous().clone()
        for name, values in tensors_of(model, shards).items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    tied = "lm_head.weight" not in tensors
    (folder / "config.json").write_text(json.dumps(config_of(model.spec, shards) | {"tie_word_embeddings": tied}))
    return save_tokenizer(model.metadata, folder) if "tokenizer.ggml.tokens" in model.metadata else folder


def config_of(spec, shards=128):
    model_type, class_name = CLASSES[spec.architecture]
    rope = {"rope_type": "default", "rope_theta": spec.rope_base}
    if spec.yarn:
        original = spec.yarn.original_context
        rope |= {"rope_type": "yarn", "factor": spec.yarn.factor, "original_max_position_embeddings": original}
    if spec.architecture != "qwen3next":
        rope["mrope_section"] = [len(range(axis, spec.rope_dims // 2, 3)) for axis in range(3)]
    config = {
        "model_type": model_type, "architectures": [class_name], "vocab_size": spec.vocab, "hidden_size": spec.width,
        "max_position_embeddings": spec.context, "rms_norm_eps": spec.eps, "num_hidden_layers": spec.layers,
        "layer_types": ["linear_attention" if delta else "full_attention" for delta in spec.recurrent],
        "num_attention_heads": spec.heads, "num_key_value_heads": spec.kv_heads, "head_dim": spec.head_dim,
        "rope_parameters": rope | {"partial_rotary_factor": spec.rope_dims / spec.head_dim},
        "linear_num_key_heads": spec.key_heads, "linear_num_value_heads": spec.value_heads,
        "linear_key_head_dim": spec.delta_dim, "linear_value_head_dim": spec.delta_dim,
        "linear_conv_kernel_dim": spec.conv_width, "intermediate_size": spec.ffn_width,
        "eos_token_id": spec.vocab - 1, "mtp_num_hidden_layers": int(spec.has_draft),
    }  # fmt: skip
    if spec.experts:
        config |= {
            "num_experts": spec.experts, "num_experts_per_tok": spec.experts_used, "norm_topk_prob": True,
            "moe_intermediate_size": spec.expert_width, "shared_expert_intermediate_size": spec.ffn_width,
        }  # fmt: skip
    if spec.streams:
        config |= {
            "output_gate_type": spec.delta_gate, "hc_count": spec.streams.count, "hc_lowrank": spec.streams.rank,
            "indexer_n_heads": spec.indexer.heads, "indexer_kv_heads": 1, "indexer_head_dim": spec.indexer.dim,
            "indexer_budget": spec.indexer.budget, "ple_layer_ids": [],
            "indexer_compress_ratio": max(*spec.key_blocks, spec.draft_key_block),
        }  # fmt: skip
    if ngram := spec.ngram:
        config |= {
            "ple_layer_ids": [ngram.layer + 1], "ple_embed_dim": ngram.width, "ple_conv_kernel_size": ngram.conv_width,
            "ngram_size": ngram.size, "heads_per_ngram": ngram.heads_per_size, "eos_token_id": ngram.eos,
            "ngram_vocab_size_base": ngram.moduli[0], "make_ngram_vocab_size_divisible_by": shards,
            "split_ngram_parts": shards,
        }  # fmt: skip
    return config


def tensors_of(model, shards=128):
    spec, tensors = model.spec, {}
    for name, stored in model.tensors.items():
        if stored.name == name:  # not an alias
            values = gguf.dequantize(np.array(model.raw(name)), gguf.GGMLQuantizationType[stored.type])
            tensors[_renamed(name, spec)] = _unconverted(name, torch.from_numpy(values).reshape(stored.shape), spec)
    if spec.architecture == "qwen3next":
        _fuse_delta_projections(tensors, spec)
    if spec.streams:
        _as_qwen4exp_saves(tensors, spec, shards)
    for name in [name for name in tensors if ".experts." in name]:
        tensors |= {name.replace("experts.", f"experts.{at}."): one for at, one in enumerate(tensors.pop(name))}
    return tensors


def _renamed(name, spec):
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name, count=1)
    return name.replace(f"model.layers.{spec.layers}.", "mtp.layers.0.")


def _grouped(values, spec, size):
    """The first axis ends with the value heads, each of `size`."""
    if spec.grouped_value_heads:
        return values
    start = len(values) - spec.value_heads * size
    heads = values[start:].unflatten(0, (-1, spec.key_heads, size)).transpose(0, 1)
    return torch.cat([values[:start], heads.flatten(0, 2)])


def _unconverted(name, values, spec):
    role = name.removesuffix(".weight").split(".", 2)[-1]
    if role in ("attn_qkv", "attn_gate", "ssm_conv1d"):
        values = _grouped(values, spec, spec.delta_dim)
    if role in ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt.bias"):
        values = _grouped(values, spec, 1)
    if role == "ssm_out":
        return _grouped(values.T, spec, spec.delta_dim).T
    if role == "ssm_a":
        return (-values).log()
    if "conv1d" in role:
        return values[:, None]
    return values - 1 if "norm" in role and role != "ssm_norm" else values


def _fuse_delta_projections(tensors, spec):
    keys = spec.key_heads * spec.delta_dim
    for prefix in [name.removesuffix("z.weight") for name in tensors if name.endswith("in_proj_z.weight")]:
        qkv, z, b, a = (tensors.pop(f"{prefix}{part}.weight") for part in ("qkv", "z", "b", "a"))
        for name, parts in {"qkvz": (qkv[:keys], qkv[keys : 2 * keys], qkv[2 * keys :], z), "ba": (b, a)}.items():
            by_key_head = [part.unflatten(0, (spec.key_heads, -1)) for part in parts]
            tensors[f"{prefix}{name}.weight"] = torch.cat(by_key_head, 1).flatten(0, 1)


def _as_qwen4exp_saves(tensors, spec, shards):
    for prefix in [name.removesuffix("q_proj.weight") for name in tensors if name.endswith("indexer.q_proj.weight")]:
        tensors[f"{prefix}index_qk_proj.weight"] = torch.cat([tensors.pop(f"{prefix}{x}_proj.weight") for x in "qk"])
    if spec.has_draft:
        tensors["mtp.fc_embedding.weight"], tensors["mtp.fc_hidden.weight"] = tensors.pop("mtp.fc.weight").chunk(2, 1)
    if ngram := spec.ngram:
        prefix = f"model.layers.{ngram.layer}.ple.ple_embedding"
        table = torch.cat([tensors.pop(_TABLE), torch.zeros(-ngram.rows % shards, ngram.dim)])
        tensors |= {f"{prefix}.ngram_embedding.shard_{at}.weight": rows for at, rows in enumerate(table.chunk(shards))}
        tensors[f"{prefix}.layer_multipliers"] = torch.tensor(ngram.multipliers)
        tensors[f"{prefix}.ngram_heads_offsets"] = torch.tensor(ngram.offsets)
        tensors[f"{prefix}.ngram_heads_vocab_sizes"] = torch.tensor(ngram.moduli)
