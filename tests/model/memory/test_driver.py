import ctypes
import uuid
from types import SimpleNamespace

import pynvml
import pytest
import torch

from tapgate.model.memory.driver import Gpu, query_gpu

GIB = 1 << 30


def raising(error):
    def call(*args):
        raise error

    return call


class Cuda:
    """libcuda, with the GPUs in CUDA's own order."""

    def __init__(self, identities, integrated):
        self.identities, self.integrated = identities, integrated

    def cuInit(self, flags):
        return 0

    def cuDeviceGet(self, device, index):
        device._obj.value = index
        return 0 if index < len(self.identities) else 101

    def cuDeviceGetUuid_v2(self, identity, device):
        identity.raw = uuid.UUID(int=self.identities[device.value]).bytes
        return 0

    def cuDeviceGetAttribute(self, value, attribute, device):
        value._obj.value = self.integrated
        return 0


@pytest.fixture
def cuda(monkeypatch):
    """CUDA lists NVML's second GPU first, and then a MIG slice."""
    listed = {
        f"GPU-{uuid.UUID(int=1)}": Gpu("RTX 3060", 11 * GIB),
        f"GPU-{uuid.UUID(int=2)}": Gpu("RTX 4090", 23 * GIB),
        f"MIG-{uuid.UUID(int=3)}": Gpu("A100 MIG 1g.10gb", 9 * GIB),
    }

    def by_uuid(identity):
        if identity not in listed:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return listed[identity]

    library = Cuda([2, 1, 3], 0)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: library)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", by_uuid)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", lambda gpu: gpu.name)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda gpu: SimpleNamespace(free=gpu.free))
    return library


def test_a_gpu_is_found_in_cudas_order(cuda):
    expected = [Gpu("RTX 4090", 23 * GIB), Gpu("RTX 3060", 11 * GIB), Gpu("A100 MIG 1g.10gb", 9 * GIB), None]
    assert [query_gpu(index) for index in range(4)] == expected


def test_unified_memory_is_known_from_either_library(cuda, monkeypatch):
    cuda.integrated = 1
    assert query_gpu() == Gpu("RTX 4090", None)
    cuda.integrated = 0
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", raising(pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)))
    assert query_gpu() == Gpu("RTX 4090", None)


def test_a_missing_library_means_no_gpu(cuda, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", raising(pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)))
    assert query_gpu() is None
    monkeypatch.setattr(ctypes, "CDLL", raising(OSError("libcuda.so.1: cannot open shared object file")))
    assert query_gpu() is None


@pytest.mark.needs_gpu
def test_the_real_driver_agrees_with_torch(device):
    index = torch.device(device.name).index
    gpu = query_gpu(index)
    assert gpu.name == device.description and (gpu.free is None) == device.unified
    assert device.unified or 0 < gpu.free <= torch.cuda.mem_get_info(index)[1]
