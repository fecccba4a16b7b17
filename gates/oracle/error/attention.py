"""Attention over a cache, with its rounding error."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tapgate.gates import pins
from tapgate.gates.oracle import ops
from tapgate.gates.oracle.error.estimate import Estimate, concat, softmax_deviation, spread
from tapgate.gates.oracle.error.matmul import weighted
from tapgate.gates.oracle.error.precision import (
    F16,
    F32,
    FLOATS,
    STEPS,
    Precision,
    absorbed,
    one_rounding,
    rounding,
    underflow,
    unit,
)
from tapgate.gates.oracle.error.selection import Selection
from tapgate.gates.oracle.weights import upload

SCORES_AT_ONCE = {"cuda": 1 << 22, "cpu": 1 << 18}  # few launches, or few cache misses
LEAST_ROWS = 16


def attention(
    q: Estimate,
    keys: Sequence[Estimate],
    values: Sequence[Estimate],
    tokens: Tensor,
    scale: float,
    precision: Precision,
    selection: Selection | None = None,
) -> Estimate:
    """q [R, H, D] over runs of keys and values [T, KV heads, D], not yet rounded for the cache. q's rows are last.

    Rows with the same one of the `tokens` [T] may have the same errors, which then do not average out.
    """
    kv_heads = keys[0].value.shape[1]
    rows, group = len(q.value), q.value.shape[1] // kv_heads
    kinds = upload(_first_rows(tokens), q.value.device)
    step = max(LEAST_ROWS, SCORES_AT_ONCE[q.value.device.type] // (group * len(tokens)))
    heads = []
    for head in range(kv_heads):
        k, v = (cached(concat([run[:, head] for run in runs]), precision) for runs in (keys, values))
        queries = _query(q[:, head * group : (head + 1) * group], precision)
        blocks = []
        for start in range(0, rows, step):
            seen = len(tokens) - rows + min(rows, start + step)
            own = slice(start, start + step)
            chosen = selection and selection.part(own, seen)
            blocks.append(_attend(queries[own], k[:seen], v[:seen], kinds[:seen], chosen, scale, precision))
        heads.append(concat(blocks))
    return concat(heads, 1)


def products(q: Estimate, k: Estimate, scale: float, precision: Precision) -> Estimate:
    """The scaled products [H, R, T] of q [R, H, D] with one head of keys [T, D], as they come from the cache."""
    return _scores(_query(q, precision).map(lambda x: x.transpose(0, 1)), k, scale, precision)


def _operand(x: Estimate, precision: Precision) -> Estimate:
    return x.widened(rounding(x.value.square(), precision.attention_operands, times=pins.OPERAND_ROUNDINGS))


def _query(q: Estimate, precision: Precision) -> Estimate:
    """Against a cache of 8 bits or fewer, a kernel may round the query to 8 bits too."""
    q = _operand(q, precision)
    if precision.kv == "fp8":
        return q.widened(rounding(q.value.square(), FLOATS["fp8"]))
    return q.widened(_in_blocks(q.value, STEPS["q8_0"])) if precision.kv in STEPS else q


def _in_blocks(x: Tensor, steps: int) -> Tensor:
    """ggml's blocks or MLX's groups. llama.cpp may rotate a head first, which spreads the error over its channels."""
    size, group = x.shape[-1], pins.CACHE_SCALE_GROUP
    peaks = torch.nn.functional.pad(x, (0, -size % group)).unflatten(-1, (-1, group)).abs().amax(-1)
    rotated = pins.ROTATED_PEAK**2 * x.square().mean(-1, keepdim=True)
    codes = peaks.square().maximum(rotated).repeat_interleave(group, -1)[..., :size] / steps**2 / 12
    return codes + rounding(x.square(), torch.float16)


def cached(x: Estimate, precision: Precision) -> Estimate:
    if precision.kv in STEPS:
        return _operand(x.widened(_in_blocks(x.value, STEPS[precision.kv])), precision)
    dtype = FLOATS[precision.kv]
    stored = rounding(x.value.square(), dtype)
    if precision.exact_cache:  # only a value that was known exactly is known to round one way
        uncertain = torch.where(x.variance > 0, x.variance + pins.CACHE_ROUNDINGS * stored, 0)
        x = Estimate(x.value.to(dtype).double(), uncertain)
    else:
        x = x.widened(stored)
    return _operand(x, precision) if unit(precision.attention_operands) > unit(dtype) else x


def _attend(
    q: Estimate,
    k: Estimate,
    v: Estimate,
    kinds: Tensor,
    selection: Selection | None,
    scale: float,
    precision: Precision,
) -> Estimate:
    """q [R, group, D] over one KV head's k and v [T, D]. `kinds` [T] is from `_first_rows`."""
    scores = _scores(q.map(lambda x: x.transpose(0, 1)), k, scale, precision)
    log = ops.hide_future(scores.value, selection.visible if selection else None).log_softmax(-1)
    p = log.exp()
    o = p @ v.value
    v_squares, o_squares = v.value.square(), o.square()

    # A score's error moves the output along v - o.
    of_scores = scores.variance + (F32 * (pins.FUNCTION_UNITS - log.clamp(min=-100))).square()
    of_p = softmax_deviation(log, of_scores)
    moved = spread(of_p * _by_token(of_p, kinds), v.value, o)
    if selection:
        moved += selection.swaps(scores.value, v.value, o)

    # What the values have in common, as a channel that hardly changes, may be wrong in all of them alike.
    weights = p * _by_token(p, kinds)
    relative = (v.variance.sum(-1, keepdim=True) / v_squares.sum(-1, keepdim=True).clamp(min=1e-300)).clamp(max=1)
    common = (p @ relative.sqrt()).square() * (1 - weights.sum(-1, keepdim=True)).clamp(min=0)

    variance = moved + weights @ v.variance + o_squares * common + _summed(p, v.value, o, precision)
    variance += precision.result(o_squares, f32_units=pins.FUNCTION_UNITS)
    return Estimate(o, variance).map(lambda x: x.transpose(0, 1))


def _scores(q: Estimate, k: Estimate, scale: float, precision: Precision) -> Estimate:
    """[group, R, T]."""
    scores, q_squares = scale * q.value @ k.value.T, q.value.square()
    dot = precision.accumulating(q.value.shape[-1])
    carried = weighted(q.variance + q_squares * dot, k.value.square().float())
    carried += weighted(q_squares + q.variance, k.variance.float())
    squares = scores.square()
    return Estimate(scores, scale**2 * carried + precision.result(squares, times=pins.SCALED_ROUNDINGS) + squares * dot)


def _first_rows(tokens: Tensor) -> Tensor:
    """For each row, the first row that has its token."""
    _, first, inverse = np.unique(tokens.numpy(), return_index=True, return_inverse=True)
    return torch.from_numpy(first[inverse])


def _by_token(p: Tensor, kinds: Tensor) -> Tensor:
    """For each of the T rows, the sum of p over all the rows that have its token."""
    return torch.zeros_like(p).index_add_(-1, kinds, p).index_select(-1, kinds)


def _summed(p: Tensor, v: Tensor, o: Tensor, precision: Precision) -> Tensor:
    """The variance of forming o = p @ v."""
    operands = FLOATS["fp8"] if precision.kv == "fp8" else precision.attention_operands
    squares = p.square() @ v.square() + o.square()
    floor = underflow(precision.attention_operands) ** 2 * ((p > 0).double() @ v.square() + pins.SUM_GROWTH * len(v))
    summed = squares * precision.accumulating(len(v), ggml=pins.SUM_GROWTH)
    if precision.sums_attention_in_f16:
        # Added one at a time to an f16 sum, small terms are cut short or lost, and that is a bias.
        roundoff = F16 * p.cumsum(-1)
        lost = p.where(p < roundoff, 0).sum(-1, keepdim=True)
        summed += (pins.HALF_SUM_BIAS * (1 + lost) * (p.minimum(roundoff) @ v)).square()
    if precision.accumulation != "f16":  # only a declaration lets a long sum's band grow without limit
        most = pins.LONG_SUM_DEVIATION**2 * squares.sum(-1, keepdim=True)
        summed *= (most / summed.sum(-1, keepdim=True).clamp(min=1e-300)).clamp(max=1)
    return summed + squares * one_rounding(operands) + o.square() * absorbed(p) + floor
