"""The delta rule for prefill as matmuls, a tile of rows at a time.

Row i decays the state S [v, k] and adds u_i k_i' to it. In a tile that starts from S, let kept_i be the decay up to and
including row i, and D_ij the decay after row j up to row i, or 0 if j > i. With a row's vectors as columns:

    U = (beta * (V - kept * S K)) inverse'    inverse = (I + beta_i D_ij k_i'k_j, below the diagonal)^-1
    O = kept * S Q + U scores'                scores = D_ij q_i'k_j
    S = kept_last * S + (D_last * U) K'

The first kernel finds all that does not depend on S, for every tile at once. The second carries S through the tiles.
Queries and keys are no longer than 1, and beta and the decays are at most 1, which bounds both matrices' entries by 1.
"""

from collections.abc import Callable
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from tapgate.kernels.batch import Batch
from tapgate.kernels.deltanet.common import DeltaLayer, DeltaRows, key_head_of
from tapgate.kernels.deltanet.halves import (
    UNIT_SCALE,
    dot_halves,
    load_halves,
    scaled_halves,
    store_halves,
    to_halves,
    transposed_halves,
)
from tapgate.kernels.runtime import tiles
from tapgate.kernels.runtime.launch import INTERPRETED, cdiv, has_large_smem, inline, launch
from tapgate.kernels.runtime.ptx import bound, spread
from tapgate.kernels.runtime.side_stream import overlapping

SOLVE_STEP, SOLVE_WARPS = 16, 1  # channels that a tensor core sums at once; more would add to its truncation
SCAN_COLUMNS, SCAN_STAGES = 64, 3  # value channels of a head in one program on a GPU; each 16 take a warp


@dataclass(frozen=True)
class SolvedTiles:
    """What the first kernel leaves for the second. A last tile is filled up with rows that change nothing."""

    unit: Tensor  # float16 [tiles, key heads, q k, high low, rows, dim], at UNIT_SCALE
    matrices: Tensor  # float16 [tiles, value heads, inverse scores, high low, rows, rows], at UNIT_SCALE
    factors: Tensor  # [tiles, value heads, beta kept D_last, rows]


@inline
def _invert_by_substitution(lower: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """(I + lower)^-1, a row at a time. With keys that are alike, a series in powers of `lower` would blow up."""
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    upper, inverse = tl.trans(lower), tl.where(i == j, 1.0, 0.0)
    for row in range(1, bound(rows)):
        weights = tl.gather(upper, spread(row, i), axis=1)
        inverse = tl.where(i == row, inverse - tl.sum(weights * inverse, axis=0, keep_dims=True), inverse)
    return inverse


@triton.jit(do_not_specialize=["count"])
def delta_solve_kernel(
    unit: tl.tensor,
    gates: tl.tensor,
    unit_halves: tl.tensor,
    matrices: tl.tensor,
    factors: tl.tensor,
    count: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ADJACENT: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A program takes one tile of one key head, and each value head that uses it."""
    KEYS: tl.constexpr = KEY_HEADS * DIM
    key_head, tile = tl.program_id(0), tl.program_id(1)
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    row = tile * ROWS + i
    inside = row < count
    unit_halves += (tile * KEY_HEADS + key_head) * (4 * ROWS * DIM)
    q_dot_k, k_dot_k = tl.zeros((ROWS, ROWS), tl.float32), tl.zeros((ROWS, ROWS), tl.float32)
    for start in range(0, DIM, STEP):
        index = start + tl.arange(0, STEP)[None, :]
        q_at = unit + row * (2 * KEYS) + key_head * DIM + index
        q = to_halves(tl.load(q_at, mask=inside, other=0.0) * UNIT_SCALE)
        k = to_halves(tl.load(q_at + KEYS, mask=inside, other=0.0) * UNIT_SCALE)
        store_halves(unit_halves + i * DIM + index, q, ROWS * DIM)
        store_halves(unit_halves + 2 * ROWS * DIM + i * DIM + index, k, ROWS * DIM)
        q_dot_k = tl.fma(dot_halves(q, transposed_halves(k)), 1.0 / (UNIT_SCALE * UNIT_SCALE), q_dot_k)
        k_dot_k = tl.fma(dot_halves(k, transposed_halves(k)), 1.0 / (UNIT_SCALE * UNIT_SCALE), k_dot_k)
    for head in range(VALUE_HEADS):
        if key_head_of(head, KEY_HEADS, ADJACENT) == key_head:
            strength = tl.load(gates + row * (2 * VALUE_HEADS) + head, mask=inside, other=0.0)
            log_decay = tl.load(gates + row * (2 * VALUE_HEADS) + VALUE_HEADS + head, mask=inside, other=0.0)
            # Each span has its own sum. A difference of running sums would lose a weak decay after a strong one.
            spans = tl.where(i > j, log_decay, 0.0)
            between = tl.where(i >= j, tl.exp(tl.cumsum(spans, axis=0)), 0.0)
            factor = factors + (tile * VALUE_HEADS + head) * (3 * ROWS)
            tl.store(factor + i, strength)
            tl.store(factor + ROWS + i, tl.exp(tl.cumsum(log_decay, axis=0)))
            tl.store(factor + 2 * ROWS + j, tl.exp(tl.sum(spans, axis=0, keep_dims=True)))
            entry = matrices + (tile * VALUE_HEADS + head) * (4 * ROWS * ROWS) + i * ROWS + j
            store_halves(entry + 2 * ROWS * ROWS, to_halves(between * q_dot_k * UNIT_SCALE), ROWS * ROWS)
            lower = tl.where(i > j, strength * between * k_dot_k, 0.0)
            inverse = _invert_by_substitution(lower, tl.minimum(count - tile * ROWS, ROWS), ROWS)
            store_halves(entry, to_halves(inverse * UNIT_SCALE), ROWS * ROWS)


@triton.jit(do_not_specialize=["state_ring", "count"])
def delta_scan_kernel(
    convolved: tl.tensor,
    unit_halves: tl.tensor,
    matrices: tl.tensor,
    factors: tl.tensor,
    states: tl.tensor,
    state_ring: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    output: tl.tensor,
    count: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ADJACENT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program carries some value channels of one head.

    They are the rows of every product, so that each result is the next product's left operand, in registers.
    """
    KEYS: tl.constexpr = KEY_HEADS * DIM
    VALUES: tl.constexpr = VALUE_HEADS * DIM
    head, column = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    key_head, index = key_head_of(head, KEY_HEADS, ADJACENT), tl.arange(0, DIM)[None, :]
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    start = tl.load(positions)
    cell = states + tl.load(slots).to(tl.int64) * state_ring * (VALUES * DIM) + (head * DIM + index) * DIM + column
    state = tl.load(
        cell + ((start + state_ring - 1) % state_ring) * (VALUES * DIM), mask=spread(start, cell) > 0, other=0.0
    )
    for tile in tl.range(0, bound((count + ROWS - 1) // ROWS), num_stages=STAGES):
        q_at = unit_halves + (tile * KEY_HEADS + key_head) * (4 * ROWS * DIM) + i * DIM + index
        q, k = load_halves(q_at, ROWS * DIM), load_halves(q_at + 2 * ROWS * DIM, ROWS * DIM)
        entry = matrices + (tile * VALUE_HEADS + head) * (4 * ROWS * ROWS) + i * ROWS + j
        inverse, scores = load_halves(entry, ROWS * ROWS), load_halves(entry + 2 * ROWS * ROWS, ROWS * ROWS)
        factor = factors + (tile * VALUE_HEADS + head) * (3 * ROWS)
        strength, kept, to_last = tl.load(factor + j), tl.load(factor + ROWS + j), tl.load(factor + 2 * ROWS + j)
        kept_last = tl.load(factor + 2 * ROWS - 1)
        row = tile * ROWS + j
        v = tl.load(convolved + row * (2 * KEYS + VALUES) + 2 * KEYS + head * DIM + column, mask=row < count, other=0.0)

        halves, scale = scaled_halves(state)
        recalled = dot_halves(halves, transposed_halves(k)) * scale * kept
        out = dot_halves(halves, transposed_halves(q)) * scale * kept
        halves, scale = scaled_halves(strength * (v - recalled))
        writes = dot_halves(halves, transposed_halves(inverse)) * scale
        halves, scale = scaled_halves(writes * to_last)
        state = tl.fma(dot_halves(halves, k), scale, state * kept_last)
        # Keep this product last: Triton spreads all of them over the warps as it does the last, here by rows.
        halves, scale = scaled_halves(writes)
        out = tl.fma(dot_halves(halves, transposed_halves(scores)), scale, out)
        tl.store(output + row * VALUES + head * DIM + column, out * (DIM**-0.5), mask=row < count)
    tl.store(cell + ((start + count - 1) % state_ring) * (VALUES * DIM), state)


def chunked_delta_rule(
    layer: DeltaLayer, batch: Batch, rows: DeltaRows, solved: SolvedTiles, side_work: Callable[[], None] = lambda: None
) -> None:
    """Fills `rows.output`, and saves the last state. A chunk that is cut after whole tiles keeps its bits.

    The scan has too few programs to fill a large GPU, so `side_work` runs beside it.
    """
    count, between = batch.count, (solved.unit, solved.matrices, solved.factors)
    constants = {**layer.constants, "ADJACENT": layer.adjacent, "ROWS": tiles.DELTA_ROWS}
    passed = sum(buffer.nbytes for buffer in between)
    launch(
        delta_solve_kernel, (layer.key_heads, cdiv(count, tiles.DELTA_ROWS)), rows.unit, rows.gates, *between, count,
        **constants, STEP=min(SOLVE_STEP, layer.dim), num_warps=SOLVE_WARPS, num_stages=1,
        moved=rows.unit.nbytes + passed,
    )  # fmt: skip
    columns = layer.dim if INTERPRETED else min(SCAN_COLUMNS, layer.dim)
    with overlapping(rows.output, side_work):
        launch(
            delta_scan_kernel, (layer.dim // columns, layer.value_heads), rows.convolved, *between,
            layer.states, layer.states.shape[1], batch.slots, batch.positions, rows.output, count,
            **constants, COLUMNS=columns, STAGES=SCAN_STAGES if has_large_smem() else 2, num_warps=columns // 16,
            moved=passed + 2 * rows.output.nbytes,
        )  # fmt: skip
