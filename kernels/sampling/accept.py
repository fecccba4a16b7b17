"""The two ends of a pass: tokens into its rows, and the verdict on its proposals.

An entry is one slot's rows in the pass. Drafted entries come first, so entry i is also row i of the draft's chain.
"""

import triton
import triton.language as tl
from torch import Tensor

from tapgate.kernels.runtime.launch import launch, pow2
from tapgate.kernels.runtime.ptx import pdl_wait
from tapgate.kernels.sampling.top_k import INTEGERS, WINDOW, Tables


@triton.jit(do_not_specialize=["entries", "drafted", "draft_step", "span"])
def feed_kernel(
    starts: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    chain: tl.tensor,
    lengths: tl.tensor,
    history: tl.tensor,
    script: tl.tensor,
    picked: tl.tensor,
    entries: tl.tensor,
    drafted: tl.tensor,
    draft_step: tl.tensor,
    span: tl.tensor,
    ENTRIES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    entry = tl.arange(0, ENTRIES)
    live = entry < tl.where(draft_step == 0, entries, drafted)
    start = tl.load(starts + entry, live, other=0)
    slot = tl.load(slots + start)
    at = slot * span + tl.load(lengths + slot) + draft_step
    if draft_step == 0:
        token = tl.load(history + at, live, other=0)
    else:
        scripted = tl.load(script + at, live, other=0)
        token = tl.where(scripted >= 0, scripted, tl.load(picked + entry, live, other=0))
        tl.store(history + at, token, live)
    tl.store(tokens + start + draft_step, token, live)
    tl.store(chain + entry, token, entry < drafted)


def feed(
    tables: Tables,
    script: Tensor,
    starts: Tensor,
    slots: Tensor,
    tokens: Tensor,
    chain: Tensor,
    *,
    entries: int,
    drafted: int,
    draft_step: int,
) -> None:
    """Give row `draft_step` of each entry its token: the slot's last for row 0, and then the one just proposed."""
    assert script.shape == tables.history.shape
    launch(
        feed_kernel, (1,), starts, slots, tokens, chain, tables.lengths, tables.history, script, tables.picked,
        entries, drafted, draft_step, script.shape[1], ENTRIES=max(pow2(len(script)), 32), num_warps=1,
    )  # fmt: skip


@triton.jit(do_not_specialize=["span", "width"])
def accept_kernel(
    starts: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    integers: tl.tensor,
    lengths: tl.tensor,
    history: tl.tensor,
    counts: tl.tensor,
    picked: tl.tensor,
    kept: tl.tensor,
    ends: tl.tensor,
    stops: tl.tensor,
    keeps: tl.tensor,
    report: tl.tensor,
    span: tl.tensor,
    width: tl.tensor,
    VOCAB: tl.constexpr,
    STOPS: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    entry = tl.program_id(0)
    start = tl.load(starts + entry)
    count = tl.load(starts + entry + 1) - start
    slot = tl.load(slots + start)
    row = tl.arange(0, ROWS)
    position = tl.load(lengths + slot) + row
    drawn = tl.load(picked + start + row, row < count, other=-1)
    proposed = tl.load(tokens + start + row + 1, row + 1 < count, other=-2)
    is_stop = drawn[:, None] == tl.load(stops + slot * STOPS + tl.arange(0, STOPS))[None, :]
    final = (tl.max(is_stop.to(tl.int32), 1) > 0) | (position + 1 >= tl.load(ends + slot))
    keep = tl.min(tl.where((drawn != proposed) | final, row, ROWS)) + 1
    tl.store(keeps + entry, keep)

    past = history + slot * span + position
    tl.store(past + 1, drawn, row == keep - 1)
    window = tl.load(integers + slot * INTEGERS + WINDOW).to(tl.int32)
    enters = row < tl.where(window > 0, keep, 0)
    leaves = enters & (position >= window)
    ones = tl.full((ROWS,), 1, tl.int32)
    tl.atomic_add(counts + slot * VOCAB + tl.load(past, enters, other=0), ones, enters, sem="relaxed")
    tl.atomic_add(counts + slot * VOCAB + tl.load(past - window, leaves, other=0), -ones, leaves, sem="relaxed")

    sound = tl.min(tl.load(kept + start + row, row < keep, other=1)) > 0
    line = report + entry * width
    tl.store(line, tl.where(sound, keep, 0))
    tl.store(line + 1, tl.sum(tl.where(row == keep - 1, drawn, 0)))
    tl.store(line + 2 + row, proposed, row + 1 < count)


def accept(
    tables: Tables,
    starts: Tensor,
    slots: Tensor,
    tokens: Tensor,
    *,
    entries: int,
    ends: Tensor,
    stops: Tensor,
    keeps: Tensor,
    report: Tensor,
) -> None:
    """Keep each entry's rows up to the first whose draw is not the next proposal, or that ends the text.

    A text ends at one of the slot's `stops`, or with the token at its position in `ends`. The kept rows enter the
    penalties' window. A line of `report` is the rows kept (0 if their logits were not finite), the last token drawn,
    and the proposals.
    """
    width = report.shape[1]
    launch(
        accept_kernel, (entries,), starts, slots, tokens, tables.integers, tables.lengths, tables.history,
        tables.counts, tables.picked, tables.kept, ends, stops, keeps, report, tables.history.shape[1], width,
        VOCAB=tables.counts.shape[1], STOPS=stops.shape[1], ROWS=max(pow2(width), 32), num_warps=1,
    )  # fmt: skip
