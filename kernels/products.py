"""The inner loop of every decode matmul: float32 multiply-adds on exactly decoded weights.

A row's sum is formed in an order that depends on the matrix's width alone, so it has the same bits beside any other
rows. Kernels that use this are compiled without contraction, so that only the multiply-adds written here are fused.
"""

import triton.language as tl

from tapgate.kernels.formats.fields import Weights, lanes
from tapgate.kernels.launch import INTERPRETED, inline, pow2

MAX_WARPS = 4


def span_for(units: int) -> int:
    """Units taken at once. On a card, one for each thread of the program."""
    if INTERPRETED:
        return pow2(units)
    return next((32 * warps for warps in (MAX_WARPS, 2) if units % (32 * warps) == 0), 32)


@inline
def unit_products(weights: Weights, x: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    """Each unit's weights times its activations, as [rows, units]. `x` [1, units, 1] points into the first plane."""
    first = x + lanes()
    total = weights[0] * tl.load(first)
    for p in tl.static_range(1, 8):
        total = tl.fma(weights[p], tl.load(first + p * PLANE), total)
    return tl.sum(total, axis=2)


@inline
def row_products(
    rows: tl.tensor,
    table: tl.tensor,
    inputs: tl.tuple,
    DECODE: tl.constexpr,
    UNITS: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tuple:
    """Packed `rows` [n] times each of the operand rows that `inputs` point at."""
    sums: tl.tuple = ()
    for _ in tl.static_range(len(inputs)):
        sums += (tl.zeros((rows.shape[0], SPAN), tl.float32),)
    for start in range(0, UNITS, SPAN):
        wanted = start + tl.arange(0, SPAN)
        unit = tl.minimum(wanted, UNITS - 1)[None, :, None]
        weights = DECODE(rows[:, None, None], table, unit, UNITS)
        grown: tl.tuple = ()
        for r in tl.static_range(len(inputs)):
            products = unit_products(weights, inputs[r] + unit * 4, UNITS * 4)
            if UNITS % SPAN != 0:
                products = tl.where((wanted < UNITS)[None, :], products, 0.0)
            grown += (sums[r] + products,)
        sums = grown
    totals: tl.tuple = ()
    for r in tl.static_range(len(inputs)):
        totals += (tl.sum(sums[r], axis=1),)
    return totals
