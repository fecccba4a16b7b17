"""How much memory the GPU and the host have free, and holding the process to a share of the GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tapgate.model.device import Device
from tapgate.model.errors import BadInput
from tapgate.model.memory.units import format_size

MIB = 1 << 20
# The driver's own memory, outside torch's allocator. These are allowances: it varies with GPU and driver.
LATE_CONTEXT_BYTES = 256 * MIB  # kernels and instantiated graphs, which come after the context is made
CONTEXT_BYTES = 512 * MIB + LATE_CONTEXT_BYTES


class OutOfMemory(BadInput):
    """The GPU ran out of memory, or the process out of its memory budget."""


class CannotPin(BadInput):
    """The driver would not pin the host memory for offloaded experts. No query gives its limit beforehand."""


def free_gpu_memory(device: Device) -> int:
    """What this process can still allocate on a GPU. With unified memory, CUDA's own figure omits the page cache."""
    import torch

    torch.cuda.empty_cache()
    shared = free_host_memory() if device.unified else None
    return max(0, (torch.cuda.mem_get_info(device.name)[0] if shared is None else shared) - LATE_CONTEXT_BYTES)


def free_host_memory(root: Path = Path("/")) -> int | None:
    """Available host memory, within the limit of this process's cgroup and of each above it. None if unknown."""
    limits = list(_cgroup_headroom(root))
    if available := _counters(root / "proc/meminfo").get("MemAvailable:"):
        limits.append(available * 1024)
    return max(0, min(limits)) if limits else None


def _cgroup_headroom(root: Path) -> Iterator[int]:
    """Limit less use, for cgroups v2 and v1. The page cache counts as free, since the kernel gives it back."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            mount, limit_file, use_file, prefix = "", "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            mount, limit_file, use_file, prefix = "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"
        else:
            continue
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / mount / level
            limit, use = _read(folder / limit_file), _read(folder / use_file)
            if limit.isdigit() and use.isdigit():
                stat = _counters(folder / "memory.stat")
                cached = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
                yield int(limit) - max(0, int(use) - cached)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _counters(path: Path) -> dict[str, int]:
    lines = (line.split() for line in _read(path).splitlines())
    return {words[0]: int(words[1]) for words in lines if len(words) > 1 and words[1].isdigit()}


@contextmanager
def memory_cap(budget: int | None, device: Device) -> Iterator[None]:
    """Let torch's allocator reserve at most `budget` bytes of a GPU, and turn running out into a refusal."""
    if not device.is_gpu:
        yield
        return
    import torch

    index = torch.device(device.name).index
    before = torch.cuda.get_per_process_memory_fraction(index)
    if budget is not None:
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info(index)[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, (budget + 0.5) / total), index)
    try:
        yield
    except torch.OutOfMemoryError as error:
        limit = "the GPU's free memory" if budget is None else f"the GPU budget of {format_size(budget)}"
        raise OutOfMemory(f"the run outgrew {limit}: {str(error).split('. GPU ')[0]}") from error
    finally:
        if budget is not None:
            torch.cuda.set_per_process_memory_fraction(before, index)
