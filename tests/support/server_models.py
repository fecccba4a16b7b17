"""Models for the server gate's tests."""

import json

import torch
from safetensors.torch import save_file

from tapgate.model.file import open_model
from tapgate.model.text.tokenizer import Tokenizer
from tapgate.refsets.defaults import MODEL
from tapgate.tools.fixture import tiny_model

SMALL = {
    "width": 96, "ffn_width": 64, "expert_width": 64, "experts": 5, "key_heads": 1, "value_heads": 3, "delta_dim": 32,
    "heads": 2, "kv_heads": 1, "head_dim": 32, "rope_dims": 16, "vocab": 301,
}  # fmt: skip
DENSE = {
    "vocab_size": 1024, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32,
    "num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_key_heads": 1, "linear_num_value_heads": 2,
    "linear_key_head_dim": 32, "linear_value_head_dim": 32, "initializer_range": 0.15, "eos_token_id": 0,
    "layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}  # fmt: skip


def small_model(path, seed=0):
    return tiny_model(path, "Q8_0", realistic=True, seed=seed, **SMALL)


def dense_checkpoint(folder):
    """Random, in bf16, with the embedded model's tokenizer. On a CPU, MLX runs experts only in f32."""
    import transformers

    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**DENSE)).bfloat16()
    network.lm_head.weight.data *= 3  # so that some tokens are much likelier than others
    folder.mkdir(exist_ok=True)
    save_file(network.state_dict(), folder / "model.safetensors")
    config = {"model_type": "qwen3_5", "text_config": network.config.to_dict() | DENSE}
    (folder / "config.json").write_text(json.dumps(config))
    bpe = Tokenizer(open_model(MODEL).metadata)._bpe
    transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<|endoftext|>").save_pretrained(folder)
    return open_model(folder)
