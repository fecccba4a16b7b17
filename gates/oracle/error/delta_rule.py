"""The gated delta rule, with its rounding error.

An error in the state lies along the keys that wrote it, where a like query reads all of it and a like key erases it.
So the error is followed as a covariance between key channels, times a profile over value channels, and not element by
element. Shapes: R rows, H value heads, V and K a head's value and key channels.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tapgate.gates import pins
from tapgate.gates.oracle import ops
from tapgate.gates.oracle.error.estimate import Estimate, concat
from tapgate.gates.oracle.error.precision import F32, FLOATS, Precision, rounding, summing, underflow, unit

STATES_AT_ONCE = 1 << 20  # elements, on a CPU; a GPU takes eight times as many
_TINY = 1e-300


@dataclass(frozen=True)
class State(Estimate):
    """A recurrent state [H, V, K] that the oracle computed."""

    covariance: Tensor  # [H, K, K], summed over V


@dataclass(frozen=True)
class Scan(Estimate):
    """The rule's output [R, H, V], with the state after the last row."""

    state: Estimate


@dataclass(frozen=True)
class _Carry:
    state: Tensor
    covariance: Tensor
    profile: Tensor  # [H, V]: in proportion to each value channel's variance
    drift: Tensor  # [H]: the norm of the error that wrong decays left. It scales the state, and adds up linearly


def delta_rule(
    state: Estimate,
    q: Estimate,
    k: Estimate,
    v: Estimate,
    gate: Estimate,
    beta: Estimate,
    precision: Precision,
    update: ops.Update = ops.delta_step,
) -> Scan:
    """`ops.delta_rule`, with q and k already given to each value head."""
    covariance = state.covariance if isinstance(state, State) else state.variance.sum(1).diag_embed()
    carry = _Carry(state.value, covariance, state.variance.sum(2), state.value.new_zeros(len(state.value)))
    dot = summing(q.value.shape[-1]) + unit(precision.working) ** 2 / 3
    q, k, v = (x.widened(x.value.square() * dot) for x in (q, k, v))
    decay = _decay(gate)
    step = max(1, STATES_AT_ONCE * (8 if state.value.is_cuda else 1) // state.value.numel())
    outputs = []
    for start in range(0, len(v.value), step):
        rows = slice(start, start + step)
        output, carry = _rows(carry, q[rows], k[rows], v[rows], decay[rows], beta[rows], dot, precision, update)
        outputs.append(output)
    out, scale = concat(outputs), 1 / math.sqrt(q.value.shape[-1])
    variance = scale**2 * out.variance + precision.result((scale * out.value).square(), times=pins.SCALED_ROUNDINGS)
    return Scan(scale * out.value, variance, _settled(carry, precision))


def _decay(gate: Estimate) -> Estimate:
    """exp(gate). A chunked kernel takes it from differences of running sums, and errs in proportion to those."""
    rounded = F32 * (pins.FUNCTION_UNITS + gate.value.abs().cumsum(0))
    reach = pins.SECANT_SIGMAS * (gate.variance + rounded.square()).sqrt()
    decay = gate.value.exp()
    change = ((gate.value + reach).clamp(max=0).exp() - decay).maximum(decay - (gate.value - reach).exp())
    return Estimate(decay, (change / pins.SECANT_SIGMAS).square())


def _read(states: Tensor, x: Tensor) -> Tensor:
    return (states @ x[..., None])[..., 0]


def _rows(
    carry: _Carry,
    q: Estimate,
    k: Estimate,
    v: Estimate,
    decay: Estimate,
    beta: Estimate,
    dot: float,
    precision: Precision,
    update: ops.Update,
) -> tuple[Estimate, _Carry]:
    history = [carry.state]
    for row in zip(k.value, v.value, decay.value, beta.value, strict=True):
        history.append(update(history[-1], *row))
    states = torch.stack(history)
    squares = states.square()
    by_value, by_key = squares.sum(3), squares.sum(2)
    norms = by_key.sum(-1).sqrt()
    out = _read(states[1:], q.value)

    # What each row adds to the error: in the value that it writes along k, and element by element.
    a, b, of_a = decay.value[..., None], beta.value[..., None], decay.variance[..., None]
    recalled = _read(states[:-1], k.value)
    miss = v.value - a * recalled
    of_miss = v.variance + a**2 * _read(squares[:-1], k.variance) + (a**2 * dot + of_a) * recalled.square()
    along_key = b**2 * of_miss + (beta.variance[..., None] + b**2 * dot) * miss.square()
    written = (b * miss).square()
    stored = (
        pins.STATE_UPDATE_ROUNDINGS * F32**2 / 3
        + unit(FLOATS[precision.state]) ** 2 / 3
        + unit(precision.working) ** 2 / 3
    )
    floor = max(underflow(FLOATS[precision.state]), underflow(precision.working)) ** 2
    stored_before = a**2 * F32**2 + of_a
    on_keys = written.sum(-1, keepdim=True) * k.variance + stored * by_key[1:] + stored_before * by_key[:-1]
    on_values = written * k.variance.sum(-1, keepdim=True) + stored * by_value[1:] + stored_before * by_value[:-1]

    seen, covariance = _follow(
        carry.covariance, q.value, k.value, a, b, along_key.sum(-1), on_keys + floor * v.value.shape[-1]
    )
    profile = _decayed(carry.profile, along_key * k.value.square().sum(-1, keepdim=True) + on_values + floor, a**2)
    drift = _decayed(carry.drift, decay.variance.sqrt() * norms[:-1], decay.value)

    # Repeated tokens repeat their errors, which then scale the output as a whole, as a wrong decay does.
    repeated = v.variance.sum(-1) / v.value.square().sum(-1).clamp(min=_TINY)
    relative = ((drift / norms[1:].clamp(min=_TINY)).square() + repeated).clamp(max=1) + dot
    variance = _shares(profile) * seen[..., None] + _read(squares[1:], q.variance) + relative[..., None] * out.square()
    variance += of_a * _read(states[:-1], q.value).square()
    return Estimate(out, variance), _Carry(history[-1], covariance, profile[-1], drift[-1])


def _follow(
    covariance: Tensor, q: Tensor, k: Tensor, a: Tensor, b: Tensor, along_key: Tensor, on_keys: Tensor
) -> tuple[Tensor, Tensor]:
    """C <- a^2 (I - b k k') C (I - b k k') + along_key k k' + diag(on_keys) for each row: q' C q [R, H], and C."""
    seen = []
    columns = (q[..., None], k[..., None], a[..., None].square(), b[..., None], along_key[..., None, None] / 2, on_keys)
    for query, key, kept, beta, half_added, diagonal in zip(*columns, strict=True):
        covariance = covariance * kept
        pulled = beta * (covariance @ key)
        side = torch.addcmul(half_added, beta, key.mT @ pulled, value=0.5) * key - pulled
        covariance.addcmul_(side, key.mT).addcmul_(key, side.mT).diagonal(dim1=1, dim2=2).add_(diagonal)
        seen.append(query.mT @ covariance @ query)
    return torch.stack(seen)[..., 0, 0].clamp(min=0), covariance


def _decayed(total: Tensor, added: Tensor, decay: Tensor) -> Tensor:
    """The running total <- total * decay + added, after each row."""
    totals = []
    for term, factor in zip(added, decay, strict=True):
        total = torch.addcmul(term, total, factor)
        totals.append(total)
    return torch.stack(totals)


def _shares(profile: Tensor) -> Tensor:
    return profile / profile.sum(-1, keepdim=True).clamp(min=_TINY)


def _settled(carry: _Carry, precision: Precision) -> State:
    state, squares = carry.state, carry.state.square()
    scaled = (carry.drift.square() / squares.sum((1, 2)).clamp(min=_TINY)).clamp(max=1)[:, None, None]
    by_key = carry.covariance.diagonal(dim1=1, dim2=2).clamp(min=0)
    variance = _shares(carry.profile)[:, :, None] * by_key[:, None, :] + scaled * squares
    return State(
        state, variance + rounding(squares, FLOATS[precision.state]), carry.covariance + scaled * (state.mT @ state)
    )
