"""Faults of the trunk that have shipped in other engines."""

from typing import Any

import torch
import triton.language as tl

from tapgate.gates.mutants.catalogue.known import known_fault
from tapgate.gates.mutants.gate_parts import TRUNK
from tapgate.gates.mutants.inject import Original, add_one, corrupt_weights, misread_model, wrap_method
from tapgate.gates.mutants.kernel_edit import kernel_functions, replace_kernel_fn
from tapgate.gates.mutants.models import with_packed, with_spec
from tapgate.model.engine import decode_pass
from tapgate.model.file import ModelFile
from tapgate.model.files.gguf.types import TYPES

_delta_step = kernel_functions()["delta_step"]


def _l2_clamped(x: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return x * (1.0 / tl.maximum(tl.sqrt(tl.sum(x * x, axis=-1, keep_dims=True)), eps))


def _l2_of_the_mean(x: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return x * (1.0 / tl.sqrt(tl.sum(x * x, axis=-1, keep_dims=True) / x.shape[len(x.shape) - 1] + eps))


def _tiled_key_head(value_head: tl.tensor, KEY_HEADS: tl.constexpr, ADJACENT: tl.constexpr) -> tl.tensor:
    return value_head % KEY_HEADS


def _delta_step_with_f16_output(
    state: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    strength: tl.tensor,
    log_decay: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tuple:
    state, out = _delta_step(state, q, k, v, strength, log_decay, DIM)
    return state, out.to(tl.float16).to(tl.float32)


def _store_state_in_bf16(original: Original, layer: Any, *buffers: Any) -> None:
    original(layer, *buffers)
    layer.states.copy_(layer.states.to(torch.bfloat16))


def _leave_every_third_z(original: Original, layer: Any, batch: Any, rows: Any, operand: Any) -> None:
    rows.z.unflatten(1, (layer.value_heads, -1))[:, 2::3] = 0
    original(layer, batch, rows, operand)


def _frequencies_from_head_width(model: ModelFile) -> ModelFile:
    spec = model.spec
    return with_spec(model, rope_base=spec.rope_base ** (spec.rope_dims / spec.head_dim))


def _q5_k_as_q4_k(model: ModelFile) -> ModelFile:
    """The two share their scales' layout, so the first bytes of each block read as a plausible Q4_K block."""
    misread = {}
    for name, stored in model.tensors.items():
        if stored.type == "Q5_K":
            blocks = model.raw(name).reshape(*stored.shape[:-1], -1, TYPES["Q5_K"].nbytes)
            misread[name] = blocks[..., : TYPES["Q4_K"].nbytes].reshape(*stored.shape[:-1], -1)
    return with_packed(model, misread, "Q4_K")


_ZERO_CENTRED = (
    ".attn_norm.weight",
    "post_attention_norm.weight",
    "q_norm.weight",
    "k_norm.weight",
    "output_norm.weight",
)

MUTANTS = (
    known_fault(
        "l2_norm_clamps", "q_conv_predelta-0",
        replace_kernel_fn("l2_normalize", _l2_clamped),
        TRUNK, "ggml-org/llama.cpp#28068",
    ),
    known_fault(
        "l2_norm_takes_the_mean", "q_conv_predelta-0",
        replace_kernel_fn("l2_normalize", _l2_of_the_mean),
        TRUNK, "1bit-MONSTER/1bit-MONSTER#2134",
    ),
    known_fault(
        "value_heads_read_as_grouped", "attn_output-0",
        misread_model(lambda model: with_spec(model, grouped_value_heads=True)),
        TRUNK, "sbryngelson/ANEForge#51",
    ),
    known_fault(
        "value_heads_read_as_tiled", "attn_output-0",
        replace_kernel_fn("key_head_of", _tiled_key_head),
        TRUNK, None, model="grouped value heads",
    ),
    known_fault(
        "norm_gains_get_one_twice", "attn_norm-0",
        corrupt_weights(add_one, *_ZERO_CENTRED),
        TRUNK, "ml-explore/mlx-swift-lm#598",
    ),
    known_fault(
        "rope_frequencies_from_head_width", "Qcur-3",
        misread_model(_frequencies_from_head_width),
        TRUNK, "pie-project/pie#603",
    ),
    known_fault(
        "rope_turns_the_whole_head", "Qcur-3",
        misread_model(lambda model: with_spec(model, rope_dims=model.spec.head_dim)),
        TRUNK, "AI-Hypercomputer/maxtext#4764",
    ),
    known_fault(
        "delta_output_in_f16", "attn_output-0",
        replace_kernel_fn("delta_step", _delta_step_with_f16_output),
        TRUNK, "vllm-project/vllm#54146",
    ),
    known_fault(
        "state_in_bf16", "new_state-0",
        wrap_method(decode_pass, "delta_decode", _store_state_in_bf16),
        TRUNK, "ollama/ollama#15865",
    ),
    known_fault(
        "q5_k_experts_decoded_as_q4_k", "ffn_moe_down-0",
        misread_model(_q5_k_as_q4_k),
        TRUNK, "gittensor-ai-lab/sparkinfer#224",
    ),
    known_fault(
        "every_third_z_never_written", "z-0",
        wrap_method(decode_pass, "delta_decode", _leave_every_third_z),
        TRUNK, "vllm-project/vllm-xpu-kernels#399", model="3 value heads per key head",
    ),
)  # fmt: skip
