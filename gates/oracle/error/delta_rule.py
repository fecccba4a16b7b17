"""The gated delta rule, with its rounding error.

An error in the state lies along the keys that wrote it, where a like query reads all of it and a like key erases it.
So the error is followed as a covariance between key channels, times a profile over value channels, and not element by
element. Shapes: H value heads, R rows, V and K a head's value and key channels.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from tapgate.gates import pins
from tapgate.gates.oracle.chunked import BLOCK_ROWS, DeltaBlock
from tapgate.gates.oracle.error.estimate import Estimate, concat
from tapgate.gates.oracle.error.precision import (
    F32,
    FLOATS,
    Precision,
    one_rounding,
    rounding,
    summing,
    underflow,
)

_TINY = 1e-300


@dataclass(frozen=True)
class State(Estimate):
    """A recurrent state [H, V, K] that the oracle computed."""

    covariance: Tensor  # [H, K, K], summed over V


@dataclass(frozen=True)
class Scan(Estimate):
    """The rule's output [R, H, V], with the state after the last row."""

    state: Estimate


def delta_rule(
    state: Estimate, q: Estimate, k: Estimate, v: Estimate, gate: Estimate, beta: Estimate, precision: Precision
) -> Scan:
    """`ops.delta_rule`, with q and k already given to each value head."""
    outputs = []
    for start in range(0, len(v.value), BLOCK_ROWS):
        rows = (x[start : start + BLOCK_ROWS].map(lambda t: t.transpose(0, 1)) for x in (q, k, v, gate, beta))
        output, state = _block(state, *rows, precision=precision)
        outputs.append(output.map(lambda t: t.transpose(0, 1)))
    out, scale = concat(outputs), 1 / math.sqrt(q.value.shape[-1])
    variance = scale**2 * out.variance + precision.result((scale * out.value).square(), times=pins.SCALED_ROUNDINGS)
    return Scan(scale * out.value, variance, state)


class _Sizes:
    """The sizes of a block's states before and after each row, found without forming those states."""

    def __init__(self, block: DeltaBlock, decay: Tensor) -> None:
        self._block = block
        self._kept = torch.cat([torch.ones_like(block.kept[:, :1]), block.kept[:, :-1]], 1)
        self._decays = torch.cat([torch.zeros_like(block.decays[:, :1]), block.decays[:, :-1]], 1)
        k, u, squares = block.k, block.writes, block.start.square()
        self.recalled = self.read(k)
        along_write = self._kept * (u @ block.start) + (self._decays * (u @ u.mT)) @ k
        self.by_value = self._running(squares.sum(2), u * (2 * decay * self.recalled + u * _total(k.square())))
        self.by_key = self._running(squares.sum(1), k * (2 * decay * along_write + k * _total(u.square())))

    def read(self, x: Tensor) -> Tensor:
        """The state before each row, times that row's x."""
        block = self._block
        return self._kept * (x @ block.start.mT) + (self._decays * (x @ block.k.mT)) @ block.writes

    def spread(self, variance: Tensor, states: slice) -> Tensor:
        """[H, R, V]: the variance of reading these states with vectors [H, R, K] of this variance."""
        return _shares(self.by_value[:, states]) * _total(self.by_key[:, states] * variance)

    def _running(self, first: Tensor, added: Tensor) -> Tensor:
        """[H, R + 1, n]: squares summed over the other axis, from what each row adds to them."""
        return torch.cat([first[:, None], _decayed(self._block, first[:, None], added).clamp(min=0)], 1)


_BEFORE, _AFTER = slice(None, -1), slice(1, None)


def _block(state: Estimate, *rows: Estimate, precision: Precision) -> tuple[Estimate, State]:
    """The rows are [H, R, ...]. The output is not yet scaled."""
    q, k, v, gate, beta = rows
    block = DeltaBlock(state.value, *(x.value for x in rows))
    dot = summing(q.value.shape[-1]) + one_rounding(precision.working)
    q, k, v = (x.widened(x.value.square() * dot) for x in (q, k, v))
    decay = _decay(gate)[..., None]
    a, of_a, b = decay.value, decay.variance, block.beta
    sizes = _Sizes(block, a)

    # What each row adds to the error: in the value that it writes along k, and element by element.
    recalled, written = sizes.recalled.square(), block.writes.square()
    miss = v.value - a * sizes.recalled
    of_miss = v.variance + a**2 * sizes.spread(k.variance, _BEFORE) + (a**2 * dot + of_a) * recalled
    along_key = b**2 * of_miss + (beta.variance[..., None] + b**2 * dot) * miss.square()
    stored = pins.STATE_UPDATE_ROUNDINGS * one_rounding(torch.float32) + one_rounding(FLOATS[precision.state])
    floor = max(underflow(FLOATS[precision.state]), underflow(precision.working)) ** 2
    on_keys, on_values = (
        stored * size[:, _AFTER] + (a**2 * F32**2 + of_a) * size[:, _BEFORE] for size in (sizes.by_key, sizes.by_value)
    )
    on_keys += _total(written) * k.variance + floor * written.shape[-1]
    on_values += written * _total(k.variance) + along_key * _total(k.value.square()) + floor

    # A chunked kernel finds a block's writes at once, so later rows of the block do not correct an error in one.
    unmended = pins.CHUNKED_WRITE_ROUNDINGS * dot * b**2 * (v.value.square() + a**2 * recalled) * (a.shape[1] > 1)

    covariance = state.covariance if isinstance(state, State) else state.variance.sum(1).diag_embed()
    seen, covariance = _follow(block, covariance, _total(along_key), on_keys)
    covariance += (block.last.square() * _total(unmended) * k.value).mT @ k.value
    profile = _decayed(block, state.variance.sum(2)[:, None], on_values + unmended)

    # Wrong decays scale the state, and add up linearly. So do the errors that repeated tokens repeat.
    norms = _total(sizes.by_key).sqrt()
    drift = (block.decays @ (of_a.sqrt() * norms[:, _BEFORE]) / norms[:, _AFTER].clamp(min=_TINY)).square()
    repeated = _total(v.variance) / _total(v.value.square()).clamp(min=_TINY)
    variance = _shares(profile) * seen + sizes.spread(q.variance, _AFTER) + block.scores.square() @ unmended
    variance += ((drift + repeated).clamp(max=1) + dot) * block.out.square() + of_a * sizes.read(q.value).square()
    return Estimate(block.out, variance), _saved(block.state, covariance, profile[:, -1], drift[:, -1:], precision)


def _decay(gate: Estimate) -> Estimate:
    """exp(gate). A chunked kernel takes it from differences of running sums, and errs in proportion to those."""
    rounded = F32 * (pins.FUNCTION_UNITS + gate.value.abs().cumsum(1))
    reach = pins.SECANT_SIGMAS * (gate.variance + rounded.square()).sqrt()
    decay = gate.value.exp()
    change = ((gate.value + reach).clamp(max=0).exp() - decay).maximum(decay - (gate.value - reach).exp())
    return Estimate(decay, (change / pins.SECANT_SIGMAS).square())


def _follow(block: DeltaBlock, covariance: Tensor, along_key: Tensor, on_keys: Tensor) -> tuple[Tensor, Tensor]:
    """C <- a^2 (I - b k k') C (I - b k k') + along_key k k' + diag(on_keys) for each row: q' C q [H, R, 1], and C.

    As for the state itself, this is the error that nothing erased, less what each row recalled of it and wrote back.
    """
    q, k, decays, kept = block.q, block.k, block.decays, block.kept.square()
    earlier = decays.square().tril(-1) @ on_keys
    diagonal = earlier + on_keys
    recalled = block.beta * (kept * (k @ covariance) + earlier * k)  # [H, R, K]: its covariance with the error
    pairs = block.beta * decays * (k @ recalled.mT)
    in_writes = pairs + pairs.tril(-1).mT + along_key[..., 0].diag_embed()

    to_output = block.solve(block.scores, left=False)  # [H, R, R]: how an error in row j's write shows in output i
    seen = _total((kept * (q @ covariance) + diagonal * q) * q)
    seen += _total(to_output * (to_output @ in_writes - 2 * decays * (q @ recalled.mT)))

    to_state = block.solve((block.last * k).mT, left=False)  # [H, K, R]
    change = to_state @ (in_writes @ to_state.mT / 2 - block.last * recalled)
    return seen.clamp(min=0), kept[:, -1:] * covariance + diagonal[:, -1].diag_embed() + change + change.mT


def _saved(state: Tensor, covariance: Tensor, profile: Tensor, drift: Tensor, precision: Precision) -> State:
    """Between blocks, an engine may hold the state in the type of its activations."""
    squares, drift = state.square(), drift.clamp(max=1)
    by_key = covariance.diagonal(dim1=1, dim2=2).clamp(min=0)
    held = precision.result(squares)
    variance = _shares(profile)[:, :, None] * by_key[:, None, :] + drift * squares + held
    covariance = covariance + drift * (state.mT @ state) + held.sum(1).diag_embed()
    return State(state, variance + rounding(squares, FLOATS[precision.state]), covariance)


def _decayed(block: DeltaBlock, first: Tensor, added: Tensor) -> Tensor:
    """A running sum of squares after each row."""
    return block.kept.square() * first + block.decays.square() @ added


def _total(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)


def _shares(profile: Tensor) -> Tensor:
    return profile / _total(profile).clamp(min=_TINY)
