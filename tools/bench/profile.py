"""Where a pass's time goes, kernel by kernel."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator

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
        spans = [(event.time_range.start, event.time_range.end, event.name) for event in on_gpu]
    return Profile(title, kernel_times(spans, moved, passes)) if spans else None


def _own_times(spans: Iterable[Span]) -> Iterator[tuple[str, float]]:
    """With programmatic dependent launch a kernel overlaps the one ahead, so it is charged only from that one's end."""
    done = float("-inf")
    for start, end, name in sorted(spans):
        yield name, max(0.0, end - max(start, done))
        done = max(done, end)


def kernel_times(spans: Iterable[Span], moved: dict[str, list[int]], passes: int) -> list[KernelTime]:
    """Per pass, by kernel and size. `moved` has each kernel's bytes in launch order, for whole passes."""
    seen: Counter[str] = Counter()
    times: dict[tuple[str, int], list[float]] = defaultdict(list)
    for name, us in _own_times(spans):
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
