import pytest
from kernel_bench import Bench

from tapgate.kernels.launch import INTERPRETED

CARD = pytest.param("card", marks=pytest.mark.needs_gpu)


@pytest.fixture(params=["interpreter", CARD] if INTERPRETED else [CARD])
def b(device):
    return Bench(device)
