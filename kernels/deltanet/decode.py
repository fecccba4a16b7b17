"""Gated DeltaNet for decode: conv, norms, gates and the delta rule in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from tapgate.kernels.batch import Batch
from tapgate.kernels.deltanet.common import (
    DeltaLayer,
    DeltaRows,
    conv_weights,
    conv_window,
    convolve,
    delta_gates,
    delta_step,
    key_head_of,
    l2_normalize,
)
from tapgate.kernels.linear.operand import plane_order
from tapgate.kernels.pointwise.math import rms_norm, silu
from tapgate.kernels.runtime.launch import INTERPRETED, cdiv, inline, launch, pow2
from tapgate.kernels.runtime.ptx import bound, pdl_wait, prefetch, spread

WARPS = 8
ROWS = 4 if INTERPRETED else WARPS  # the same at every depth, as a tile's shape sets the order of its sums


@inline
def _state_cells(head: tl.tensor, DIM: tl.constexpr, COLUMNS: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    """A state's value columns as [strips, 1, COLUMNS], and its cells as [LANES, strips, DIM / LANES, COLUMNS].

    On a GPU this shape makes Triton 3.6 give each warp a whole strip, so that the rule's sums stay within the warp.
    Triton 3.9 shares a strip between two. In the interpreter a strip is a head.
    """
    column = tl.arange(0, DIM // COLUMNS)[:, None, None] * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    key = tl.arange(0, LANES)[:, None, None, None] * (DIM // LANES) + tl.arange(0, DIM // LANES)[None, None, :, None]
    return column, (head * (DIM * DIM) + column)[None, :, :, :] + key * DIM


@inline
def _store_state(cells: tl.tensor, state: tl.tensor) -> None:
    """`state` is [strips, DIM, COLUMNS]."""
    by_lane = tl.reshape(state, (cells.shape[1], cells.shape[0], cells.shape[2], cells.shape[3]))
    tl.store(cells, tl.permute(by_lane, (1, 0, 2, 3)))


@inline
def _load_each(places: tl.tuple, strides: tl.tuple, row: tl.tensor) -> tl.tuple:
    values: tl.tuple = ()
    for i in tl.static_range(len(places)):
        values += (tl.load(places[i] + row * strides[i]),)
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
    ADJACENT: tl.constexpr,
    CONV_WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
    COLUMNS: tl.constexpr,
    LANES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes `HEADS` value heads through a run's rows. Heads that share a key head write the same q and k.

    Only the rule itself goes row by row. The steps before and after it take `ROWS` rows at once, and the three hand
    over through the buffers that they have to write anyway.
    """
    KEYS: tl.constexpr = KEY_HEADS * DIM
    VALUES: tl.constexpr = VALUE_HEADS * DIM
    CHANNELS: tl.constexpr = 2 * KEYS + VALUES
    # All but the projections were written before the kernel ahead started, so they are read while it runs, past L1.
    run = starts + tl.program_id(1)
    first, end = tl.load(run, volatile=True), tl.load(run + 1, volatile=True)
    slot, start = tl.load(slots + first, volatile=True).to(tl.int64), tl.load(positions + first, volatile=True)
    states += slot * state_ring * (VALUES * DIM)
    history += slot * history_ring * CHANNELS
    if tl.program_id(0) < history_ring:
        prefetch(history + tl.program_id(0) * CHANNELS, 4 * CHANNELS, PDL)
    head = tl.minimum(tl.program_id(0) * HEADS + tl.arange(0, HEADS), VALUE_HEADS - 1)[:, None, None]
    index, key_head = tl.arange(0, DIM), key_head_of(head, KEY_HEADS, ADJACENT)
    q_at, own = key_head * DIM + index[None, None, :], head * DIM + index[None, None, :]
    channels = (q_at, KEYS + q_at, 2 * KEYS + own)
    weights: tl.tuple = ()
    for part in tl.static_range(3):
        weights += (conv_weights(conv, channels[part], CONV_WIDTH, CHANNELS),)
    own_dt, own_a, scale = tl.load(dt + head), tl.load(a + head), tl.load(gain + index)[None, None, :]
    column, cell = _state_cells(head, DIM, COLUMNS, LANES)
    incoming = states + ((start + state_ring - 1) % state_ring) * (VALUES * DIM) + cell
    state = tl.load(incoming, mask=spread(start, cell) > 0, other=0.0, cache_modifier=".cg")
    state = tl.reshape(tl.permute(state, (1, 0, 2, 3)), (HEADS * DIM // COLUMNS, DIM, COLUMNS))
    count = end - first
    pdl_wait(PDL)

    for tile in tl.static_range(TILES):
        offset = tl.minimum(tile * ROWS + tl.arange(0, ROWS), count - 1)[None, :, None]
        row, current = first + offset, projected + (first + offset) * stride
        windows: tl.tuple = ()
        for part in tl.static_range(3):
            window = conv_window(
                current, stride, history, history_ring, start, offset, channels[part], CONV_WIDTH, CHANNELS
            )
            windows += (window,)
        beta = current + (CHANNELS + VALUES) + head
        strength, log_decay = delta_gates(tl.load(beta), tl.load(beta + VALUE_HEADS), own_dt, own_a)
        for part in tl.static_range(3):
            x = convolve(windows[part], weights[part])
            tl.store(convolved + row * CHANNELS + channels[part], x)
            if part < 2:
                tl.store(unit + row * (2 * KEYS) + channels[part], l2_normalize(x, eps))
            tl.store(
                history + ((start + offset) % history_ring) * CHANNELS + channels[part], windows[part][CONV_WIDTH - 1]
            )
        tl.store(gates + row * (2 * VALUE_HEADS) + head, strength)
        tl.store(gates + row * (2 * VALUE_HEADS) + VALUE_HEADS + head, log_decay)
    tl.debug_barrier()

    unit_q, v_at = unit + key_head * DIM + index[None, :, None], head * DIM + column
    places = (unit_q, unit_q + KEYS, convolved + 2 * KEYS + v_at, gates + head, gates + VALUE_HEADS + head)
    strides = (2 * KEYS, 2 * KEYS, CHANNELS, 2 * VALUE_HEADS, 2 * VALUE_HEADS)
    ahead = _load_each(places, strides, first)
    for step in range(bound(count)):
        q, k, v, own_strength, own_log_decay = ahead
        ahead = _load_each(places, strides, tl.minimum(first + step + 1, end - 1))
        state, out = delta_step(state, q, k, v, own_strength, own_log_decay, DIM)
        tl.store(output + (first + step) * VALUES + v_at, out)
        if step + 1 < count:  # the last state waits, so that the loads below do not queue behind it
            _store_state(states + ((start + step) % state_ring) * (VALUES * DIM) + cell, state)
    tl.debug_barrier()

    for tile in tl.static_range(TILES):
        row = tl.minimum(first + tile * ROWS + tl.arange(0, ROWS), end - 1)[None, :, None]
        mixed, z = tl.load(output + row * VALUES + own), tl.load(projected + row * stride + CHANNELS + own)
        if tile == 0:
            _store_state(states + ((start + count - 1) % state_ring) * (VALUES * DIM) + cell, state)
        final = rms_norm(mixed, scale, eps, DIM) * silu(z)
        tl.store(operand + row * VALUES + plane_order(own, VALUES), final)
        tl.store(gated + row * VALUES + own, final)


def delta_decode(layer: DeltaLayer, batch: Batch, rows: DeltaRows, operand: Tensor) -> None:
    """Saves the state after every row. A run has at most as many rows as the state's ring has places.

    The launch just before this one may write the projections, but not the batch or the layer's state.
    """
    ring = layer.states.shape[1]
    if INTERPRETED:
        heads, columns, lanes = min(pow2(layer.value_heads), 32), layer.dim, 1
    else:  # a warp's 32 threads take four columns each
        heads, columns = 1, max(layer.dim // WARPS, 4)
        lanes = min(128 // columns, layer.dim)
    launch(
        delta_decode_kernel, (cdiv(layer.value_heads, heads), batch.runs), rows.projected, rows.projected.stride(0),
        layer.conv, layer.dt, layer.a, layer.gain, layer.eps, layer.states, ring,
        layer.history, layer.history.shape[1], batch.slots, batch.positions, batch.starts,
        rows.convolved, rows.unit, rows.gates, rows.output, rows.gated, operand,
        **layer.constants, ADJACENT=layer.adjacent, CONV_WIDTH=len(layer.conv),
        HEADS=heads, ROWS=ROWS, TILES=cdiv(ring, ROWS), COLUMNS=columns,
        LANES=lanes, num_warps=WARPS, num_stages=1, moved=layer.states[0, 0].nbytes * (batch.runs + batch.count),
    )  # fmt: skip
