"""The MoE block on the decode path, in two launches after the router's."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from tapgate.kernels.formats.packed import Packed
from tapgate.kernels.launch import INTERPRETED, cdiv, launch, pow2
from tapgate.kernels.operand import plane_order
from tapgate.kernels.primitives import await_inputs, bound, prefetch
from tapgate.kernels.products import REGISTERS, compile_options, row_products, span_for, unit_products
from tapgate.kernels.routing import Routing, order_keys, route_rows, take_best
from tapgate.kernels.scalar import silu
from tapgate.kernels.stream import Normed, load_squares, norm_factor, publish

UP_BLOCK = 4  # channels of an expert that one program computes on a card
MAX_REPEAT = 8  # such blocks in one program
DOWN_FETCH_ROWS = 4  # with more rows, the experts' down matrices would not stay in L2 until they are read


@dataclass(frozen=True)
class Activations:
    """What one FFN computes. For routed experts, a row of these is a (row, rank) pair."""

    gate: Tensor  # [rows, width], maybe strided
    up: Tensor  # as gate
    swiglu: Tensor  # [rows, width]
    operand: Tensor  # swiglu again, as the down matmul reads it
    down: Tensor  # [rows, model width]


@triton.jit(do_not_specialize=["count", "repeat"])
def experts_up_kernel(
    gate_words: tl.tensor,
    gate_table: tl.tensor,
    up_words: tl.tensor,
    up_table: tl.tensor,
    down_words: tl.tensor,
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
    repeat: tl.tensor,
    GATE_DECODE: tl.constexpr,
    GATE_ROW_WORDS: tl.constexpr,
    UP_DECODE: tl.constexpr,
    UP_ROW_WORDS: tl.constexpr,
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
    EARLY: tl.constexpr,
) -> None:
    """The first program of each row writes its routing and the shared expert's activation.

    Each of the others finds its own expert in the logits, which is quicker than a launch that would tell it. It
    then computes `repeat` blocks of that expert, so that a wider pass needs no more programs than a single row.
    """
    BLOCKS: tl.constexpr = (INNER + BLOCK - 1) // BLOCK
    DOWN_PART: tl.constexpr = DOWN_WORDS // BLOCKS // 4 * 4
    GATE_PART: tl.constexpr = BLOCK * GATE_ROW_WORDS
    UP_PART: tl.constexpr = BLOCK * UP_ROW_WORDS
    await_inputs(EARLY)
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
        groups = (BLOCKS + repeat - 1) // repeat
        pair, begin = (program - count) // groups, (program - count) % groups * repeat
        row, end = pair // USED, tl.minimum(begin + repeat, BLOCKS)
        expert = tl.arange(0, EXPERT_SPAN)
        keys = order_keys(tl.load(logits + row * stride + expert, mask=expert < EXPERTS), expert, EXPERTS)
        loaded = load_squares(squares, row, SHARES, SHARE_SPAN)
        best = tl.zeros((1,), tl.int32)
        for _ in range(bound(pair % USED + 1)):
            best, keys = take_best(keys, expert)
        mine = tl.max(best, axis=0).to(tl.int64)
        gates_at, ups_at = gate_words + mine * (INNER * GATE_ROW_WORDS), up_words + mine * (INNER * UP_ROW_WORDS)
        if FETCH:
            prefetch(gates_at + begin * GATE_PART, 4 * GATE_PART, EARLY)
            prefetch(ups_at + begin * UP_PART, 4 * UP_PART, EARLY)
        x, factor = (gained + row * WIDTH,), norm_factor(loaded, eps, WIDTH)
        for block in range(bound(begin), bound(end)):
            last = INNER - 1 - block * BLOCK if INNER % BLOCK else None
            if FETCH:  # noqa: SIM102
                if block + 1 < end:
                    prefetch(gates_at + (block + 1) * GATE_PART, 4 * GATE_PART, EARLY)
                    prefetch(ups_at + (block + 1) * UP_PART, 4 * UP_PART, EARLY)
            gate_first, up_first = gates_at + block * GATE_PART, ups_at + block * UP_PART
            gates = row_products(gate_first, last, gate_table, x, GATE_DECODE, GATE_ROW_WORDS, BLOCK, WIDTH // 32, SPAN)
            if DOWN_PART > 0:  # this block's part of the expert's down matrix, for the next kernel
                prefetch(down_words + mine * DOWN_WORDS + block * DOWN_PART, 4 * DOWN_PART, EARLY)
            ups = row_products(up_first, last, up_table, x, UP_DECODE, UP_ROW_WORDS, BLOCK, WIDTH // 32, SPAN)
            gate, up = tl.split(tl.sum(tl.join(gates[0], ups[0]), axis=0) * factor)
            hidden = silu(gate) * up
            channel = tl.minimum(block * BLOCK + tl.arange(0, BLOCK), INNER - 1)
            tl.store(gate_out + pair * INNER + channel, gate)
            tl.store(up_out + pair * INNER + channel, up)
            tl.store(swiglu_out + pair * INNER + channel, hidden)
            tl.store(operand + pair * INNER + plane_order(channel, INNER), hidden)


def experts_up(
    gate: Packed, up: Packed, down: Packed, x: Normed, r: Routing, routed: Activations, shared: Activations
) -> None:
    """From the router's logits and the shared expert's gate and up, which share a stride, to every SwiGLU."""
    count, inner, span = len(r.logits), down.columns, span_for(gate.units)
    block = min(pow2(inner), 2**18 // span) if INTERPRETED else UP_BLOCK
    fetch = down.words.device == x.gained.device and inner % block == 0  # weights on the host are not prefetched
    repeat = min(count, MAX_REPEAT)
    launch(
        experts_up_kernel, (count * (1 + r.used * cdiv(inner, block * repeat)),), gate.words, gate.table,
        up.words, up.table, down.words, x.gained, x.squares, x.eps, r.logits, r.logits.stride(0),
        r.probs, r.chosen, r.weights, r.shared_weight, routed.gate, routed.up, routed.swiglu, routed.operand,
        shared.gate, shared.up, shared.swiglu, shared.operand, count, repeat,
        GATE_DECODE=gate.decode, GATE_ROW_WORDS=gate.row_words, UP_DECODE=up.decode, UP_ROW_WORDS=up.row_words,
        DOWN_WORDS=x.width * down.row_words if fetch and count <= DOWN_FETCH_ROWS else 0, FETCH=fetch,
        EXPERTS=r.experts, EXPERT_SPAN=pow2(r.experts), USED=r.used, USED_SPAN=pow2(r.used), INNER=inner, BLOCK=block,
        SHARED=shared.swiglu.shape[1], SHARED_SPAN=pow2(shared.swiglu.shape[1]),
        WIDTH=x.width, SPAN=span, SHARES=x.shares, SHARE_SPAN=pow2(x.shares),
        **compile_options(cdiv(span, 32)),
        moved=(gate.nbytes + up.nbytes) // r.experts * min(r.experts, count * r.used),
    )  # fmt: skip


@triton.jit
def experts_down_kernel(
    words: tl.tensor,
    table: tl.tensor,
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
    UNITS: tl.constexpr,
    SPAN: tl.constexpr,
    SHARED_DECODE: tl.constexpr,
    SHARED_ROW_WORDS: tl.constexpr,
    SHARED_UNITS: tl.constexpr,
    SHARED_SPAN: tl.constexpr,
    USED: tl.constexpr,
    USED_SPAN: tl.constexpr,
    WIDTH: tl.constexpr,
    SHARE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A row's experts are read side by side, as if they were one wide matrix."""
    share, row = tl.program_id(0), tl.program_id(1)
    shared_first = shared_words + share * (SHARE * SHARED_ROW_WORDS)
    last = WIDTH - 1 - share * SHARE if WIDTH % SHARE else None
    if last is None:
        prefetch(shared_first, 4 * SHARE * SHARED_ROW_WORDS, EARLY)
    channel = tl.minimum(share * SHARE + tl.arange(0, SHARE), WIDTH - 1)
    gains = tl.load(gain + channel)
    await_inputs(EARLY)

    at, rank, place = row * WIDTH + channel, tl.arange(0, USED_SPAN)[:, None], tl.arange(0, USED_SPAN * SPAN)
    pair = (row * USED + tl.minimum(place // SPAN, USED - 1))[None, :, None]
    first = words + (tl.load(chosen + pair).to(tl.int64) * WIDTH + share * SHARE) * ROW_WORDS
    before, shared_gate = tl.load(residual + at), tl.load(shared_weight + row)
    mix = tl.load(weights + row * USED + rank, mask=rank < USED, other=0.0)
    shared_sums = row_products(
        shared_first, last, shared_table, (shared_operand + row * (32 * SHARED_UNITS),),
        SHARED_DECODE, SHARED_ROW_WORDS, SHARE, SHARED_UNITS, SHARED_SPAN,
    )[0]  # fmt: skip
    unit, x = tl.minimum(place % SPAN, UNITS - 1)[None, :, None], (operand + pair * (32 * UNITS),)
    products = unit_products(first, last, table, unit, x, DECODE, ROW_WORDS, SHARE, UNITS)[0]
    if UNITS != SPAN:
        products = tl.where((place % SPAN < UNITS)[:, None], products, 0.0)
    down, shared = tl.sum(tl.reshape(products, (USED_SPAN, SPAN, SHARE)), axis=1), tl.sum(shared_sums, axis=0)
    tl.store(down_out + (row * USED + rank) * WIDTH + channel[None, :], down, mask=rank < USED)
    routed = tl.sum(down * mix, axis=0) * scale
    total = routed + shared * shared_gate
    tl.store(shared_out + at, shared)
    tl.store(routed_out + at, routed)
    tl.store(out + at, total)
    tl.store(stream + at, before + total)
    publish(before + total, gains, gained, squares, row, share, WIDTH, SHARE)


def experts_down(
    down: Packed,
    shared_down: Packed,
    r: Routing,
    routed: Activations,
    shared: Activations,
    routed_sum: Tensor,
    out: Tensor,
    residual: Tensor,
    stream: Tensor,
    gain: Tensor,
    normed: Normed,
) -> None:
    """out = routed_sum + the gated shared expert, and stream = residual + out. Starts the stream's norm."""
    span = pow2(down.units)
    warps = min(cdiv(pow2(r.used) * span, 32), 16)
    launch(
        experts_down_kernel, (normed.shares, len(out)), down.words, down.table, shared_down.words, shared_down.table,
        routed.operand, shared.operand, r.chosen, r.weights, r.shared_weight, r.scale,
        routed.down, shared.down, routed_sum, out, residual, stream, gain, normed.gained, normed.squares,
        DECODE=down.decode, ROW_WORDS=down.row_words, UNITS=down.units, SPAN=span,
        SHARED_DECODE=shared_down.decode, SHARED_ROW_WORDS=shared_down.row_words, SHARED_UNITS=shared_down.units,
        SHARED_SPAN=min(pow2(shared_down.units), 32), USED=r.used, USED_SPAN=pow2(r.used),
        WIDTH=normed.width, SHARE=normed.share, **compile_options(warps, REGISTERS if len(out) == 1 else None),
        moved=down.nbytes // r.experts * min(r.experts, len(out) * r.used) + shared_down.nbytes,
    )  # fmt: skip
