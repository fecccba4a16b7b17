"""Allocating a list of buffers as one block, so that the allocator adds nothing between them."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from tapgate.model.errors import BadInput
from tapgate.model.memory.buffers import Buffer
from tapgate.model.memory.plan import aligned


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
            # torch's own pinned allocator would round the block up to a power of two.
            if code := int(torch.cuda.cudart().cudaHostRegister(self.block.data_ptr(), offset, 0)):
                raise BadInput(f"cannot pin {offset:,} bytes of host memory for the experts (CUDA error {code})")
            weakref.finalize(self, _unpin, self.block, pinned_for).atexit = False
