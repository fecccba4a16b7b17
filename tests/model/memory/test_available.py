import pytest
import torch

from tapgate.model.device import Device
from tapgate.model.errors import BadInput
from tapgate.model.memory import available
from tapgate.model.memory.units import exact_size, format_size, parse_size

GIB = 1 << 30


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("16G", 16 * GIB),
        ("15.5GiB", 31 * GIB // 2),
        (" 512 mib ", GIB // 2),
        (".5g", GIB // 2),
        ("16GB", 16 * 10**9),
        ("1T", 1024 * GIB),
        ("9007199254740993", 2**53 + 1),
        ("12B", 12),
        ("0", 0),
    ],
)
def test_sizes_are_read(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "G", "-1G", "15.5", "1e9", "nan", "16X", "15,5G", "1G 2G", "9" * 5000])
def test_a_bad_size_is_refused(text):
    with pytest.raises(BadInput, match="like 16G"):
        parse_size(text)


def test_sizes_are_written():
    assert [format_size(size) for size in (0, 1023, 1536, 12 * GIB)] == ["0 B", "1023 B", "1.50 KiB", "12.00 GiB"]
    assert exact_size(GIB + 1) == "1.00 GiB (1073741825 bytes)"


def machine(root, files):
    for name, text in {"proc/meminfo": f"MemTotal: 1 kB\nMemAvailable: {64 * GIB // 1024} kB\n", **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def test_free_host_memory_is_what_is_available_without_a_limit(tmp_path):
    assert available.free_host_memory(tmp_path) is None
    files = {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "max", "sys/fs/cgroup/memory.current": 5}
    assert available.free_host_memory(machine(tmp_path, files)) == 64 * GIB


def test_free_host_memory_obeys_a_parent_cgroup_and_counts_the_page_cache_as_free(tmp_path):
    files = {
        "proc/self/cgroup": "0::/job/step",
        "sys/fs/cgroup/job/step/memory.max": 32 * GIB,
        "sys/fs/cgroup/job/step/memory.current": GIB,
        "sys/fs/cgroup/job/memory.max": 8 * GIB,
        "sys/fs/cgroup/job/memory.current": 7 * GIB,
        "sys/fs/cgroup/job/memory.stat": f"anon {2 * GIB}\nactive_file {GIB}\ninactive_file {4 * GIB}",
    }
    assert available.free_host_memory(machine(tmp_path, files)) == 6 * GIB


def test_free_host_memory_obeys_a_version_1_cgroup_mounted_at_its_own_level(tmp_path):
    files = {
        "proc/self/cgroup": "5:cpu:/docker/abc\n4:memory:/docker/abc",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 2 * GIB,
        "sys/fs/cgroup/memory/memory.stat": f"total_inactive_file {GIB}",
    }
    assert available.free_host_memory(machine(tmp_path, files)) == 3 * GIB


def test_unified_memory_counts_the_page_cache_as_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda name: (2 * GIB, 128 * GIB))
    monkeypatch.setattr(available, "free_host_memory", lambda: 100 * GIB)
    free = [available.free_gpu_memory(Device("cuda:0", "a GPU", unified)) for unified in (False, True)]
    assert [size + available.LATE_CONTEXT_BYTES for size in free] == [2 * GIB, 100 * GIB]


@pytest.mark.needs_gpu
def test_a_held_process_cannot_outgrow_its_budget(device):
    torch.cuda.empty_cache()
    with (
        pytest.raises(BadInput, match="outgrew the GPU budget"),
        available.memory_cap(torch.cuda.memory_reserved() + GIB, device),
    ):
        torch.empty(2 * GIB, dtype=torch.uint8, device=device.name)
    assert len(torch.empty(2 * GIB, dtype=torch.uint8, device=device.name)) == 2 * GIB
