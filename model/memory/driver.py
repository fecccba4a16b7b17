"""Asking NVIDIA's driver about a GPU, without torch and without making a CUDA context."""

import ctypes
import uuid
from dataclasses import dataclass

import pynvml

_INTEGRATED = 18  # CU_DEVICE_ATTRIBUTE_INTEGRATED


@dataclass(frozen=True)
class Gpu:
    """A GPU as the driver lists it."""

    name: str
    free: int | None  # None if it has no memory of its own, and shares the host's


def query_gpu(index: int = 0) -> Gpu | None:
    """The GPU that CUDA calls `index`, or None. NVML numbers GPUs in another order, so it is asked by UUID."""
    identity = _cuda_identity(index)
    if identity is None:
        return None
    try:
        pynvml.nvmlInit()
        try:
            return _describe(*identity)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None


def _cuda_identity(index: int) -> tuple[uuid.UUID, bool] | None:
    """The UUID, and whether memory is unified. Only CUDA itself knows its order and what its variables hide."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, integrated, identity = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    failed = (
        cuda.cuInit(0)
        or cuda.cuDeviceGet(ctypes.byref(device), index)
        or cuda.cuDeviceGetUuid_v2(identity, device)
        or cuda.cuDeviceGetAttribute(ctypes.byref(integrated), _INTEGRATED, device)
    )
    return None if failed else (uuid.UUID(bytes=identity.raw), bool(integrated.value))


def _describe(identity: uuid.UUID, unified: bool) -> Gpu:
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{identity}")
    except pynvml.NVMLError_NotFound:
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{identity}")
    name = pynvml.nvmlDeviceGetName(handle)
    try:
        return Gpu(name, None if unified else pynvml.nvmlDeviceGetMemoryInfo(handle).free)
    except pynvml.NVMLError_NotSupported:
        return Gpu(name, None)
