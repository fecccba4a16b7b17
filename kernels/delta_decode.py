"""Gated DeltaNet for decode: conv, norms, gates and the delta rule in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from tapgate.kernels.delta_parts import (
    DeltaLayer,
    DeltaRows,
    conv_weights,
    convolve,
    delta_gates,
    delta_step,
    key_head_of,
    l2_normalize,
)
from tapgate.kernels.launch import INTERPRETED, cdiv, inline, launch, pow2
from tapgate.kernels.operand import plane_order
from tapgate.kernels.primitives import await_inputs, bound, spread
from tapgate.kernels.scalar import rms_norm, silu
from tapgate.kernels.slots import Batch

WARPS = 4


@inline
def _remembered(
    history: tl.tensor,
    ring: tl.tensor,
    start: tl.tensor,
    channel: tl.tensor,
    TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tuple:
    """The conv's inputs at the positions before `start`, oldest first."""
    window: tl.tuple = ()
    for tap in tl.static_range(TAPS - 1):
        position = start - (TAPS - 1 - tap)
        source = history + (tl.maximum(position, 0) % ring) * CHANNELS + channel
        window += (tl.load(source, mask=spread(position, channel) >= 0, other=0.0, cache_modifier=".cg"),)
    return window


@inline
def _slide(window: tl.tuple, x: tl.tensor) -> tl.tuple:
    slid: tl.tuple = ()
    for tap in tl.static_range(1, len(window)):
        slid += (window[tap],)
    slid += (x,)
    return slid


@inline
def _load_each(row: tl.tensor, places: tl.tuple) -> tl.tuple:
    values: tl.tuple = ()
    for i in tl.static_range(len(places)):
        values += (tl.load(row + places[i]),)
    return values


@triton.jit(do_not_specialize=["state_ring", "history_ring"])
def delta_decode_kernel(
    projected: tl.tensor,
    stride: tl.tensor,
    conv: tl.tensor,
    dt: tl.tensor,
    a: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    states: tl.tensor,
    state_ring: tl.tensor,
    history: tl.tensor,
    history_ring: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    starts: tl.tensor,
    convolved: tl.tensor,
    unit: tl.tensor,
    gates: tl.tensor,
    output: tl.tensor,
    gated: tl.tensor,
    operand: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TAPS: tl.constexpr,
    HEADS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program takes `HEADS` value heads through a run's rows. Heads that share a key head write the same q and k."""
    KEYS: tl.constexpr = KEY_HEADS * DIM
    VALUES: tl.constexpr = VALUE_HEADS * DIM
    CHANNELS: tl.constexpr = 2 * KEYS + VALUES
    # All but the projections were written before the kernel ahead started, so they are read while it runs, past L1.
    run = starts + tl.program_id(1)
    first, end = tl.load(run, volatile=True), tl.load(run + 1, volatile=True)
    slot, start = tl.load(slots + first, volatile=True).to(tl.int64), tl.load(positions + first, volatile=True)
    states += slot * state_ring * (VALUES * DIM)
    history += slot * history_ring * CHANNELS
    head = tl.minimum(tl.program_id(0) * HEADS + tl.arange(0, HEADS), VALUE_HEADS - 1)[:, None]
    index = tl.arange(0, DIM)[None, :]
    q_at, own = key_head_of(head, KEY_HEADS, VALUE_HEADS) * DIM + index, head * DIM + index
    k_at, v_at, beta_at = KEYS + q_at, 2 * KEYS + own, CHANNELS + VALUES + head
    q_weights, q_window = (
        conv_weights(conv, q_at, TAPS, CHANNELS),
        _remembered(history, history_ring, start, q_at, TAPS, CHANNELS),
    )
    k_weights, k_window = (
        conv_weights(conv, k_at, TAPS, CHANNELS),
        _remembered(history, history_ring, start, k_at, TAPS, CHANNELS),
    )
    v_weights, v_window = (
        conv_weights(conv, v_at, TAPS, CHANNELS),
        _remembered(history, history_ring, start, v_at, TAPS, CHANNELS),
    )
    own_dt, own_a, scale = tl.load(dt + head), tl.load(a + head), tl.load(gain + index)
    cell = own[:, :, None] * DIM + index[:, None, :]
    incoming = states + ((start + state_ring - 1) % state_ring) * (VALUES * DIM) + cell
    state = tl.load(incoming, mask=spread(start, cell) > 0, other=0.0, cache_modifier=".cg")
    await_inputs(EARLY)

    places = (q_at, k_at, v_at, CHANNELS + own, beta_at, beta_at + VALUE_HEADS)
    ahead = _load_each(projected + first * stride, places)
    for offset in range(bound(end - first)):
        row, position = first + offset, start + offset
        raw_q, raw_k, raw_v, z, beta, alpha = ahead
        ahead = _load_each(projected + tl.minimum(row + 1, end - 1) * stride, places)
        q = convolve(q_window + (raw_q,), q_weights)  # noqa: RUF005
        k = convolve(k_window + (raw_k,), k_weights)  # noqa: RUF005
        v = convolve(v_window + (raw_v,), v_weights)  # noqa: RUF005
        q_window, k_window, v_window = _slide(q_window, raw_q), _slide(k_window, raw_k), _slide(v_window, raw_v)
        strength, log_decay = delta_gates(beta, alpha, own_dt, own_a)
        unit_q, unit_k = l2_normalize(q, eps), l2_normalize(k, eps)
        state, out = delta_step(
            state,
            unit_q[:, :, None],
            unit_k[:, :, None],
            v[:, None, :],
            strength[:, :, None],
            log_decay[:, :, None],
            DIM,
        )
        tl.store(states + (position % state_ring) * (VALUES * DIM) + cell, state)
        out = tl.reshape(out, (HEADS, DIM))
        final = rms_norm(out, scale, eps, DIM) * silu(z)
        tl.store(operand + row * VALUES + plane_order(own, VALUES), final)
        remembered = history + (position % history_ring) * CHANNELS
        tl.store(remembered + q_at, raw_q)
        tl.store(remembered + k_at, raw_k)
        tl.store(remembered + v_at, raw_v)
        tl.store(convolved + row * CHANNELS + q_at, q)
        tl.store(convolved + row * CHANNELS + k_at, k)
        tl.store(convolved + row * CHANNELS + v_at, v)
        tl.store(unit + row * (2 * KEYS) + q_at, unit_q)
        tl.store(unit + row * (2 * KEYS) + k_at, unit_k)
        tl.store(gates + row * (2 * VALUE_HEADS) + head, strength)
        tl.store(gates + row * (2 * VALUE_HEADS) + VALUE_HEADS + head, log_decay)
        tl.store(output + row * VALUES + own, out)
        tl.store(gated + row * VALUES + own, final)


def delta_decode(layer: DeltaLayer, batch: Batch, rows: DeltaRows, operand: Tensor) -> None:
    """Saves the state after every row. A run has at most as many rows as the state's ring has places.

    The launch just before this one may write the projections, but not the batch or the layer's state.
    """
    heads = min(pow2(layer.value_heads), 32) if INTERPRETED else 1
    launch(
        delta_decode_kernel, (cdiv(layer.value_heads, heads), batch.runs), rows.projected, rows.projected.stride(0),
        layer.conv, layer.dt, layer.a, layer.gain, layer.eps, layer.states, layer.states.shape[1],
        layer.history, layer.history.shape[1], batch.slots, batch.positions, batch.starts,
        rows.convolved, rows.unit, rows.gates, rows.output, rows.gated, operand,
        **layer.constants, TAPS=len(layer.conv), HEADS=heads, num_warps=WARPS, num_stages=1,
        moved=layer.states[0, 0].nbytes * (batch.runs + batch.count),
    )  # fmt: skip
