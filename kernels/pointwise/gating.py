"""SwiGLU and the mixers' output gates. Each writes the next matmul's operand, and also `out` if `tapped`."""

import triton
import triton.language as tl
from torch import Tensor

from tapgate.kernels.linear.operand import Operand, emit
from tapgate.kernels.pointwise.math import rms_norm, sigmoid, silu
from tapgate.kernels.pointwise.rows import launch_over_rows, tile_indices
from tapgate.kernels.runtime.launch import inline


@triton.jit(do_not_specialize=["tapped", "count"])
def swiglu_kernel(
    gate: tl.tensor,
    up: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    tapped: tl.tensor,
    count: tl.tensor,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, column = tile_indices(count, ROWS, SPAN, PDL)
    at, inside = row * stride + column, column < COLUMNS
    hidden = silu(tl.load(gate + at, mask=inside, other=0.0)) * tl.load(up + at, mask=inside, other=0.0)
    if tapped:
        tl.store(out + row * COLUMNS + column, hidden, mask=inside)
    emit(values, scales, row, column, hidden, COLUMNS)


def swiglu(gate: Tensor, up: Tensor, out: Tensor, operand: Operand, tapped: bool = True) -> None:
    """out = silu(gate) * up. The two share a stride."""
    args = (gate, up, gate.stride(0), out, operand.values, operand.scales, int(tapped))
    launch_over_rows(swiglu_kernel, out, *args, passes=2.5 + tapped)


@triton.jit(do_not_specialize=["tapped", "count"])
def gated_norm_kernel(
    x: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    z: tl.tensor,
    z_stride: tl.tensor,
    out: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    tapped: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, column = tile_indices(count, ROWS, SPAN, PDL)
    at, inside = row * COLUMNS + column, column < COLUMNS
    heads = tl.reshape(tl.load(x + at, mask=inside, other=0.0), (ROWS, SPAN // DIM, DIM))
    normed = tl.reshape(rms_norm(heads, 1.0, eps, DIM), (ROWS, SPAN)) * tl.load(gain + column % DIM)
    gated = normed * silu(tl.load(z + row * z_stride + column, mask=inside, other=0.0))
    if tapped:
        tl.store(out + at, gated, mask=inside)
    emit(values, scales, row, column, gated, COLUMNS)


def gated_norm(
    x: Tensor, gain: Tensor, eps: float, z: Tensor, out: Tensor, operand: Operand, tapped: bool = True
) -> None:
    """out = rms_norm of each head of x, times silu(z)."""
    args = (x, gain, eps, z, z.stride(0), out, operand.values, operand.scales, int(tapped))
    launch_over_rows(gated_norm_kernel, out, *args, DIM=len(gain), passes=2.5 + tapped)


@inline
def output_gate(projected: tl.tensor, column: tl.tensor, inside: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """The query projection holds each head's query and then its gate."""
    return sigmoid(tl.load(projected + (column // DIM * (2 * DIM) + DIM + column % DIM), mask=inside, other=0.0))


@triton.jit(do_not_specialize=["tapped", "count"])
def gate_heads_kernel(
    x: tl.tensor,
    projected: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    tapped: tl.tensor,
    count: tl.tensor,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, column = tile_indices(count, ROWS, SPAN, PDL)
    at, inside = row * COLUMNS + column, column < COLUMNS
    gated = tl.load(x + at, mask=inside, other=0.0) * output_gate(projected + row * stride, column, inside, DIM)
    if tapped:
        tl.store(out + at, gated, mask=inside)
    emit(values, scales, row, column, gated, COLUMNS)


def gate_heads(x: Tensor, projected: Tensor, head_dim: int, out: Tensor, operand: Operand, tapped: bool = True) -> None:
    """out = attention's output times the sigmoid of the gates in the query projection."""
    args = (x, projected, projected.stride(0), out, operand.values, operand.scales, int(tapped))
    launch_over_rows(gate_heads_kernel, out, *args, DIM=head_dim, passes=2.5 + tapped)
