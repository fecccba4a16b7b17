"""From logits to one token a row: penalties, then top-k, top-p and min-p, then a draw at the temperature.

`score` applies the penalties with many programs a row, and leaves each block's best key. `pick` takes the top k
from those, one block reload each. Rows whose top-k is off or above `LIST` go on to `full_vocab.pick_wide`.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from tapgate.kernels.runtime.launch import INTERPRETED, cdiv, inline, launch, pow2
from tapgate.kernels.runtime.ptx import pdl_wait
from tapgate.kernels.sampling.gumbel import BOTTOM, gumbel, key_score, key_token, make_key, noise_state

LIST = tl.constexpr(64)
LARGEST = tl.constexpr(1e30)  # scores are clamped to it
BROKEN = tl.constexpr(2e30)  # the score of a logit that is NaN or infinite

# Columns of `Tables.reals` and `Tables.integers`.
INV_TEMPERATURE, TOP_P, LOG_MIN_P, REPEAT, FREQUENCY, PRESENCE, REALS = map(tl.constexpr, range(7))
TOP_K, WINDOW, SEED, INTEGERS = map(tl.constexpr, range(4))


@dataclass(frozen=True)
class Tables:
    """The sampler's memory. Settings live here too, so one graph serves any of them."""

    reals: Tensor  # [slots, REALS]
    integers: Tensor  # [slots, INTEGERS]; top-k is 1 when greedy, and the window is 0 without penalties
    lengths: Tensor  # [slots]: committed rows
    history: Tensor  # [slots, positions]: committed tokens, then those of the pass under way
    counts: Tensor  # [slots, vocab]: how often each token is in the window that ends at the last committed row
    scores: Tensor  # [rows, vocab]: logits after the penalties
    peaks: Tensor  # [rows, blocks]: each block's best key
    picked: Tensor  # [rows]: the token drawn
    kept: Tensor  # [rows]: how many tokens passed the filters; 0 if the logits were not finite


@inline
def own_rows(count: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Spare rows repeat the last one, and store what it stores."""
    return tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), count - 1)


@triton.jit(do_not_specialize=["count", "span"])
def score_kernel(
    logits: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    reals: tl.tensor,
    integers: tl.tensor,
    lengths: tl.tensor,
    history: tl.tensor,
    counts: tl.tensor,
    scores: tl.tensor,
    peaks: tl.tensor,
    count: tl.tensor,
    span: tl.tensor,
    STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row = own_rows(count, ROWS)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    real = token < VOCAB
    x = tl.load(logits + row[:, None] * STRIDE + token, real, other=0.0)
    finite = tl.abs(x) < LARGEST
    x = tl.where(finite, x, 0.0)
    slot = tl.load(slots + row)[:, None]
    window = tl.load(integers + slot * INTEGERS + WINDOW).to(tl.int32)
    if tl.max(window) > 0:
        seen = tl.load(counts + slot * VOCAB + token, real, other=0)
        at, position = tl.load(lengths + slot), tl.load(positions + row)[:, None]
        while tl.max(position - at) >= 0:  # slide the window over this row's uncommitted tokens
            entering = tl.load(history + slot * span + at, at <= position, other=-1)
            leaving = tl.load(history + slot * span + at - window, (at <= position) & (at >= window), other=-1)
            seen += (token == entering).to(tl.int32) - (token == leaving).to(tl.int32)
            at += 1
        setting = reals + slot * REALS
        repeat = tl.load(setting + REPEAT)
        charge = seen.to(tl.float32) * tl.load(setting + FREQUENCY) + tl.load(setting + PRESENCE)
        penalised = tl.where(x > 0, x / repeat, x * repeat) - charge
        x = tl.where((seen > 0) & (window > 0), tl.maximum(tl.minimum(penalised, LARGEST), -LARGEST), x)
    x = tl.where(finite, x, BROKEN)
    tl.store(scores + row[:, None] * VOCAB + token, x, real)
    peak = tl.max(tl.where(real, make_key(x, token), BOTTOM), 1)
    tl.store(peaks + row * tl.num_programs(1) + tl.program_id(1), peak)


def score(tables: Tables, logits: Tensor, slots: Tensor, positions: Tensor, block: int) -> None:
    """Fill `scores` and `peaks` for the rows of `logits`, each the output of one slot at one position."""
    count, vocab = logits.shape
    assert logits.stride(1) == 1 and count <= len(tables.scores) and tables.peaks.shape[1] == cdiv(vocab, block)
    block = min(block, pow2(vocab))
    rows = row_tile(count, block)
    launch(
        score_kernel, (cdiv(count, rows), cdiv(vocab, block)), logits, slots, positions, tables.reals, tables.integers,
        tables.lengths, tables.history, tables.counts, tables.scores, tables.peaks, count, tables.history.shape[1],
        STRIDE=logits.stride(0), VOCAB=vocab, BLOCK=block, ROWS=rows, num_warps=4, moved=8 * count * vocab,
    )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def pick_kernel(
    slots: tl.tensor,
    positions: tl.tensor,
    reals: tl.tensor,
    integers: tl.tensor,
    scores: tl.tensor,
    peaks: tl.tensor,
    picked: tl.tensor,
    kept: tl.tensor,
    count: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    row = own_rows(count, ROWS)
    block = tl.arange(0, BLOCK_TILE)[None, :]
    peak = tl.load(peaks + row[:, None] * BLOCKS + block, block < BLOCKS, other=BOTTOM)
    slot = tl.load(slots + row)[:, None]
    top_k = tl.load(integers + slot * INTEGERS + TOP_K).to(tl.int32)
    top_k = tl.where(top_k <= LIST, top_k, 1)
    best = tl.max(peak, 1)
    winner, survivors = best, tl.full((ROWS,), 1, tl.int32)
    longest = tl.max(top_k)
    if longest > 1:
        place = tl.arange(0, LIST)[None, :]
        listed = tl.broadcast_to(best[:, None], (ROWS, LIST))
        key, taken = best, tl.full((), 1, tl.int32)
        while taken < longest:  # the next key is what is left in the last one's block, or another block's best
            home = (key_token(key) // BLOCK)[:, None]
            token = home * BLOCK + tl.arange(0, BLOCK)[None, :]
            keys = make_key(tl.load(scores + row[:, None] * VOCAB + token, token < VOCAB, other=0.0), token)
            elsewhere = tl.max(tl.where(block == home, BOTTOM, peak), 1)
            left = tl.max(tl.where((keys < key[:, None]) & (token < VOCAB), keys, BOTTOM), 1)
            peak = tl.where(block == home, left[:, None], peak)
            key = tl.maximum(left, elsewhere)
            listed = tl.where(place == taken, key[:, None], listed)
            taken += 1

        setting = reals + slot * REALS
        top_p = tl.load(setting + TOP_P)
        gap = key_score(listed) - key_score(best)[:, None]
        weight = tl.where(place < top_k, tl.exp(gap), 0.0)
        nucleus = (tl.cumsum(weight, 1) - weight < top_p * tl.sum(weight, 1)[:, None]) | (top_p >= 1) | (place == 0)
        passed = (place < top_k) & nucleus & (gap >= tl.load(setting + LOG_MIN_P))
        state = noise_state(tl.load(integers + slot * INTEGERS + SEED), tl.load(positions + row)[:, None])
        candidate = key_token(listed)
        race = make_key(gap * tl.load(setting + INV_TEMPERATURE) + gumbel(state, candidate), candidate)
        winner, survivors = tl.max(tl.where(passed, race, BOTTOM), 1), tl.sum(passed.to(tl.int32), 1)
    tl.store(picked + row, key_token(winner))
    tl.store(kept + row, tl.where(key_score(best) < BROKEN, survivors, 0))


def pick(tables: Tables, count: int, slots: Tensor, positions: Tensor, block: int) -> None:
    """Draw from the scored rows whose top-k is at most `LIST`. Any other row gets its best token."""
    vocab, blocks = tables.scores.shape[1], tables.peaks.shape[1]
    block = min(block, pow2(vocab))
    rows = row_tile(count, max(block, LIST.value))
    launch(
        pick_kernel, (cdiv(count, rows),), slots, positions, tables.reals, tables.integers, tables.scores,
        tables.peaks, tables.picked, tables.kept, count,
        VOCAB=vocab, BLOCK=block, BLOCKS=blocks, BLOCK_TILE=pow2(blocks), ROWS=rows, num_warps=4,
    )  # fmt: skip


def row_tile(count: int, columns: int) -> int:
    """Rows to a program: one on a GPU, and in the interpreter as many as a block may hold."""
    return min(pow2(count), (1 << 20) // columns) if INTERPRETED else 1
