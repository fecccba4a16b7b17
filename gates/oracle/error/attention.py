"""Attention over a cache, with its rounding error."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tapgate.gates import pins
from tapgate.gates.oracle import ops
from tapgate.gates.oracle.error.estimate import Estimate, concat, softmax_spread
from tapgate.gates.oracle.error.precision import (
    F16,
    F32,
    FLOATS,
    Precision,
    absorbed,
    eight_bit,
    rounding,
    underflow,
    unit,
)

SCORES_AT_ONCE = 1 << 22


def attention(
    q: Estimate, keys: Sequence[Estimate], values: Sequence[Estimate], scale: float, precision: Precision
) -> Estimate:
    """q [R, H, D] over runs of keys and values [T, KV heads, D], not yet rounded for the cache. q's rows are last."""
    kv_heads = keys[0].value.shape[1]
    rows, group = len(q.value), q.value.shape[1] // kv_heads
    heads = []
    for head in range(kv_heads):
        k, v = (_cached(concat([run[:, head] for run in runs]), precision) for runs in (keys, values))
        queries = _operand(q[:, head * group : (head + 1) * group], precision)
        if precision.kv == "q8_0":
            queries = queries.widened(_q8_0(queries.value))
        earlier = len(k.value) - rows
        step = max(1, SCORES_AT_ONCE // (group * len(k.value)))
        blocks = []
        for start in range(0, rows, step):
            seen = earlier + min(rows, start + step)
            blocks.append(_attend(queries[start : start + step], k[:seen], v[:seen], scale, precision))
        heads.append(concat(blocks))
    return concat(heads, 1)


def _operand(x: Estimate, precision: Precision) -> Estimate:
    return x.widened(rounding(x.value.square(), precision.attention_operands, times=pins.OPERAND_ROUNDINGS))


def _q8_0(x: Tensor) -> Tensor:
    """llama.cpp may rotate a head first, which spreads the error evenly over its channels."""
    blocks = eight_bit(x, 32)
    return blocks + blocks.mean(-1, keepdim=True) + x.square().mean(-1, keepdim=True) / 127**2 / 3


def _cached(x: Estimate, precision: Precision) -> Estimate:
    if precision.kv == "q8_0":
        return _operand(x.widened(_q8_0(x.value)), precision)
    dtype = FLOATS[precision.kv]
    stored = rounding(x.value.square(), dtype)
    if precision.exact_cache:  # only a value that was known exactly is known to round one way
        x = Estimate(
            x.value.to(dtype).double(), torch.where(x.variance > 0, x.variance + pins.CACHE_ROUNDINGS * stored, 0)
        )
    else:
        x = x.widened(stored)
    return _operand(x, precision) if unit(precision.attention_operands) > unit(dtype) else x


def _attend(q: Estimate, k: Estimate, v: Estimate, scale: float, precision: Precision) -> Estimate:
    """q [R, group, D] over one KV head's k and v [T, D]."""
    out = ops.attention(q.value, k.value[:, None], v.value[:, None], scale)
    q, o = q.map(lambda x: x.transpose(0, 1)), out.transpose(0, 1)
    cached, width = k.value.shape
    operands = precision.attention_operands

    scores = scale * q.value @ k.value.T
    dot = precision.accumulating(width)
    q_squares = q.value.square()
    of_scores = (q.variance + q_squares * dot) @ k.value.square().T + (q_squares + q.variance) @ k.variance.T
    of_scores = (
        scale**2 * of_scores + precision.result(scores.square(), times=pins.SCALED_ROUNDINGS) + scores.square() * dot
    )
    log = ops.hide_future(scores).log_softmax(-1)
    p = log.exp()
    of_scores += (F32 * (pins.FUNCTION_UNITS - log.clamp(min=-100))).square()
    of_p = softmax_spread(log, of_scores) * p

    # A score's error moves the output along v - o.
    v_squares, o_squares, p_squares = v.value.square(), o.square(), p.square()
    moved = of_p @ v_squares - 2 * o * (of_p @ v.value) + o_squares * of_p.sum(-1, keepdim=True)
    summed = precision.accumulating(cached) + unit(operands) ** 2 / 3
    floor = underflow(operands) ** 2
    if precision.activations == "ggml":
        summed += F16**2 * (1 + pins.SUM_GROWTH * cached)  # it may sum in f16, a term at a time
    weighted = (p_squares * summed + floor * (p > 0)) @ v_squares + p_squares @ v.variance + o_squares * summed

    # Repeated tokens repeat their errors, which then do not average out: they scale the output as a whole.
    of_values = (p @ v.variance.sum(-1, keepdim=True)) / (p @ v_squares.sum(-1, keepdim=True)).clamp(min=1e-300)
    repeated = (
        (p * (1 - p) * of_scores).sum(-1, keepdim=True) + (1 - p_squares.sum(-1, keepdim=True)) * of_values
    ).clamp(0, 1)

    variance = moved.clamp(min=0) + weighted + o_squares * (repeated + absorbed(p)) + floor * pins.SUM_GROWTH * cached
    return Estimate(out, (variance + precision.result(o_squares, f32_units=pins.FUNCTION_UNITS)).transpose(0, 1))
