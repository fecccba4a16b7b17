import pytest
from kernel_bench import Bench

from tapgate.kernels.runtime.launch import INTERPRETED

GPU = pytest.param("card", marks=pytest.mark.needs_gpu)


@pytest.fixture(params=["interpreter", GPU] if INTERPRETED else [GPU])
def b(device):
    return Bench(device)
