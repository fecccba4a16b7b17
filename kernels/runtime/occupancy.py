"""Sharing a decode matmul's blocks among programs that all run at once.

Such a *worker* keeps its activations in registers and takes a block in each turn, while its next block travels to L2.
Which worker takes a block has no bearing on the block's bits.
"""

import functools

import torch

from tapgate.kernels.runtime.launch import INTERPRETED, cdiv


def resident(warps: int, registers: int) -> int:
    """How many programs the GPU runs at once. Each quarter of a multiprocessor has 512 registers for each lane."""
    return _multiprocessors() * max(512 // registers * 4 // warps, 1)


@functools.cache
def _multiprocessors() -> int:
    on_gpu = not INTERPRETED and torch.cuda.is_available()
    return torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count if on_gpu else 1


def workers_for(blocks: int, teams: int, warps: int, registers: int, others: int = 0) -> int:
    """Workers for each of `teams` sets of `blocks`, beside `others` programs: the fewest that need no extra turn."""
    room = max((resident(warps, registers) - others) // teams, 1)
    return cdiv(blocks, cdiv(blocks, room))
