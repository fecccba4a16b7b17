import pytest
from kernel_bench import Bench

from tapgate.kernels.runtime.interpreter_patches import patch_interpreter
from tapgate.kernels.runtime.launch import INTERPRETED

GPU = pytest.param("gpu", marks=pytest.mark.needs_gpu)


@pytest.fixture(params=["interpreter", GPU] if INTERPRETED else [GPU])
def b(device):
    patch_interpreter()
    return Bench(device)
