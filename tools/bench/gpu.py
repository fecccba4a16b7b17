"""Timing work on the device, and its copy rate."""

import time
from collections.abc import Callable

import torch

from tapgate.model.device import Device
from tapgate.tools.bench.results import Figure

GPU_COPY_BYTES, CPU_COPY_BYTES = 1 << 30, 32 << 20


def seconds(work: Callable[[], object], device: Device) -> float:
    """Wall time from an idle device to an idle device."""
    if device.is_gpu:
        torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    if device.is_gpu:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def copy_rate(device: Device, gpu_budget: int | None) -> float:
    """Bytes read plus bytes written each second, copying a buffer far larger than the caches."""
    size, copies = (GPU_COPY_BYTES, 20) if device.is_gpu else (CPU_COPY_BYTES, 1)
    size = size if gpu_budget is None else min(size, gpu_budget // 4)
    source, target = torch.ones((2, size // 16 * 4), dtype=torch.float32, device=device.name)
    times = [seconds(lambda: [target.copy_(source) for _ in range(copies)], device) for _ in range(6)]
    return 2 * source.nbytes * copies / Figure.of(times[1:]).median
