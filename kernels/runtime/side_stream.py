"""A second CUDA stream, to fill the multiprocessors that a kernel with few programs leaves idle."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

LEAST_ROWS = 3072  # a shorter chunk can be bound by the host's launches, which a second stream only slows


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def overlapping(rows: Tensor, side_work: Callable[[], None]) -> Iterator[None]:
    """`side_work` launches kernels that run beside the body's. Neither may touch what the other writes.

    Both follow all earlier launches, and precede all later ones. `rows` is any buffer of the chunk.
    """
    if not rows.is_cuda or len(rows) < LEAST_ROWS:
        yield
        side_work()
        return
    main, side = torch.cuda.current_stream(rows.device), _side_stream(rows.device)
    side.wait_stream(main)
    yield
    with torch.cuda.stream(side):
        side_work()
    main.wait_stream(side)
