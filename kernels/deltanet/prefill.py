"""Gated DeltaNet for one slot's prefill chunk. The delta rule runs token by token as in decode, or else chunked."""

import triton
import triton.language as tl

from tapgate.kernels.batch import Batch
from tapgate.kernels.deltanet.chunked import SolvedTiles, chunked_delta_rule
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
from tapgate.kernels.runtime.launch import INTERPRETED, cdiv, launch, pow2
from tapgate.kernels.runtime.ptx import bound, spread

COLUMNS, STAGES = 4, 4  # of a head's state in one program on a GPU, and tokens that it loads ahead


@triton.jit(do_not_specialize=["history_ring", "count"])
def delta_inputs_kernel(
    projected: tl.tensor,
    stride: tl.tensor,
    conv: tl.tensor,
    dt: tl.tensor,
    a: tl.tensor,
    eps: tl.tensor,
    history: tl.tensor,
    history_ring: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    convolved: tl.tensor,
    unit: tl.tensor,
    gates: tl.tensor,
    count: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CONV_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes some rows of one head of q, k or v."""
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + VALUE_HEADS) * DIM
    head = tl.program_id(0)
    row = tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS), count - 1)[:, None]
    channel = head * DIM + tl.arange(0, DIM)[None, :]
    current = projected + row * stride
    history += tl.load(slots).to(tl.int64) * history_ring * CHANNELS
    window = conv_window(current, stride, history, history_ring, tl.load(positions), row, channel, CONV_WIDTH, CHANNELS)
    x = convolve(window, conv_weights(conv, channel, CONV_WIDTH, CHANNELS))
    tl.store(convolved + row * CHANNELS + channel, x)
    if head < 2 * KEY_HEADS:
        tl.store(unit + row * (2 * KEY_HEADS * DIM) + channel, l2_normalize(x, eps))
    else:
        own = head - 2 * KEY_HEADS
        beta = current + (CHANNELS + VALUE_HEADS * DIM) + own
        strength, log_decay = delta_gates(
            tl.load(beta), tl.load(beta + VALUE_HEADS), tl.load(dt + own), tl.load(a + own)
        )
        tl.store(gates + row * (2 * VALUE_HEADS) + own, strength)
        tl.store(gates + row * (2 * VALUE_HEADS) + VALUE_HEADS + own, log_decay)


@triton.jit(do_not_specialize=["state_ring", "count"])
def delta_rule_kernel(
    convolved: tl.tensor,
    unit: tl.tensor,
    gates: tl.tensor,
    states: tl.tensor,
    state_ring: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    output: tl.tensor,
    count: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ADJACENT: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Columns of the state do not interact, so each program carries a few of them through the chunk."""
    KEYS: tl.constexpr = KEY_HEADS * DIM
    VALUES: tl.constexpr = VALUE_HEADS * DIM
    head = tl.minimum(tl.program_id(1) * HEADS + tl.arange(0, HEADS), VALUE_HEADS - 1)[:, None, None]
    index = tl.arange(0, DIM)[None, :, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    q_at, v_at = key_head_of(head, KEY_HEADS, ADJACENT) * DIM + index, head * DIM + column
    start = tl.load(positions)
    cell = states + tl.load(slots).to(tl.int64) * state_ring * (VALUES * DIM) + (head * DIM + index) * DIM + column
    state = tl.load(
        cell + ((start + state_ring - 1) % state_ring) * (VALUES * DIM), mask=spread(start, cell) > 0, other=0.0
    )
    for row in tl.range(0, bound(count), num_stages=STAGES):
        q, k = tl.load(unit + row * (2 * KEYS) + q_at), tl.load(unit + row * (2 * KEYS) + KEYS + q_at)
        v = tl.load(convolved + row * (2 * KEYS + VALUES) + 2 * KEYS + v_at)
        gate = gates + row * (2 * VALUE_HEADS) + head
        state, out = delta_step(state, q, k, v, tl.load(gate), tl.load(gate + VALUE_HEADS), DIM)
        tl.store(output + row * VALUES + v_at, out)
    tl.store(cell + ((start + count - 1) % state_ring) * (VALUES * DIM), state)


def delta_rule(layer: DeltaLayer, batch: Batch, rows: DeltaRows) -> None:
    heads, columns = (min(pow2(layer.value_heads), 32), layer.dim) if INTERPRETED else (1, COLUMNS)
    launch(
        delta_rule_kernel, (layer.dim // columns, cdiv(layer.value_heads, heads)), rows.convolved, rows.unit,
        rows.gates, layer.states, layer.states.shape[1], batch.slots, batch.positions, rows.output, batch.count,
        **layer.constants, ADJACENT=layer.adjacent, HEADS=heads, COLUMNS=columns, STAGES=STAGES, num_warps=1,
        moved=rows.convolved.nbytes + rows.output.nbytes,
    )  # fmt: skip


@triton.jit(do_not_specialize=["history_ring", "count"])
def remember_kernel(
    projected: tl.tensor,
    stride: tl.tensor,
    history: tl.tensor,
    history_ring: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    count: tl.tensor,
    CHANNELS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    row, channel = count - 1 - tl.program_id(1), tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    place = tl.load(slots).to(tl.int64) * history_ring + (tl.load(positions) + row) % history_ring
    x = tl.load(projected + row * stride + channel, mask=channel < CHANNELS)
    tl.store(history + place * CHANNELS + channel, x, mask=channel < CHANNELS)


def delta_prefill(layer: DeltaLayer, batch: Batch, rows: DeltaRows, solved: SolvedTiles | None = None) -> None:
    """Fills all of `rows` but `gated`. Saves the state after the last row alone, so the whole chunk must be kept.

    Given the buffers `solved`, the delta rule is the chunked one.
    """
    count, (conv_width, channels), stride = batch.count, layer.conv.shape, rows.projected.stride(0)
    history, where = (layer.history, layer.history.shape[1]), (batch.slots, batch.positions)
    block = 32 if INTERPRETED else 8
    launch(
        delta_inputs_kernel, (channels // layer.dim, cdiv(count, block)), rows.projected, stride, layer.conv,
        layer.dt, layer.a, layer.eps, *history, *where, rows.convolved, rows.unit, rows.gates, count,
        **layer.constants, CONV_WIDTH=conv_width, ROWS=block, moved=2 * rows.convolved.nbytes + rows.unit.nbytes,
    )  # fmt: skip
    if solved:
        chunked_delta_rule(layer, batch, rows, solved)
    else:
        delta_rule(layer, batch, rows)
    launch(
        remember_kernel, (cdiv(channels, 1024), min(count, conv_width - 1)), rows.projected, stride,
        *history, *where, count, CHANNELS=channels, SPAN=1024,
    )  # fmt: skip
