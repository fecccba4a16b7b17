"""The first half of the MoE block on the decode path: routing, and every SwiGLU."""

import triton
import triton.language as tl

from tapgate.kernels.formats.packed import Packed
from tapgate.kernels.linear.gemv_inner import add_down, compile_options, hold, row_products, span_for
from tapgate.kernels.linear.operand import plane_order
from tapgate.kernels.moe.buffers import FfnBuffers
from tapgate.kernels.moe.routing import Routing, ranked, route_rows
from tapgate.kernels.pointwise.deferred_norm import Normed, load_squares, norm_factors
from tapgate.kernels.pointwise.math import silu
from tapgate.kernels.runtime.launch import INTERPRETED, cdiv, launch, pow2
from tapgate.kernels.runtime.occupancy import persistent_programs
from tapgate.kernels.runtime.ptx import pdl_wait, prefetch

BLOCK = 4  # channels of an expert that a program computes in an iteration, on a GPU
REGISTERS = 128


@triton.jit(do_not_specialize=["count", "programs", "down_part"])
def experts_up_kernel(
    gate_words: tl.tensor,
    gate_table: tl.tensor,
    up_words: tl.tensor,
    up_table: tl.tensor,
    down_words: tl.tensor,
    entry_of: tl.tensor,
    gained: tl.tensor,
    squares: tl.tensor,
    eps: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    probs: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    shared_weight: tl.tensor,
    gate_out: tl.tensor,
    up_out: tl.tensor,
    swiglu_out: tl.tensor,
    operand: tl.tensor,
    shared_gate: tl.tensor,
    shared_up: tl.tensor,
    shared_swiglu: tl.tensor,
    shared_operand: tl.tensor,
    count: tl.tensor,
    programs: tl.tensor,
    down_part: tl.tensor,
    GATE_DECODE: tl.constexpr,
    GATE_ROW_WORDS: tl.constexpr,
    UP_DECODE: tl.constexpr,
    UP_ROW_WORDS: tl.constexpr,
    GATE_WORDS: tl.constexpr,
    UP_WORDS: tl.constexpr,
    DOWN_WORDS: tl.constexpr,
    FETCH: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_SPAN: tl.constexpr,
    USED: tl.constexpr,
    USED_SPAN: tl.constexpr,
    INNER: tl.constexpr,
    BLOCK: tl.constexpr,
    SHARED: tl.constexpr,
    SHARED_SPAN: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    SHARES: tl.constexpr,
    SHARE_SPAN: tl.constexpr,
    WARPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The first program of each row writes its routing and the shared expert's activation.

    The others are persistent, `programs` for each (row, rank) pair. Each finds its expert in the logits, which is
    quicker than a launch that would tell it. As it ends, it prefetches `down_part` words for the next kernel.
    """
    BLOCKS: tl.constexpr = (INNER + BLOCK - 1) // BLOCK
    GATE_PART: tl.constexpr = BLOCK * GATE_ROW_WORDS
    UP_PART: tl.constexpr = BLOCK * UP_ROW_WORDS
    pdl_wait(PDL)
    program = tl.program_id(0)
    if program < count:
        own = program + tl.zeros((1, 1), tl.int32)
        route_rows(
            logits + own * stride, probs, chosen, weights, shared_weight, own, EXPERTS, EXPERT_SPAN, USED, USED_SPAN
        )
        column = tl.arange(0, SHARED_SPAN)
        within = column < SHARED
        shared = silu(tl.load(shared_gate + program * stride + column, mask=within, other=0.0))
        shared *= tl.load(shared_up + program * stride + column, mask=within, other=0.0)
        tl.store(shared_swiglu + program * SHARED + column, shared, mask=within)
        tl.store(shared_operand + program * SHARED + plane_order(column, SHARED), shared, mask=within)
    else:
        pair, first_block = (program - count) // programs, (program - count) % programs
        row, block = pair // USED, first_block
        loaded = load_squares(squares, row, SHARES, SHARE_SPAN)
        x = hold((gained + row * WIDTH,), WIDTH // 32, SPAN)
        mine = ranked(logits + row * stride, pair % USED, EXPERTS, EXPERT_SPAN, WARPS).to(tl.int64)
        if entry_of is not None:
            mine = tl.load(entry_of + mine).to(tl.int64)
        gates_at, ups_at = gate_words + mine * GATE_WORDS, up_words + mine * UP_WORDS
        if FETCH:
            prefetch(gates_at + block * GATE_PART, 4 * GATE_PART, PDL)
            prefetch(ups_at + block * UP_PART, 4 * UP_PART, PDL)
        factor = norm_factors((loaded,), eps, WIDTH)
        while block < BLOCKS:
            if FETCH:  # noqa: SIM102
                if block + programs < BLOCKS:
                    prefetch(gates_at + (block + programs) * GATE_PART, 4 * GATE_PART, PDL)
                    prefetch(ups_at + (block + programs) * UP_PART, 4 * UP_PART, PDL)
            last = INNER - 1 - block * BLOCK if INNER % BLOCK else None
            gate_first, up_first = gates_at + block * GATE_PART, ups_at + block * UP_PART
            gates = row_products(gate_first, last, gate_table, x, GATE_DECODE, GATE_ROW_WORDS, BLOCK, WIDTH // 32, SPAN)
            ups = row_products(up_first, last, up_table, x, UP_DECODE, UP_ROW_WORDS, BLOCK, WIDTH // 32, SPAN)
            gate, up = tl.split(add_down(gates + ups) * factor)
            hidden = silu(gate) * up
            channel = tl.minimum(block * BLOCK + tl.arange(0, BLOCK), INNER - 1)
            tl.store(gate_out + pair * INNER + channel, gate)
            tl.store(up_out + pair * INNER + channel, up)
            tl.store(swiglu_out + pair * INNER + channel, hidden)
            tl.store(operand + pair * INNER + plane_order(channel, INNER), hidden)
            block += programs
        if down_part > 0:
            prefetch(down_words + mine * DOWN_WORDS + first_block * down_part, 4 * down_part, PDL)


def experts_up(
    gate: Packed, up: Packed, down: Packed, x: Normed, r: Routing, routed: FfnBuffers, shared: FfnBuffers
) -> None:
    """From the router's logits and the shared expert's gate and up, which share a stride, to every SwiGLU."""
    count, inner, span = len(r.logits), down.columns, span_for(gate.units)
    block, warps = (min(pow2(inner), 2**18 // span), 1) if INTERPRETED else (BLOCK, span // 32)
    fetch = down.source.device == x.gained.device and inner % block == 0  # weights on the host are not prefetched
    programs = persistent_programs(cdiv(inner, block), count * r.used, warps, REGISTERS, others=count)
    down_words = x.width * down.row_words
    down_part = down_words // (4 * count * programs) * 4 if fetch else 0  # in all, what `experts_down` reads first
    launch(
        experts_up_kernel, (count * (1 + r.used * programs),), gate.source, gate.table,
        up.source, up.table, down.source, down.entry_of, x.gained, x.squares, x.eps, r.logits, r.logits.stride(0),
        r.probs, r.chosen, r.weights, r.shared_weight, routed.gate, routed.up, routed.swiglu, routed.operand,
        shared.gate, shared.up, shared.swiglu, shared.operand, count, programs, down_part,
        GATE_DECODE=gate.decode, GATE_ROW_WORDS=gate.row_words, UP_DECODE=up.decode, UP_ROW_WORDS=up.row_words,
        GATE_WORDS=gate.expert_words(r.experts), UP_WORDS=up.expert_words(r.experts),
        DOWN_WORDS=down.expert_words(r.experts), FETCH=fetch,
        EXPERTS=r.experts, EXPERT_SPAN=pow2(r.experts), USED=r.used, USED_SPAN=pow2(r.used), INNER=inner, BLOCK=block,
        SHARED=shared.swiglu.shape[1], SHARED_SPAN=pow2(shared.swiglu.shape[1]),
        WIDTH=x.width, SPAN=span, SHARES=x.shares, SHARE_SPAN=pow2(x.shares), WARPS=warps,
        **compile_options(warps, REGISTERS),
        moved=(gate.nbytes + up.nbytes) // r.experts * min(r.experts, count * r.used),
    )  # fmt: skip
