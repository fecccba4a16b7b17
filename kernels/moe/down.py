"""The second half of the MoE block on the decode path: the down projections, their mix, and the residual."""

import triton
import triton.language as tl
from torch import Tensor

from tapgate.kernels.formats.packed import Packed
from tapgate.kernels.linear.gemv_inner import compile_options, unit_inputs, unit_products
from tapgate.kernels.moe.buffers import FfnBuffers
from tapgate.kernels.moe.routing import Routing
from tapgate.kernels.pointwise.deferred_norm import Normed, publish
from tapgate.kernels.runtime.launch import cdiv, launch, pow2
from tapgate.kernels.runtime.occupancy import persistent_programs
from tapgate.kernels.runtime.ptx import pdl_wait, prefetch, prefetch_each

REGISTERS = 128


@triton.jit
def experts_down_kernel(
    words: tl.tensor,
    table: tl.tensor,
    entry_of: tl.tensor,
    shared_words: tl.tensor,
    shared_table: tl.tensor,
    operand: tl.tensor,
    shared_operand: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    shared_weight: tl.tensor,
    scale: tl.tensor,
    down_out: tl.tensor,
    shared_out: tl.tensor,
    routed_out: tl.tensor,
    out: tl.tensor,
    residual: tl.tensor,
    stream: tl.tensor,
    gain: tl.tensor,
    gained: tl.tensor,
    squares: tl.tensor,
    DECODE: tl.constexpr,
    ROW_WORDS: tl.constexpr,
    EXPERT_WORDS: tl.constexpr,
    UNITS: tl.constexpr,
    SPAN: tl.constexpr,
    FETCH: tl.constexpr,
    SHARED_DECODE: tl.constexpr,
    SHARED_ROW_WORDS: tl.constexpr,
    SHARED_UNITS: tl.constexpr,
    SHARED_SPAN: tl.constexpr,
    USED: tl.constexpr,
    USED_SPAN: tl.constexpr,
    WIDTH: tl.constexpr,
    SHARE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A persistent program takes one share of one row in each iteration.

    The row's experts are read side by side, as if they were one wide matrix. So are the shared expert's rows, which
    are too short to keep a program's threads busy one at a time.
    """
    SHARES: tl.constexpr = (WIDTH + SHARE - 1) // SHARE
    share, programs, row = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    fetched = share + programs * row  # all rows read the same shared expert, so each fetches a part
    if fetched < WIDTH // SHARE:
        prefetch(shared_words + fetched * (SHARE * SHARED_ROW_WORDS), 4 * SHARE * SHARED_ROW_WORDS, PDL)
    pdl_wait(PDL)

    rank, place = tl.arange(0, USED_SPAN)[:, None], tl.arange(0, USED_SPAN * SPAN)
    pair = (row * USED + tl.minimum(place // SPAN, USED - 1))[None, :, None]
    mine = tl.load(chosen + pair)
    if entry_of is not None:
        mine = tl.load(entry_of + mine)
    experts = words + mine.to(tl.int64) * EXPERT_WORDS
    unit = tl.minimum(place % SPAN, UNITS - 1)[None, :, None]
    x = unit_inputs((operand + pair * (32 * UNITS),), unit, UNITS)
    cell = tl.arange(0, SHARE * SHARED_SPAN)
    shared_unit = tl.minimum(cell % SHARED_SPAN, SHARED_UNITS - 1)[None, :, None]
    shared_x = unit_inputs((shared_operand + row * (32 * SHARED_UNITS),), shared_unit, SHARED_UNITS)
    shared_gate = tl.load(shared_weight + row)
    mix = tl.load(weights + row * USED + rank, mask=rank < USED, other=0.0)
    while share < SHARES:
        first = experts + share * (SHARE * ROW_WORDS)
        if FETCH:  # noqa: SIM102
            if share + programs < WIDTH // SHARE:
                leading = (place % SPAN == 0)[None, :, None]
                prefetch_each(first + programs * (SHARE * ROW_WORDS), 4 * SHARE * ROW_WORDS, leading, PDL)
        channel = tl.minimum(share * SHARE + tl.arange(0, SHARE), WIDTH - 1)
        at = row * WIDTH + channel[:, None]
        before, gains = tl.load(residual + at), tl.load(gain + channel[:, None])
        output = tl.minimum(share * SHARE + cell // SHARED_SPAN, WIDTH - 1)[None, :, None]
        shared_products = unit_products(
            shared_words + output * SHARED_ROW_WORDS, None, shared_table, shared_unit, shared_x,
            SHARED_DECODE, SHARED_ROW_WORDS, 1, SHARED_UNITS,
        )[0]  # fmt: skip
        if SHARED_UNITS != SHARED_SPAN:
            shared_products = tl.where((cell % SHARED_SPAN < SHARED_UNITS)[:, None], shared_products, 0.0)
        last = WIDTH - 1 - share * SHARE if WIDTH % SHARE else None
        products = unit_products(first, last, table, unit, x, DECODE, ROW_WORDS, SHARE, UNITS)[0]
        if UNITS != SPAN:
            products = tl.where((place % SPAN < UNITS)[:, None], products, 0.0)
        down = tl.sum(tl.reshape(products, (USED_SPAN, SPAN, SHARE)), axis=1)
        shared = tl.sum(tl.reshape(shared_products, (SHARE, SHARED_SPAN)), axis=1, keep_dims=True)
        tl.store(down_out + (row * USED + rank) * WIDTH + channel[None, :], down, mask=rank < USED)
        routed = tl.sum(down * mix, axis=0)[:, None] * scale
        total = routed + shared * shared_gate
        tl.store(shared_out + at, shared)
        tl.store(routed_out + at, routed)
        tl.store(out + at, total)
        tl.store(stream + at, before + total)
        publish(before + total, gains, gained, squares, row, share, WIDTH, SHARE)
        share += programs


def experts_down(
    down: Packed,
    shared_down: Packed,
    r: Routing,
    routed: FfnBuffers,
    shared: FfnBuffers,
    routed_sum: Tensor,
    out: Tensor,
    residual: Tensor,
    stream: Tensor,
    gain: Tensor,
    normed: Normed,
) -> None:
    """out = routed_sum + the gated shared expert, and stream = residual + out. Starts the stream's norm."""
    count, span = len(out), pow2(down.units)
    warps = min(cdiv(pow2(r.used) * span, 32), 16)
    programs = persistent_programs(normed.shares, count, warps, REGISTERS)
    launch(
        experts_down_kernel, (programs, count), down.source, down.table, down.entry_of, shared_down.words,
        shared_down.table, routed.operand, shared.operand, r.chosen, r.weights, r.shared_weight, r.scale,
        routed.down, shared.down, routed_sum, out, residual, stream, gain, normed.gained, normed.squares,
        DECODE=down.decode, ROW_WORDS=down.row_words, EXPERT_WORDS=down.expert_words(r.experts),
        UNITS=down.units, SPAN=span, FETCH=down.source.device == out.device,
        SHARED_DECODE=shared_down.decode, SHARED_ROW_WORDS=shared_down.row_words, SHARED_UNITS=shared_down.units,
        SHARED_SPAN=pow2(shared_down.units), USED=r.used, USED_SPAN=pow2(r.used),
        WIDTH=normed.width, SHARE=normed.share, **compile_options(warps, REGISTERS),
        moved=down.nbytes // r.experts * min(r.experts, count * r.used) + shared_down.nbytes,
    )  # fmt: skip
