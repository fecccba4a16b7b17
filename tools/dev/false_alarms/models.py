"""The models that the engines run: generated GGUF files, and any GGUF file's trunk as a checkpoint."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from tapgate.gates.oracle.weights import Weights
from tapgate.model.arch import qwen35
from tapgate.model.arch.architecture import Origin
from tapgate.model.errors import BadInput
from tapgate.model.file import ModelFile
from tapgate.model.files.hf.sources import Tiling
from tapgate.model.spec import Spec
from tapgate.tools.fixture import tiny_model

MOST_WEIGHTS = 1 << 30  # of a model that is made into a checkpoint, in memory

FIXTURES: dict[str, dict[str, Any]] = {
    "outliers": {"outliers": True},
    "realistic": {"realistic": True, "layers": 4, "experts": 16, "experts_used": 4},
    "realistic-dense": {"realistic": True, "experts": 0, "value_heads": 6, "seed": 1},
}


def write_fixture(folder: Path, name: str) -> ModelFile:
    return tiny_model(folder / f"{name}.gguf", vocab=1024, **FIXTURES[name])


def write_checkpoint(folder: Path, model: ModelFile) -> Path:
    """In bf16 and in the released layout, so that transformers and mlx-lm load it. It has no draft and no tokenizer."""
    spec = model.spec
    if spec.architecture not in (qwen35.MOE.name, qwen35.DENSE.name) or spec.yarn:
        raise BadInput(f"{model.path} cannot be made into a checkpoint: give its checkpoint with -m")
    shapes = qwen35.outer_shapes(spec) | qwen35.layer_shapes(spec)
    if sum(map(math.prod, shapes.values())) > MOST_WEIGHTS:
        raise BadInput(f"{model.path} has over {MOST_WEIGHTS:,} weights: give its checkpoint with -m")
    weights, origins = Weights(model, "cpu"), {name: qwen35.origin(name, spec) for name in shapes}
    saved = {origin.name: _as_saved(weights.whole(name), origin, spec) for name, origin in origins.items()}
    for gate in [name for name in saved if name.endswith("experts.gate_proj")]:
        saved[gate.replace("gate", "gate_up")] = torch.cat([saved.pop(gate), saved.pop(gate.replace("gate", "up"))], 1)
    path = folder / model.path.stem
    path.mkdir()
    save_file(saved, path / "model.safetensors")
    (path / "config.json").write_text(json.dumps(_config(spec)))
    return path


def quantize_with_mlx(folder: Path, checkpoint: Path) -> Path:
    """To 4 bits, as mlx-lm's converter does."""
    from mlx_lm import utils

    from tapgate.tools.adapters.mlx import load_checkpoint

    network, config = utils.quantize_model(*load_checkpoint(checkpoint), group_size=64, bits=4)
    path = folder / f"{checkpoint.name}-4bit"
    utils.save_model(path, network)
    utils.save_config(config, path / "config.json")
    return path


def _as_saved(values: Tensor, origin: Origin, spec: Spec) -> Tensor:
    """Undo what llama.cpp's converter does."""
    if origin.value_heads:
        axis = 0 if origin.value_heads == "rows" else -1
        tiling = Tiling(spec.key_heads, spec.value_heads, 1 if origin.per_head else spec.delta_dim)
        values = values.index_select(axis, torch.from_numpy(tiling.order(values.shape[axis])).argsort())
    if origin.name.endswith("conv1d.weight"):
        values = values[:, None]
    if origin.plus_one:  # mlx-lm adds the 1 in the saved type, and bf16 would then be an error in an f32 run
        return (values - 1).bfloat16().float()
    return (values.neg().log() if origin.negative_exp else values).bfloat16().contiguous()


def _config(spec: Spec) -> dict[str, Any]:
    moe = {
        "model_type": "qwen3_5_moe_text",
        "num_experts": spec.experts,
        "num_experts_per_tok": spec.experts_used,
        "moe_intermediate_size": spec.expert_width,
        "shared_expert_intermediate_size": spec.ffn_width,
    }
    return (moe if spec.experts else {"model_type": "qwen3_5_text", "intermediate_size": spec.ffn_width}) | {
        "vocab_size": spec.vocab,
        "hidden_size": spec.width,
        "max_position_embeddings": spec.context,
        "rms_norm_eps": spec.eps,
        "num_hidden_layers": spec.layers,
        "layer_types": ["linear_attention" if recurrent else "full_attention" for recurrent in spec.recurrent],
        "full_attention_interval": (*spec.recurrent, False).index(False) + 1,  # mlx-lm reads only this
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_dim,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": spec.rope_base,
            "partial_rotary_factor": spec.rope_dims / spec.head_dim,
        },
        "linear_num_key_heads": spec.key_heads,
        "linear_num_value_heads": spec.value_heads,
        "linear_key_head_dim": spec.delta_dim,
        "linear_value_head_dim": spec.delta_dim,
        "linear_conv_kernel_dim": spec.conv_width,
        "tie_word_embeddings": False,
    }
