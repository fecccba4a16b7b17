import pytest

from tapgate.model.device import select_device

DEVICE = select_device()


@pytest.fixture(scope="session")
def device():
    return DEVICE
