"""The end of the MoE block in prefill: the weighted sum of the experts' outputs."""

import triton
import triton.language as tl
from torch import Tensor

from tapgate.kernels.moe.routing import Routing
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
        routed += tl.load(down + pair.to(tl.int64) * COLUMNS + column, mask=inside) * tl.load(weights + pair)
    routed *= scale
    if tapped:
        tl.store(routed_out + at, routed, mask=inside)
    tl.store(out + at, routed + tl.load(shared + at, mask=inside) * tl.load(shared_weight + row), mask=inside)


def mix_experts(down: Tensor, shared: Tensor, r: Routing, routed_sum: Tensor, out: Tensor, tapped: bool = True) -> None:
    """out = the weighted sum of each row's experts, plus the gated shared expert. If `tapped`, routed_sum = the sum."""
    args = (down, r.weights, r.scale, shared, r.shared_weight, routed_sum, out, int(tapped))
    launch_over_rows(mix_experts_kernel, out, *args, USED=r.used, passes=r.used + 2 + tapped)
