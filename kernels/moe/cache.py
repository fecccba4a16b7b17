"""A cache on the GPU for routed experts that stay on the host.

An entry holds one expert of any block. Two kernels keep the cache: one gives each chosen expert an entry, and the other
copies those that were missing. The host decides nothing, so a pass is still one CUDA graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import triton
import triton.language as tl
from torch import Tensor

from tapgate.kernels.formats.packed import Packed
from tapgate.kernels.moe.routing import TAKEN, take_best
from tapgate.kernels.runtime.launch import INTERPRETED, cdiv, launch, pow2
from tapgate.kernels.runtime.ptx import bound

OLDEST = tl.constexpr(2**30)  # ages stop here, so they never overflow
SCANNED = 32  # choices that are compared with every expert at once
PIECE, COPIERS = 4096, 256  # on a GPU: the words of each matrix that a program copies at once, and the programs


@dataclass(frozen=True)
class ExpertCache:
    """All zeros is an empty cache. It has at least one block's worth of entries, as a pass may choose every expert."""

    pools: tuple[Tensor, ...]  # of gate, up and down: [entries, the words of the largest expert]
    entry_of: Tensor  # [blocks, experts]: where an expert was last put. It is still there if it is that entry's owner
    owners: Tensor  # [entries]: 1 + block * experts + expert, or 0
    ages: Tensor  # [entries]: fetches since the last use
    missing: Tensor  # [1 + experts]: how many experts the last fetch copied, and which
    counts: Tensor  # int64 [3]: hits, misses and evictions so far

    def clear(self) -> None:
        self.owners.zero_()
        self.ages.zero_()


@triton.jit(do_not_specialize=["count", "block", "entries", "streaming"])
def assign_entries_kernel(
    chosen: tl.tensor,
    count: tl.tensor,
    block: tl.tensor,
    entry_of: tl.tensor,
    owners: tl.tensor,
    ages: tl.tensor,
    entries: tl.tensor,
    missing: tl.tensor,
    counts: tl.tensor,
    streaming: tl.tensor,
    EXPERTS: tl.constexpr,
    EXPERT_SPAN: tl.constexpr,
    ENTRY_SPAN: tl.constexpr,
    SCANNED: tl.constexpr,
) -> None:
    """One program. Each missing expert takes the oldest entry that this fetch does not need."""
    expert, entry = tl.arange(0, EXPERT_SPAN), tl.arange(0, ENTRY_SPAN)
    uses = tl.zeros((EXPERT_SPAN,), tl.int32)
    for start in range(0, bound(count), SCANNED):
        choices = tl.load(chosen + tl.minimum(start + tl.arange(0, SCANNED), count - 1))
        uses += tl.sum((choices[:, None] == expert[None, :]).to(tl.int32), axis=0)
    number = block * EXPERTS + expert
    place = tl.load(entry_of + number, mask=uses > 0, other=0)
    present = tl.load(owners + place) == number + 1
    hit, miss = (uses > 0) & present, (uses > 0) & ~present
    tl.store(ages + place, -1, mask=hit)
    tl.debug_barrier()

    age = tl.minimum(tl.load(ages + entry, mask=entry < entries, other=-2) + 1, OLDEST)
    misses, order = tl.sum(miss.to(tl.int32)), tl.cumsum(miss.to(tl.int32)) - 1
    for index in range(bound(misses)):
        victim, age = take_best(age, entry)
        place = tl.where(order == index, victim, place)
    evicted = (age == TAKEN) & (tl.load(owners + entry, mask=entry < entries, other=0) > 0)
    age = tl.where(evicted, streaming * OLDEST, tl.maximum(age, 0))
    tl.debug_barrier()

    tl.store(ages + entry, age, mask=entry < entries)
    tl.store(entry_of + number, place, mask=miss)
    tl.store(owners + place, number + 1, mask=miss)
    tl.store(missing, misses)
    tl.store(missing + 1 + order, expert, mask=miss)
    tl.atomic_add(counts, tl.sum(hit.to(tl.int64)))
    tl.atomic_add(counts + 1, misses.to(tl.int64))
    tl.atomic_add(counts + 2, tl.sum(evicted.to(tl.int64)))


def assign_entries(cache: ExpertCache, block: int, chosen: Tensor, streaming: bool) -> None:
    experts, entries = cache.entry_of.shape[1], len(cache.owners)
    launch(
        assign_entries_kernel, (1,), chosen, chosen.numel(), block, cache.entry_of, cache.owners, cache.ages, entries,
        cache.missing, cache.counts, int(streaming), EXPERTS=experts, EXPERT_SPAN=pow2(experts),
        ENTRY_SPAN=pow2(entries), SCANNED=SCANNED, num_warps=min(max(pow2(entries) // 512, 4), 32),
    )  # fmt: skip


@triton.jit(do_not_specialize=["first"])
def copy_missing_kernel(
    matrices: tl.tuple,
    pools: tl.tuple,
    entry_of: tl.tensor,
    first: tl.tensor,
    missing: tl.tensor,
    WORDS: tl.constexpr,
    ENTRY_WORDS: tl.constexpr,
    PIECE: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    """Persistent programs read the host's memory in long runs, which is what the link is quickest at."""
    job, jobs = tl.program_id(0), tl.load(missing) * PIECES
    while job < jobs:
        expert = tl.load(missing + 1 + job // PIECES).to(tl.int64)
        entry = tl.load(entry_of + first + expert).to(tl.int64)
        word = job % PIECES * PIECE + tl.arange(0, PIECE)
        for i in tl.static_range(len(pools)):
            piece = tl.load(matrices[i] + expert * WORDS[i] + word, mask=word < WORDS[i])
            tl.store(pools[i] + entry * ENTRY_WORDS[i] + word, piece, mask=word < WORDS[i])
        job += tl.num_programs(0)


def copy_missing(cache: ExpertCache, block: int, matrices: Sequence[Packed]) -> None:
    experts = cache.entry_of.shape[1]
    words = tuple(matrix.expert_words(experts) for matrix in matrices)
    piece, programs = (min(pow2(max(words)) // 2, 2**18), 2) if INTERPRETED else (PIECE, COPIERS)
    launch(
        copy_missing_kernel, (programs,), tuple(matrix.words for matrix in matrices), cache.pools, cache.entry_of,
        block * experts, cache.missing, WORDS=words, ENTRY_WORDS=tuple(pool.shape[1] for pool in cache.pools),
        PIECE=piece, PIECES=cdiv(max(words), piece),
    )  # fmt: skip


def fetch(cache: ExpertCache, block: int, matrices: Sequence[Packed], chosen: Tensor, streaming: bool) -> list[Packed]:
    """Bring a block's `chosen` experts in. Returns its matrices as the cache holds them, good until the next fetch.

    A prefill chunk reads most experts of every block, which would push each out before its next use. So with
    `streaming`, an expert that displaces another is itself the first to go.
    """
    assign_entries(cache, block, chosen, streaming)
    copy_missing(cache, block, matrices)
    pairs = zip(matrices, cache.pools, strict=True)
    return [replace(matrix, pool=pool, entry_of=cache.entry_of[block]) for matrix, pool in pairs]
