"""Gated DeltaNet for one slot's prefill chunk."""

from collections.abc import Callable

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
    l2_normalize,
)
from tapgate.kernels.runtime.launch import INTERPRETED, cdiv, launch

INPUT_ROWS = 32 if INTERPRETED else 2  # in a program of `delta_inputs_kernel`


@triton.jit(do_not_specialize=["history_ring", "tapped", "count"])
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
    tapped: tl.tensor,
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
    if (head >= 2 * KEY_HEADS) | (tapped != 0):  # the rule reads q and k only after their norm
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


def delta_prefill(
    layer: DeltaLayer,
    batch: Batch,
    rows: DeltaRows,
    solved: SolvedTiles,
    tapped: bool = True,
    side_work: Callable[[], None] = lambda: None,
) -> None:
    """Fills all of `rows` but `gated`. Saves the state after the last row alone, so the whole chunk must be kept.

    It does not read z, so `side_work` may write that.
    """
    count, (conv_width, channels), stride = batch.count, layer.conv.shape, rows.projected.stride(0)
    history, where = (layer.history, layer.history.shape[1]), (batch.slots, batch.positions)
    launch(
        delta_inputs_kernel, (channels // layer.dim, cdiv(count, INPUT_ROWS)), rows.projected, stride, layer.conv,
        layer.dt, layer.a, layer.eps, *history, *where, rows.convolved, rows.unit, rows.gates, int(tapped), count,
        **layer.constants, CONV_WIDTH=conv_width, ROWS=INPUT_ROWS, num_warps=1,
        moved=2 * rows.convolved.nbytes + tapped * rows.unit.nbytes,
    )  # fmt: skip
    chunked_delta_rule(layer, batch, rows, solved, side_work)
    launch(
        remember_kernel, (cdiv(channels, 1024), min(count, conv_width - 1)), rows.projected, stride,
        *history, *where, count, CHANNELS=channels, SPAN=1024,
    )  # fmt: skip
