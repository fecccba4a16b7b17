"""The draw from more tokens than a short list holds. Top-k and top-p become one cut, found by bisection."""

import triton
import triton.language as tl
from torch import Tensor

from tapgate.kernels.runtime.launch import cdiv, inline, launch, pow2
from tapgate.kernels.runtime.ptx import pdl_wait
from tapgate.kernels.sampling.gumbel import BOTTOM, TOP, gumbel, key_score, key_token, make_key, noise_state
from tapgate.kernels.sampling.top_k import (  # fmt: skip
    BROKEN,
    INTEGERS,
    INV_TEMPERATURE,
    LARGEST,
    LIST,
    LOG_MIN_P,
    REALS,
    SEED,
    TOP_K,
    TOP_P,
    Tables,
    own_rows,
    row_tile,
)


@inline
def _sweep(
    row: tl.tensor, best: tl.tensor, cut: tl.tensor, BY_MASS: tl.constexpr, VOCAB: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tensor:
    """The weight of the keys from `cut` up, the least of them, and the greatest key under it."""
    total = tl.zeros((row.shape[0], CHUNK), tl.float32)
    above = tl.full((row.shape[0], CHUNK), TOP, tl.int64)
    below = tl.full((row.shape[0], CHUNK), BOTTOM, tl.int64)
    for first in range(0, VOCAB, CHUNK):
        token = first + tl.arange(0, CHUNK)[None, :]
        x = tl.load(row + token, token < VOCAB, other=-LARGEST)
        key = make_key(x, token)
        inside = (key >= cut[:, None]) & (token < VOCAB)
        total += tl.where(inside, tl.exp(x - key_score(best)[:, None]) if BY_MASS else 1.0, 0.0)
        above = tl.where(inside, tl.minimum(above, key), above)
        below = tl.where(key < cut[:, None], tl.maximum(below, key), below)
    return tl.sum(total, 1), tl.min(above, 1), tl.max(below, 1)


@inline
def _raise_cut(
    row: tl.tensor,
    best: tl.tensor,
    cut: tl.tensor,
    wanted: tl.tensor,
    amount: tl.tensor,
    BY_MASS: tl.constexpr,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tensor:
    """Where `wanted`, the highest cut that keeps `amount` tokens, or that share of the mass that `cut` keeps."""
    if tl.max(wanted.to(tl.int32)) > 0:
        whole, low, _ = _sweep(row, best, cut, BY_MASS, VOCAB, CHUNK)
        target = amount * whole if BY_MASS else amount
        high = tl.where(wanted, best, low)
        while tl.max(high - low) > 0:
            middle = make_key((key_score(low) + key_score(high)) * 0.5, key_token(low))
            middle = tl.where((low < middle) & (middle <= high), middle, high - ((high - low) >> 1))
            weight, above, below = _sweep(row, best, middle, BY_MASS, VOCAB, CHUNK)
            enough = (weight >= target) | (low >= high)
            low, high = tl.where(enough, above, low), tl.where(enough, high, below)
        cut = low
    return cut


@triton.jit(do_not_specialize=["count"])
def pick_wide_kernel(
    slots: tl.tensor,
    positions: tl.tensor,
    reals: tl.tensor,
    integers: tl.tensor,
    scores: tl.tensor,
    picked: tl.tensor,
    kept: tl.tensor,
    count: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row = own_rows(count, ROWS)
    slot = tl.load(slots + row)
    top_k = tl.load(integers + slot * INTEGERS + TOP_K)
    wide = (top_k > LIST) & (tl.load(kept + row) > 0)
    if tl.max(wide.to(tl.int32)) > 0:
        start, setting = (scores + row * VOCAB)[:, None], reals + slot * REALS
        leader = tl.load(picked + row)
        # A row that only rides along in this tile must not overflow `exp`: its leader was drawn, and is not its best.
        top = tl.where(wide, tl.load(scores + row * VOCAB + leader), BROKEN)
        best, top_p = make_key(top, leader), tl.load(setting + TOP_P)
        cut = tl.full((ROWS,), BOTTOM, tl.int64)
        cut = _raise_cut(start, best, cut, wide & (top_k < VOCAB), top_k.to(tl.float32), False, VOCAB, CHUNK)
        cut = _raise_cut(start, best, cut, wide & (top_p < 1), top_p, True, VOCAB, CHUNK)

        state = noise_state(tl.load(integers + slot * INTEGERS + SEED), tl.load(positions + row))[:, None]
        inv_temperature, least = tl.load(setting + INV_TEMPERATURE)[:, None], tl.load(setting + LOG_MIN_P)[:, None]
        winner = tl.full((ROWS, CHUNK), BOTTOM, tl.int64)
        survivors = tl.zeros((ROWS, CHUNK), tl.int32)
        for first in range(0, VOCAB, CHUNK):
            token = first + tl.arange(0, CHUNK)[None, :]
            x = tl.load(start + token, token < VOCAB, other=0.0)
            gap = x - top[:, None]
            passed = (make_key(x, token) >= cut[:, None]) & (gap >= least) & (token < VOCAB)
            race = make_key(gap * inv_temperature + gumbel(state, token), token)
            winner = tl.where(passed, tl.maximum(winner, race), winner)
            survivors += passed.to(tl.int32)
        tl.store(picked + row, key_token(tl.max(winner, 1)), wide)
        tl.store(kept + row, tl.sum(survivors, 1), wide)


def pick_wide(tables: Tables, count: int, slots: Tensor, positions: Tensor) -> None:
    """After `pick`: draw from the rows whose top-k is above `LIST`."""
    vocab = tables.scores.shape[1]
    chunk = min(pow2(vocab), 4096)
    rows = row_tile(count, chunk)
    launch(
        pick_wide_kernel, (cdiv(count, rows),), slots, positions, tables.reals, tables.integers, tables.scores,
        tables.picked, tables.kept, count, VOCAB=vocab, CHUNK=chunk, ROWS=rows, num_warps=16,
    )  # fmt: skip
