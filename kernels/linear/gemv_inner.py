"""The inner loop of every decode matmul: float32 multiply-adds on exactly decoded weights.

A row's sum is formed in an order that depends on the matrix's width alone, so it has the same bits beside any other
rows. Kernels that use this are compiled without contraction, so that only the multiply-adds written here are fused.
"""

from typing import Any

import triton.language as tl

from tapgate.kernels.formats.fields import lanes
from tapgate.kernels.runtime.launch import INTERPRETED, inline, pow2
from tapgate.kernels.runtime.ptx import ON_GPU


def span_for(units: int) -> int:
    """Units taken at once. On a GPU, one for each thread of the program."""
    if INTERPRETED:
        return pow2(units)
    return next((32 * warps for warps in (4, 2) if units % (32 * warps) == 0), 32)


def compile_options(warps: int, registers: int) -> dict[str, Any]:
    """Told how many registers it may use, ptxas issues a tile's loads together."""
    return {"num_warps": warps, "num_stages": 1, "enable_fp_fusion": False, "maxnreg": registers}


@inline
def side_by_side(parts: tl.tuple) -> tl.tensor:
    """Up to 16 tensors [1, n] or [n] as [n, parts]. The last is repeated up to a power of two."""
    N: tl.constexpr = parts[0].numel
    for _ in tl.static_range(7):
        if len(parts) & (len(parts) - 1):
            parts += (parts[len(parts) - 1],)
    for _ in tl.static_range(4):
        if len(parts) > 1:
            joined: tl.tuple = ()
            for i in tl.static_range(len(parts) // 2):
                joined += (tl.join(parts[i], parts[i + len(parts) // 2]),)
            parts = joined
    return tl.reshape(parts[0], (N, parts[0].numel // N))


@inline
def unit_inputs(inputs: tl.tuple, unit: tl.tensor, UNITS: tl.constexpr) -> tl.tuple:
    """For each operand row that `inputs` point at, the eight tensors that meet a decoder's."""
    place = unit * 4 + lanes()
    xs: tl.tuple = ()
    for r in tl.static_range(len(inputs)):
        start = inputs[r] + place
        for p in tl.static_range(8):
            xs += (tl.load(start + p * (4 * UNITS)),)
    return xs


@inline
def unit_products(
    first: tl.tensor,
    last: tl.tensor,
    table: tl.tensor,
    unit: tl.tensor,
    xs: tl.tuple,
    DECODE: tl.constexpr,
    ROW_WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
    UNITS: tl.constexpr,
) -> tl.tuple:
    """For each row of `unit_inputs`, the products [units, BLOCK] of units of `BLOCK` packed rows from `first` on.

    Rows after `last`, if it is given, repeat that one. On a GPU the rows are taken one at a time, which leaves the
    compiler no choice of layout: a thread keeps one unit's activations and uses them for every row.
    """
    PARTS: tl.constexpr = BLOCK if ON_GPU else 1
    ROWS: tl.constexpr = len(xs) // 8
    sums: tl.tuple = ()
    for part in tl.static_range(PARTS):
        row = part + tl.arange(0, BLOCK // PARTS)[:, None, None]
        if last is not None:
            row = tl.minimum(row, last)
        weights, factor = DECODE(first + row * ROW_WORDS, table, unit, UNITS)
        for r in tl.static_range(ROWS):
            total = weights[0] * xs[8 * r]
            for p in tl.static_range(1, 8):
                total = tl.fma(weights[p], xs[8 * r + p], total)
            sums += (tl.sum(total, axis=2) * factor,)
    products: tl.tuple = ()
    for r in tl.static_range(ROWS):
        own: tl.tuple = ()
        for part in tl.static_range(PARTS):
            own += (sums[part * ROWS + r],)
        products += (side_by_side(own) if ON_GPU else tl.trans(own[0]),)
    return products


@inline
def _span_units(start: tl.tensor, UNITS: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    return tl.minimum(start + tl.arange(0, SPAN), UNITS - 1)[None, :, None]


@inline
def hold(inputs: tl.tuple, UNITS: tl.constexpr, SPAN: tl.constexpr) -> tl.tuple:
    """Operand rows for `row_products`. If one span covers them they are loaded now, once for every iteration."""
    return unit_inputs(inputs, _span_units(0, UNITS, SPAN), UNITS) if UNITS <= SPAN else inputs


@inline
def row_products(
    first: tl.tensor,
    last: tl.tensor,
    table: tl.tensor,
    held: tl.tuple,
    DECODE: tl.constexpr,
    ROW_WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
    UNITS: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tuple:
    """As `unit_products`, over whole rows: for each row that is `held`, sums [SPAN, BLOCK] for `add_down`."""
    sums: tl.tuple = ()
    if UNITS <= SPAN:
        whole = unit_products(first, last, table, _span_units(0, UNITS, SPAN), held, DECODE, ROW_WORDS, BLOCK, UNITS)
        for r in tl.static_range(len(whole)):
            sums += (tl.where((tl.arange(0, SPAN) < UNITS)[:, None], whole[r], 0.0) if UNITS < SPAN else whole[r],)
    else:
        for _ in tl.static_range(len(held)):
            sums += (tl.full((SPAN, BLOCK), -0.0, tl.float32),)
        for start in range(0, UNITS, SPAN):
            unit, real = _span_units(start, UNITS, SPAN), (start + tl.arange(0, SPAN) < UNITS)[:, None]
            xs = unit_inputs(held, unit, UNITS)
            products = unit_products(first, last, table, unit, xs, DECODE, ROW_WORDS, BLOCK, UNITS)
            grown: tl.tuple = ()
            for r in tl.static_range(len(held)):
                grown += (sums[r] + (tl.where(real, products[r], 0.0) if UNITS % SPAN else products[r]),)
            sums = grown
    return sums


@inline
def add_down(sums: tl.tuple) -> tl.tensor:
    """Tensors [SPAN, BLOCK] as their totals [BLOCK, tensors], padded as by `side_by_side`.

    On a GPU each warp adds its own part, and all those meet in one exchange. They are added in pairs, so that the
    layout, which changes with the number of tensors, has no say in the order.
    """
    SPAN: tl.constexpr = sums[0].shape[0]
    BLOCK: tl.constexpr = sums[0].shape[1]
    WARPS: tl.constexpr = SPAN // 32 if ON_GPU else 1
    parts: tl.tuple = ()
    for r in tl.static_range(len(sums)):
        parts += (tl.reshape(tl.sum(tl.reshape(sums[r], (WARPS, SPAN // WARPS, BLOCK)), axis=1), (WARPS * BLOCK,)),)
    joined = side_by_side(parts)
    COUNT: tl.constexpr = joined.shape[1]
    total = tl.trans(tl.reshape(joined, (WARPS, BLOCK * COUNT)))
    if WARPS == 4:
        even, odd = tl.split(tl.reshape(total, (BLOCK * COUNT, 2, 2)))
        total = even + odd
    if WARPS > 1:
        left, right = tl.split(total)
        total = left + right
    return tl.reshape(total, (BLOCK, COUNT))
