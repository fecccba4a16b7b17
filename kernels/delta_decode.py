"""Gated DeltaNet for decode: conv, norms, gates and the delta rule in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from tapgate.kernels.delta_parts import (
    DeltaLayer,
    DeltaRows,
    convolve,
    delta_step,
    key_head_of,
    l2_normalize,
    write_gates,
)
from tapgate.kernels.launch import INTERPRETED, cdiv, launch, pow2
from tapgate.kernels.operand import plane_order
from tapgate.kernels.primitives import await_inputs, bound, prefetch, spread
from tapgate.kernels.scalar import rms_norm, silu
from tapgate.kernels.slots import Batch

WARPS = 4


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
    # The row tables were written before the kernel ahead of this one started, so they can be read early.
    run = starts + tl.program_id(1)
    first, end = tl.load(run, volatile=True), tl.load(run + 1, volatile=True)
    slot, start = tl.load(slots + first, volatile=True).to(tl.int64), tl.load(positions + first, volatile=True)
    states += slot * state_ring * (VALUES * DIM)
    history += slot * history_ring * CHANNELS
    incoming = states + ((start + state_ring - 1) % state_ring) * (VALUES * DIM)
    prefetch(incoming + tl.program_id(0) * (DIM * DIM), 4 * DIM * DIM, EARLY)
    await_inputs(EARLY)

    head = tl.minimum(tl.program_id(0) * HEADS + tl.arange(0, HEADS), VALUE_HEADS - 1)[:, None]
    index = tl.arange(0, DIM)[None, :]
    q_at, v_at = key_head_of(head, KEY_HEADS, VALUE_HEADS) * DIM + index, head * DIM + index
    cell = v_at[:, :, None] * DIM + index[:, None, :]
    state = tl.load(incoming + cell, mask=spread(start, cell) > 0, other=0.0)
    for offset in range(bound(end - first)):
        row, position = first + offset, start + offset
        current, remembered = projected + row * stride, history + (position % history_ring) * CHANNELS
        q = convolve(current, stride, history, history_ring, conv, q_at, offset, position, TAPS, CHANNELS)
        k = convolve(current, stride, history, history_ring, conv, KEYS + q_at, offset, position, TAPS, CHANNELS)
        v = convolve(current, stride, history, history_ring, conv, 2 * KEYS + v_at, offset, position, TAPS, CHANNELS)
        raw_q, raw_k, raw_v = (
            tl.load(current + q_at),
            tl.load(current + KEYS + q_at),
            tl.load(current + 2 * KEYS + v_at),
        )
        z, scale = tl.load(current + CHANNELS + v_at), tl.load(gain + index)
        strength, log_decay = write_gates(
            current + CHANNELS + VALUES, dt, a, gates + row * (2 * VALUE_HEADS), head, VALUE_HEADS
        )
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
        out = tl.reshape(out, (HEADS, DIM))
        final = rms_norm(out, scale, eps, DIM) * silu(z)
        tl.store(operand + row * VALUES + plane_order(v_at, VALUES), final)
        tl.store(states + (position % state_ring) * (VALUES * DIM) + cell, state)
        tl.store(remembered + q_at, raw_q)
        tl.store(remembered + KEYS + q_at, raw_k)
        tl.store(remembered + 2 * KEYS + v_at, raw_v)
        tl.store(convolved + row * CHANNELS + q_at, q)
        tl.store(convolved + row * CHANNELS + KEYS + q_at, k)
        tl.store(convolved + row * CHANNELS + 2 * KEYS + v_at, v)
        tl.store(unit + row * (2 * KEYS) + q_at, unit_q)
        tl.store(unit + row * (2 * KEYS) + KEYS + q_at, unit_k)
        tl.store(output + row * VALUES + v_at, out)
        tl.store(gated + row * VALUES + v_at, final)


def delta_decode(layer: DeltaLayer, batch: Batch, rows: DeltaRows, operand: Tensor) -> None:
    """Saves the state after every row. A run has at most as many rows as the state's ring has places."""
    heads = min(pow2(layer.value_heads), 32) if INTERPRETED else 1
    launch(
        delta_decode_kernel, (cdiv(layer.value_heads, heads), batch.runs), rows.projected, rows.projected.stride(0),
        layer.conv, layer.dt, layer.a, layer.gain, layer.eps, layer.states, layer.states.shape[1],
        layer.history, layer.history.shape[1], batch.slots, batch.positions, batch.starts,
        rows.convolved, rows.unit, rows.gates, rows.output, rows.gated, operand,
        **layer.constants, TAPS=len(layer.conv), HEADS=heads, num_warps=WARPS, num_stages=1,
        moved=layer.states[0, 0].nbytes * (batch.runs + batch.count),
    )  # fmt: skip
