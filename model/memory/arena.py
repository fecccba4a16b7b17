"""Allocating a list of buffers as one block, so that the allocator adds nothing between them."""

import weakref
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from tapgate.model.memory.available import CannotPin
from tapgate.model.memory.buffers import Buffer
from tapgate.model.memory.plan import aligned
from tapgate.model.memory.units import format_size


def _pin(block: Tensor, gpu: str) -> None:
    """torch's own pinned allocator would round the block up to a power of two."""
    if code := int(torch.cuda.cudart().cudaHostRegister(block.data_ptr(), block.nbytes, 0)):
        with suppress(RuntimeError):  # CUDA reports the error once more, at the next launch
            torch.ones(1, device=gpu)
        raise CannotPin(
            f"the driver cannot pin {format_size(block.nbytes)} of host memory for offloaded experts (CUDA error "
            f"{code}). WSL2 pins far less than its free memory: offload less, with a shorter -c or a smaller file"
        )


def _unpin(block: Tensor, gpu: str) -> None:
    torch.cuda.synchronize(gpu)
    torch.cuda.cudart().cudaHostUnregister(block.data_ptr())


class Arena:
    """Zeroed buffers on one device. With `pinned_for`, host memory which that GPU reads in place."""

    def __init__(self, buffers: Sequence[Buffer], device: str, pinned_for: str | None = None) -> None:
        self.block = torch.zeros(sum(aligned(buffer.nbytes) for buffer in buffers), dtype=torch.uint8, device=device)
        self.tensors: dict[str, Tensor] = {}
        offset = 0
        for buffer in buffers:
            raw = self.block[offset : offset + buffer.nbytes]
            self.tensors[buffer.name] = raw.view(getattr(torch, buffer.dtype)).view(buffer.shape)
            offset += aligned(buffer.nbytes)
        if pinned_for and offset:
            _pin(self.block, pinned_for)
            weakref.finalize(self, _unpin, self.block, pinned_for).atexit = False
