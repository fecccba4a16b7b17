"""The rows of a pass, in fixed buffers, so that one CUDA graph serves any slots at any positions."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from tapgate.kernels.batch import Batch


def host_ints(values: Sequence[int]) -> Tensor:
    """The GPU idles while a prompt is converted, and numpy does that three times as fast as torch."""
    return torch.from_numpy(np.array(values, np.int32))


class BatchBuffers:
    """`arrange` sets the layout from the host. The caller writes `tokens`; a pass writes `positions`."""

    def __init__(self, buffers: Mapping[str, Tensor], name: str) -> None:
        self.tokens, self.slots, self.offsets, self.positions, self.starts = (
            buffers[f"{name}.{part}"] for part in ("tokens", "slots", "offsets", "positions", "starts")
        )
        self.layout: tuple[tuple[int, int], ...] = ()
        self.count = 0

    def arrange(self, layout: Sequence[tuple[int, int]]) -> None:
        """Give each (slot, number of rows) a run of rows, in this order."""
        layout = tuple(layout)
        if layout == self.layout:
            return
        slots, counts = [slot for slot, _ in layout], [count for _, count in layout]
        if not layout or len(set(slots)) < len(slots) or not all(0 <= slot < len(self.starts) - 1 for slot in slots):
            raise ValueError(f"a pass takes distinct slots from 0 to {len(self.starts) - 2}, not {slots}")
        if min(counts) < 1 or sum(counts) > len(self.tokens):
            raise ValueError(f"a pass takes at least 1 row of a slot and {len(self.tokens)} in all, not {counts}")
        for table, values in (
            (self.slots, [slot for slot, count in layout for _ in range(count)]),
            (self.offsets, [offset for count in counts for offset in range(count)]),
            (self.starts, list(accumulate(counts, initial=0))),
        ):
            table[: len(values)].copy_(host_ints(values), non_blocking=True)
        self.layout, self.count = layout, sum(counts)

    def write(self, tokens: Sequence[int]) -> None:
        self.tokens[: len(tokens)].copy_(host_ints(tokens))

    @property
    def shape(self) -> tuple[int, int]:
        """All that a CUDA graph of this pass depends on: the numbers of rows and of slots."""
        return self.count, len(self.layout)

    @property
    def batch(self) -> Batch:
        n = self.count
        return Batch(self.slots[:n], self.offsets[:n], self.positions[:n], self.starts[: len(self.layout) + 1])
