"""The most memory that torch's allocator hands out while a block of code runs."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

import torch

from tapgate.model.device import Device
from tapgate.model.memory.available import memory_cap


@dataclass
class Peak:
    """Bytes above those in use at the start. Both are set when the block ends."""

    requested: int = 0
    reserved: int = 0  # with the allocator's rounding


@contextmanager
def peak_within(room: int, device: Device) -> Iterator[Peak]:
    """Measure a block. On a GPU the allocator is held to `room` more bytes, so that a false floor really fails."""
    gc.collect()
    peak = Peak()
    with _on_gpu(peak, room, device) if device.is_gpu else _on_cpu(peak):
        yield peak


@contextmanager
def _on_gpu(peak: Peak, room: int, device: Device) -> Iterator[None]:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device.name)
    before = torch.cuda.memory_stats(device.name)
    with memory_cap(before.get("reserved_bytes.all.current", 0) + room, device):
        yield
    after = torch.cuda.memory_stats(device.name)
    peak.requested, peak.reserved = (
        after[f"{kind}_bytes.all.peak"] - before.get(f"{kind}_bytes.all.current", 0)
        for kind in ("requested", "reserved")
    )


@contextmanager
def _on_cpu(peak: Peak) -> Iterator[None]:
    """The profiler logs each call of the CPU allocator. The interpreter's own arrays, its registers, are numpy's."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints a line at each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as log:
        yield
    assert log.kineto_results is not None
    calls = [event for event in log.kineto_results.events() if event.name() == "[memory]"]
    calls.sort(key=lambda event: event.start_ns())
    peak.requested = peak.reserved = max(accumulate(event.nbytes() for event in calls), default=0)
