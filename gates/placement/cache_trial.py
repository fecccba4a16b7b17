"""Fetches that make an expert cache hit, evict, and do both at once, whatever the model's routing."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from tapgate.model.engine.layers import Experts


@dataclass(frozen=True)
class CacheTrial:
    """Counts of experts."""

    hits: int
    misses: int
    evictions: int
    wrong: int  # their entries did not hold their words


def try_cache(blocks: Sequence[Experts], chosen: torch.Tensor) -> CacheTrial:
    """Overwrites `chosen`, which has a place for each expert. It allocates nothing that a peak would count."""
    cache, experts = blocks[0].cache, len(chosen)
    assert cache is not None
    torch.arange(experts, out=chosen)
    before, wrong = cache.counts.tolist(), 0
    for block, count in ((0, experts), (0, experts), (1, experts // 2), (0, experts)):
        held = blocks[block].fetched(chosen[:count])
        wrong += sum(not _holds(held, expert) for expert in range(count))
    hits, misses, evictions = (new - old for old, new in zip(before, cache.counts.tolist(), strict=True))
    return CacheTrial(hits, misses, evictions, wrong)


def _holds(held: Experts, expert: int) -> bool:
    for matrix in (held.gate, held.up, held.down):
        assert matrix.entry_of is not None
        words = matrix.words.view(len(matrix.entry_of), -1)[expert]
        entry = matrix.source[int(matrix.entry_of[expert]), : len(words)]
        if not np.array_equal(entry.cpu().numpy(), words.numpy()):
            return False
    return True
