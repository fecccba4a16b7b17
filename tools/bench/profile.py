"""Where a pass's time goes, kernel by kernel."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import torch

from tapgate.kernels.runtime.launch import Launch, intercept
from tapgate.model.engine.engine import Engine
from tapgate.model.memory.units import format_size
from tapgate.tools.bench.results import KernelTime, Profile

Span = tuple[float, float, str]  # start and end in microseconds, and the kernel's name


def profile(title: str, engine: Engine, run: Callable[[], int]) -> Profile | None:
    """`run` does some passes and says how many. It is run once to see the launches, and on a GPU again for times."""
    moved: dict[str, list[int]] = defaultdict(list)
    spans: list[Span] = []

    def watch(launch: Launch, proceed: Callable[[Launch], None]) -> None:
        moved[launch.name].append(launch.moved)
        start = time.perf_counter()
        proceed(launch)
        spans.append((start * 1e6, time.perf_counter() * 1e6, launch.name))

    engine.graphs.clear()
    with intercept(watch):
        passes = run()
    if engine.device.is_gpu:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as log:
            passes = run()
            torch.cuda.synchronize()
        on_gpu = [event for event in log.events() if event.device_type == torch.autograd.DeviceType.CUDA]
        on_gpu.sort(key=lambda event: (event.id, event.time_range.start))  # a graph's kernels share one launch's id
        spans = [(event.time_range.start, event.time_range.end, event.name) for event in on_gpu]
    return Profile(title, kernel_times(spans, moved, passes)) if spans else None


def _own_times(spans: Sequence[Span]) -> list[float]:
    """Kernels overlap by programmatic dependent launch, or on two streams. Each is charged from the end of the last."""
    own, done = [0.0] * len(spans), float("-inf")
    for index, (start, end, _) in sorted(enumerate(spans), key=lambda each: each[1]):
        own[index] = max(0.0, end - max(start, done))
        done = max(done, end)
    return own


def kernel_times(spans: Sequence[Span], moved: dict[str, list[int]], passes: int) -> list[KernelTime]:
    """Per pass, by kernel and size. The spans, and each kernel's bytes in `moved`, are in launch order."""
    seen: Counter[str] = Counter()
    times: dict[tuple[str, int], list[float]] = defaultdict(list)
    for (_, _, name), us in zip(spans, _own_times(spans), strict=True):
        sizes = moved.get(name, [0])
        times[name, sizes[seen[name] % len(sizes)]].append(us)
        seen[name] += 1
    kernels = [
        KernelTime(
            name.removesuffix("_kernel") + (f", {format_size(size)}" if size else ""),
            len(each) / passes,
            sum(each) / passes,
            size * len(each) / passes or None,
        )
        for (name, size), each in times.items()
    ]
    return sorted(kernels, key=lambda kernel: -kernel.us)
