"""Norms, activations and sums that take a whole row at once, and leave it as the next matmul's operand."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tapgate.kernels.linear.operand import Operand, emit
from tapgate.kernels.moe.routing import Routing
from tapgate.kernels.pointwise.math import rms_norm, sigmoid, silu
from tapgate.kernels.runtime import tiles
from tapgate.kernels.runtime.launch import cdiv, inline, launch, pow2
from tapgate.kernels.runtime.ptx import pdl_wait


@inline
def _tile(count: tl.tensor, ROWS: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr) -> tl.tuple:
    """This program's rows [n, 1] and the columns [1, SPAN]. A short last tile repeats its last row."""
    pdl_wait(PDL)
    return tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), count - 1)[:, None], tl.arange(0, SPAN)[None, :]


def _over_rows(kernel: Any, like: Tensor, *args: Any, passes: int, **constants: Any) -> None:
    """Launch over the rows of `like`, which the kernel reads or writes `passes` times over."""
    count, columns = like.shape
    span = constants.pop("SPAN", pow2(columns))
    rows = min(tiles.ROWWISE_ROWS, pow2(count), 2**20 // span)
    launch(
        kernel, (cdiv(count, rows),), *args, count, COLUMNS=columns, ROWS=rows, SPAN=span, **constants,
        num_warps=min(max(span // 512, 1), 16), moved=passes * 4 * like.numel(),
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def norm_kernel(
    x: tl.tensor,
    addend: tl.tensor,
    stream: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, column = _tile(count, ROWS, SPAN, PDL)
    at, inside = row * COLUMNS + column, column < COLUMNS
    total = tl.load(x + at, mask=inside, other=0.0)
    if addend is not None:
        total += tl.load(addend + at, mask=inside, other=0.0)
        tl.store(stream + at, total, mask=inside)
    normed = rms_norm(total, tl.load(gain + column, mask=inside, other=0.0), eps, COLUMNS)
    tl.store(out + at, normed, mask=inside)
    emit(values, scales, row, column, normed, COLUMNS)


def norm(
    x: Tensor,
    gain: Tensor,
    eps: float,
    out: Tensor,
    operand: Operand,
    addend: Tensor | None = None,
    stream: Tensor | None = None,
) -> None:
    """out = rms_norm(x). With an addend, stream = x + addend is normed instead."""
    _over_rows(norm_kernel, x, x, addend, stream, gain, eps, out, operand.values, operand.scales, passes=3)


@triton.jit(do_not_specialize=["count"])
def norm_pair_kernel(
    first: tl.tensor,
    first_gain: tl.tensor,
    second: tl.tensor,
    second_gain: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = COLUMNS // 2
    row, column = _tile(count, ROWS, SPAN, PDL)
    left, right = column < WIDTH, (column >= WIDTH) & (column < COLUMNS)
    a = tl.load(first + row * WIDTH + column, mask=left, other=0.0)
    b = tl.load(second + row * WIDTH + (column - WIDTH), mask=right, other=0.0)
    a = rms_norm(a, tl.load(first_gain + column, mask=left, other=0.0), eps, WIDTH)
    b = rms_norm(b, tl.load(second_gain + (column - WIDTH), mask=right, other=0.0), eps, WIDTH)
    both = tl.where(left, a, b)
    tl.store(out + row * COLUMNS + column, both, mask=column < COLUMNS)
    emit(values, scales, row, column, both, COLUMNS)


def norm_pair(
    first: Tensor, first_gain: Tensor, second: Tensor, second_gain: Tensor, eps: float, out: Tensor, operand: Operand
) -> None:
    """out = rms_norm(first) and rms_norm(second), side by side."""
    args = (first, first_gain, second, second_gain, eps, out, operand.values, operand.scales)
    _over_rows(norm_pair_kernel, out, *args, passes=2)


@triton.jit(do_not_specialize=["count"])
def swiglu_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, column = _tile(count, ROWS, SPAN, PDL)
    at, inside = row * stride + column, column < COLUMNS
    hidden = silu(tl.load(gate + at, mask=inside, other=0.0)) * tl.load(up + at, mask=inside, other=0.0)
    tl.store(out + row * COLUMNS + column, hidden, mask=inside)
    emit(values, scales, row, column, hidden, COLUMNS)


def swiglu(gate: Tensor, up: Tensor, out: Tensor, operand: Operand) -> None:
    """out = silu(gate) * up. The two share a stride."""
    _over_rows(swiglu_kernel, out, gate, up, gate.stride(0), out, operand.values, operand.scales, passes=3)


@triton.jit(do_not_specialize=["count"])
def gated_norm_kernel(
    x: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    z: tl.tensor,
    z_stride: tl.tensor,
    out: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, column = _tile(count, ROWS, SPAN, PDL)
    at, inside = row * COLUMNS + column, column < COLUMNS
    heads = tl.reshape(tl.load(x + at, mask=inside, other=0.0), (ROWS, SPAN // DIM, DIM))
    normed = tl.reshape(rms_norm(heads, 1.0, eps, DIM), (ROWS, SPAN)) * tl.load(gain + column % DIM)
    gated = normed * silu(tl.load(z + row * z_stride + column, mask=inside, other=0.0))
    tl.store(out + at, gated, mask=inside)
    emit(values, scales, row, column, gated, COLUMNS)


def gated_norm(x: Tensor, gain: Tensor, eps: float, z: Tensor, out: Tensor, operand: Operand) -> None:
    """out = rms_norm of each head of x, times silu(z)."""
    args = (x, gain, eps, z, z.stride(0), out, operand.values, operand.scales)
    _over_rows(gated_norm_kernel, out, *args, DIM=len(gain), passes=3)


@inline
def output_gate(projected: tl.tensor, column: tl.tensor, inside: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """The query projection holds each head's query and then its gate."""
    return sigmoid(tl.load(projected + (column // DIM * (2 * DIM) + DIM + column % DIM), mask=inside, other=0.0))


@triton.jit(do_not_specialize=["count"])
def gate_heads_kernel(
    x: tl.tensor,
    projected: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, column = _tile(count, ROWS, SPAN, PDL)
    at, inside = row * COLUMNS + column, column < COLUMNS
    gated = tl.load(x + at, mask=inside, other=0.0) * output_gate(projected + row * stride, column, inside, DIM)
    tl.store(out + at, gated, mask=inside)
    emit(values, scales, row, column, gated, COLUMNS)


def gate_heads(x: Tensor, projected: Tensor, head_dim: int, out: Tensor, operand: Operand) -> None:
    """out = attention's output times the sigmoid of the gates in the query projection."""
    args = (x, projected, projected.stride(0), out, operand.values, operand.scales)
    _over_rows(gate_heads_kernel, out, *args, DIM=head_dim, passes=3)


@triton.jit(do_not_specialize=["count"])
def mix_experts_kernel(
    down: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    shared: tl.tensor,
    shared_weight: tl.tensor,
    routed_out: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    USED: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, column = _tile(count, ROWS, SPAN, PDL)
    at, inside = row * COLUMNS + column, column < COLUMNS
    routed = tl.zeros((ROWS, SPAN), tl.float32)
    for rank in tl.static_range(USED):
        pair = row * USED + rank
        routed += tl.load(down + pair.to(tl.int64) * COLUMNS + column, mask=inside) * tl.load(weights + pair)
    routed *= scale
    tl.store(routed_out + at, routed, mask=inside)
    tl.store(out + at, routed + tl.load(shared + at, mask=inside) * tl.load(shared_weight + row), mask=inside)


def mix_experts(down: Tensor, shared: Tensor, r: Routing, routed_sum: Tensor, out: Tensor) -> None:
    """routed_sum = the weighted sum of each row's experts, and out = that plus the gated shared expert."""
    args = (down, r.weights, r.scale, shared, r.shared_weight, routed_sum, out)
    _over_rows(mix_experts_kernel, out, *args, USED=r.used, passes=r.used + 3)
