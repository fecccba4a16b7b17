"""Sizing the grid of a persistent kernel, whose programs all run at once.

Each program keeps its activations in registers and takes one block of weights in an iteration, while its next block
travels to L2. Which program takes a block has no bearing on the block's bits.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from tapgate.kernels.runtime.launch import INTERPRETED, cdiv

_limit: ContextVar[int | None] = ContextVar("limit", default=None)


@contextmanager
def resident_limit(programs: int) -> Iterator[None]:
    """Size grids as for a GPU that runs only this many programs at once."""
    token = _limit.set(programs)
    try:
        yield
    finally:
        _limit.reset(token)


def resident(warps: int, registers: int) -> int:
    """How many programs the GPU runs at once. Each quarter of a multiprocessor has 512 registers for each lane."""
    return _limit.get() or _multiprocessors() * max(512 // registers * 4 // warps, 1)


@functools.cache
def _multiprocessors() -> int:
    on_gpu = not INTERPRETED and torch.cuda.is_available()
    return torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count if on_gpu else 1


def persistent_programs(blocks: int, row_tiles: int, warps: int, registers: int, others: int = 0) -> int:
    """Programs for each row tile's `blocks`, beside `others` of the kernel: the fewest that need no extra iteration."""
    most = max((resident(warps, registers) - others) // row_tiles, 1)
    return cdiv(blocks, cdiv(blocks, most))
