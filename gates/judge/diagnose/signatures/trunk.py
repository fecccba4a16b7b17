"""Faults in the arithmetic of a layer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tapgate.gates.judge.diagnose.signatures.fault import (
    NORMS,
    ROPES,
    Change,
    Fault,
    gains_plus,
    instead,
    rope_of,
    then,
)
from tapgate.gates.oracle import ops
from tapgate.gates.oracle.error.estimate import Estimate
from tapgate.gates.oracle.graph.nodes import Context, Node, Op, Stage
from tapgate.gates.oracle.weights.dequant import dequantize
from tapgate.model.file import ModelFile
from tapgate.model.spec import Spec

_Q5_K_BYTES = 176


def _l2_norm(divisor: Callable[[Tensor, float], Tensor]) -> Change:
    """Divide q or k by divisor(its squares, epsilon)."""

    def change(node: Node, stage: Stage, model: ModelFile) -> Node:
        spec = model.spec
        first = spec.key_heads if node.op == "k_conv_predelta" else 0

        def compute(c: Context, mixed: Estimate) -> Estimate:
            squares = mixed.heads(spec.delta_dim).value[:, first : first + spec.key_heads].square()
            factor = (squares.sum(-1, keepdim=True) + spec.eps).sqrt() / divisor(squares, spec.eps)
            y = node.compute(c, mixed).heads(spec.delta_dim)
            return Estimate(y.value * factor, y.variance * factor.square()).flat()

        return replace(node, compute=compute)

    return change


def _clamped(squares: Tensor, eps: float) -> Tensor:
    return squares.sum(-1, keepdim=True).sqrt().clamp(min=eps)


def _of_mean(squares: Tensor, eps: float) -> Tensor:
    return (squares.mean(-1, keepdim=True) + eps).sqrt()


def _delta_rule_with(**fields: Any) -> Change:
    def change(node: Node, stage: Stage, model: ModelFile) -> Node:
        right: Any = node.compute
        return replace(node, compute=replace(right, **fields))

    return change


def _delta_output_in_f16(node: Node, stage: Stage, model: ModelFile) -> Node | None:
    """An attention layer's projection has the same name."""
    is_delta = stage.layer < model.spec.layers and model.spec.recurrent[stage.layer]
    return then(lambda x: x.half().double())(node, stage, model) if is_delta else None


def _bf16(x: Tensor) -> Tensor:
    return x.bfloat16().double()


def _step_in_bf16(*row: Tensor) -> Tensor:
    return _bf16(ops.delta_step(*row))


def _as_q4_k(skipped: range) -> Change:
    """Decode Q5_K blocks as Q4_K ones, which are 32 bytes shorter."""
    kept = [index for index in range(_Q5_K_BYTES) if index not in skipped]

    def decode(packed: Tensor, stored: str) -> Tensor:
        return dequantize(packed.unflatten(-1, (-1, _Q5_K_BYTES))[..., kept].flatten(-2), "Q4_K")

    def misread(right: Op, c: Context, *inputs: Estimate) -> Estimate:
        return right(replace(c, weights=c.weights.decoded_by(decode)), *inputs)

    def change(node: Node, stage: Stage, model: ModelFile) -> Node | None:
        matrices = f"blk.{stage.layer}.ffn_{node.op.removeprefix('ffn_moe_')}_exps.weight"
        return instead(misread)(node, stage, model) if model.tensors[matrices].type == "Q5_K" else None

    return change


def _z_unwritten(third: Callable[[Tensor, Spec], Tensor]) -> Change:
    """Zero the value heads that are the third of their key head."""

    def wrong(right: Op, c: Context, x: Estimate) -> Estimate:
        z = right(c, x).heads(c.spec.delta_dim)
        written = third(torch.arange(c.spec.value_heads, device=z.value.device), c.spec) != 2
        return z.map(lambda t: t * written[:, None]).flat()

    return instead(wrong)


def _partly_rotary(spec: Spec) -> bool:
    return spec.rope_dims < spec.head_dim


_L2 = ("q_conv_predelta", "k_conv_predelta")
_BF16_STATE = "state_in_bf16"

FAULTS = (
    Fault("l2_norm_clamps", _L2, _l2_norm(_clamped)),
    Fault("l2_norm_takes_the_mean", _L2, _l2_norm(_of_mean)),
    Fault(
        "value_heads_read_as_grouped",
        ("delta_rule",),
        _delta_rule_with(share_heads=ops.group_heads),
        possible=lambda spec: 1 < spec.key_heads < spec.value_heads and not spec.grouped_value_heads,
    ),
    Fault(
        "value_heads_read_as_tiled",
        ("delta_rule",),
        _delta_rule_with(share_heads=ops.tile_heads),
        possible=lambda spec: 1 < spec.key_heads < spec.value_heads and spec.grouped_value_heads,
    ),
    Fault("norm_gains_get_one_twice", NORMS, gains_plus(1)),
    Fault(
        "rope_frequencies_from_head_width",
        ROPES,
        rope_of(lambda spec: replace(spec, rope_base=spec.rope_base ** (spec.rope_dims / spec.head_dim))),
        possible=_partly_rotary,
    ),
    Fault(
        "rope_turns_the_whole_head",
        ROPES,
        rope_of(lambda spec: replace(spec, rope_dims=spec.head_dim)),
        possible=_partly_rotary,
    ),
    Fault("delta_output_in_f16", ("attn_output",), _delta_output_in_f16, rounds=True),
    Fault(_BF16_STATE, ("new_state",), then(_bf16), rounds=True),
    Fault(_BF16_STATE, ("state_predelta",), then(_bf16), rounds=True),
    Fault(_BF16_STATE, ("delta_rule",), _delta_rule_with(update=_step_in_bf16), shows_at="new_state", rounds=True),
    *(
        Fault("q5_k_experts_decoded_as_q4_k", ("ffn_moe_gate", "ffn_moe_up", "ffn_moe_down"), _as_q4_k(skipped))
        for skipped in (range(16, 48), range(144, _Q5_K_BYTES))  # the fifth bits, or the block's end
    ),
    *(
        Fault(
            "every_third_z_never_written",
            ("z",),
            _z_unwritten(third),
            possible=lambda spec: spec.value_heads == 3 * spec.key_heads,
        )
        for third in (lambda head, spec: head % 3, lambda head, spec: head // spec.key_heads)  # grouped, or tiled
    ),
)
