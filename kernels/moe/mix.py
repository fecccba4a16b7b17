"""The end of the MoE block in prefill: the weighted sum of the experts' outputs, the residual and the next norm."""

import triton
import triton.language as tl
from torch import Tensor

from tapgate.kernels.linear.operand import Operand
from tapgate.kernels.moe.routing import Routing
from tapgate.kernels.pointwise.norms import add_and_norm
from tapgate.kernels.pointwise.rows import launch_over_rows, tile_indices


@triton.jit(do_not_specialize=["tapped", "count"])
def mix_experts_kernel(
    down: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    shared: tl.tensor,
    shared_weight: tl.tensor,
    routed_out: tl.tensor,
    out: tl.tensor,
    residual: tl.tensor,
    stream: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    normed: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    tapped: tl.tensor,
    count: tl.tensor,
    USED: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, column = tile_indices(count, ROWS, SPAN, PDL)
    at, inside = row * COLUMNS + column, column < COLUMNS
    routed = tl.zeros((ROWS, SPAN), tl.float32)
    for rank in tl.static_range(USED):
        pair = row * USED + rank
        output = tl.load(down + pair.to(tl.int64) * COLUMNS + column, mask=inside, other=0.0)
        routed += output * tl.load(weights + pair)
    routed *= scale
    mixed = routed + tl.load(shared + at, mask=inside, other=0.0) * tl.load(shared_weight + row)
    if tapped:
        tl.store(routed_out + at, routed, mask=inside)
        tl.store(out + at, mixed, mask=inside)
    add_and_norm(mixed, (residual, stream, gain, eps, normed, values, scales), tapped, row, column, COLUMNS)


def mix_experts(
    down: Tensor,
    shared: Tensor,
    r: Routing,
    routed_sum: Tensor,
    out: Tensor,
    residual: Tensor,
    stream: Tensor,
    gain: Tensor,
    eps: float,
    normed: Tensor,
    operand: Operand,
    tapped: bool = True,
) -> None:
    """routed_sum = the weighted sum of each row's experts; out = that plus the gated shared expert.

    Then stream = residual + out, and normed = its norm. Unless `tapped`, only the stream and the operand are written.
    """
    mix = (down, r.weights, r.scale, shared, r.shared_weight, routed_sum, out)
    norm = (residual, stream, gain, eps, normed, operand.values, operand.scales)
    launch_over_rows(mix_experts_kernel, out, *mix, *norm, int(tapped), USED=r.used, passes=r.used + 3.5 + 3 * tapped)
