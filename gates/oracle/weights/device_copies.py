"""Copying a layer's packed tensors to the GPU in the background, while the host issues the ops before them."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

PIECE_BYTES = 32 << 20  # pinned at once


class DeviceCopies:
    """Tensors by name, kept on the GPU until `clear`."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream, self._thread = device, torch.cuda.Stream(device), ThreadPoolExecutor(1)
        self._copies: dict[str, Future[Tensor]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._copies

    def __getitem__(self, name: str) -> Tensor:
        """Waits for the copy."""
        return self._copies[name].result()

    def start(self, name: str, tensor: Tensor) -> None:
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device)
        self._stream.wait_stream(torch.cuda.current_stream(self._device))  # queued ops may still use that memory
        self._copies[name] = self._thread.submit(self._fill, copy, tensor)

    def clear(self) -> None:
        self._copies.clear()

    def _fill(self, copy: Tensor, tensor: Tensor) -> Tensor:
        rows = max(1, PIECE_BYTES // tensor[0].nbytes)
        with torch.inference_mode(), torch.cuda.stream(self._stream):
            for target, piece in zip(copy.split(rows), tensor.split(rows), strict=True):
                target.copy_(piece.contiguous().pin_memory())
        return copy
