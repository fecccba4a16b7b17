"""The inner loop of every decode matmul: float32 multiply-adds on exactly decoded weights.

A row's sum is formed in an order that depends on the matrix's width alone, so it has the same bits beside any other
rows. Kernels that use this are compiled without contraction, so that only the multiply-adds written here are fused.
"""

from typing import Any

import triton.language as tl

from tapgate.kernels.formats.fields import lanes
from tapgate.kernels.launch import INTERPRETED, inline, pow2
from tapgate.kernels.primitives import ON_CARD

REGISTERS = 128  # told that it may use these, ptxas issues a tile's loads together


def span_for(units: int, most_warps: int = 4) -> int:
    """Units taken at once. On a card, one for each thread of the program."""
    if INTERPRETED:
        return pow2(units)
    return next((32 * warps for warps in (4, 2) if warps <= most_warps and units % (32 * warps) == 0), 32)


def compile_options(warps: int, registers: int | None = REGISTERS) -> dict[str, Any]:
    return {"num_warps": warps, "num_stages": 1, "enable_fp_fusion": False, "maxnreg": registers}


@inline
def _side_by_side(parts: tl.tuple) -> tl.tensor:
    """Up to 16 tensors [1, units] as [units, parts]."""
    for _ in tl.static_range(4):
        if len(parts) > 1:
            joined: tl.tuple = ()
            for i in tl.static_range(len(parts) // 2):
                joined += (tl.join(parts[i], parts[i + len(parts) // 2]),)
            parts = joined
    return tl.reshape(parts[0], (parts[0].shape[1], parts[0].numel // parts[0].shape[1]))


@inline
def unit_products(
    first: tl.tensor,
    last: tl.tensor,
    table: tl.tensor,
    unit: tl.tensor,
    inputs: tl.tuple,
    DECODE: tl.constexpr,
    ROW_WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
    UNITS: tl.constexpr,
) -> tl.tuple:
    """For each operand row in `inputs`, the products [units, BLOCK] of units of `BLOCK` packed rows from `first` on.

    Rows after `last`, if it is given, repeat that one. On a card the rows are taken one at a time, which leaves the
    compiler no choice of layout: a thread keeps one unit's activations and uses them for every row.
    """
    PARTS: tl.constexpr = BLOCK if ON_CARD else 1
    place = unit * 4 + lanes()
    xs: tl.tuple = ()
    for r in tl.static_range(len(inputs)):
        start = inputs[r] + place
        for p in tl.static_range(8):
            xs += (tl.load(start + p * (4 * UNITS)),)
    sums: tl.tuple = ()
    for part in tl.static_range(PARTS):
        row = part + tl.arange(0, BLOCK // PARTS)[:, None, None]
        if last is not None:
            row = tl.minimum(row, last)
        weights = DECODE(first + row * ROW_WORDS, table, unit, UNITS)
        for r in tl.static_range(len(inputs)):
            total = weights[0] * xs[8 * r]
            for p in tl.static_range(1, 8):
                total = tl.fma(weights[p], xs[8 * r + p], total)
            sums += (tl.sum(total, axis=2),)
    products: tl.tuple = ()
    for r in tl.static_range(len(inputs)):
        own: tl.tuple = ()
        for part in tl.static_range(PARTS):
            own += (sums[part * len(inputs) + r],)
        products += (_side_by_side(own) if ON_CARD else tl.trans(own[0]),)
    return products


@inline
def row_products(
    first: tl.tensor,
    last: tl.tensor,
    table: tl.tensor,
    inputs: tl.tuple,
    DECODE: tl.constexpr,
    ROW_WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
    UNITS: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tuple:
    """As `unit_products`, over whole rows: for each input, sums [SPAN, BLOCK] that are yet to be added down."""
    sums: tl.tuple = ()
    for _ in tl.static_range(len(inputs)):
        sums += (tl.full((SPAN, BLOCK), -0.0, tl.float32),)
    for start in range(0, UNITS, SPAN):
        wanted = start + tl.arange(0, SPAN)
        unit = tl.minimum(wanted, UNITS - 1)[None, :, None]
        products = unit_products(first, last, table, unit, inputs, DECODE, ROW_WORDS, BLOCK, UNITS)
        grown: tl.tuple = ()
        for r in tl.static_range(len(inputs)):
            grown += (
                sums[r] + (tl.where((wanted < UNITS)[:, None], products[r], 0.0) if UNITS % SPAN else products[r]),
            )
        sums = grown
    return sums
