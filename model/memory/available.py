"""How much memory the GPU and the host have free, and holding the process to a share of the GPU."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Gpu:
    """A GPU as the driver lists it."""

    name: str
    free: int


def query_gpu(index: int = 0) -> Gpu | None:
    """Ask nvidia-smi about the GPU that CUDA calls `index`, without making a context. None if there is none."""
    wanted = str(index)
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = [name.strip() for name in visible.split(",") if name.strip()]
        if index >= len(names):
            return None
        wanted = names[index]
    command = ["nvidia-smi", f"--id={wanted}", "--query-gpu=name,memory.free", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
        name, free = answer.strip().rsplit(",", 1)
        return Gpu(name, int(free) * MIB)
    except (OSError, subprocess.SubprocessError, ValueError):
        return None


def free_gpu_memory(device: Device) -> int:
    """What this process can still allocate on a GPU."""
    import torch

    torch.cuda.empty_cache()
    return max(0, torch.cuda.mem_get_info(device.name)[0] - LATE_CONTEXT_BYTES)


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
