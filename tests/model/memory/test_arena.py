from types import SimpleNamespace

import pytest
import torch

from tapgate.model.memory.arena import Arena
from tapgate.model.memory.available import CannotPin
from tapgate.model.memory.buffers import Buffer

EXPERTS = [Buffer("experts", "weights", "int32", (1024, 256), host=True)]


def test_a_refusal_to_pin_names_the_size_and_the_likely_cause(monkeypatch):
    monkeypatch.setattr(torch.cuda, "cudart", lambda: SimpleNamespace(cudaHostRegister=lambda *args: 2))
    with pytest.raises(CannotPin, match=r"cannot pin 1\.00 MiB .* \(CUDA error 2\)\. WSL2"):
        Arena(EXPERTS, "cpu", pinned_for="cpu")


@pytest.mark.needs_gpu
def test_the_gpu_still_works_after_a_real_refusal(device, monkeypatch):
    register = torch.cuda.cudart().cudaHostRegister
    with_bad_flags = SimpleNamespace(cudaHostRegister=lambda address, size, flags: register(address, size, 1 << 20))
    monkeypatch.setattr(torch.cuda, "cudart", lambda: with_bad_flags)
    with pytest.raises(CannotPin):
        Arena(EXPERTS, "cpu", pinned_for=device.name)
    assert torch.ones(4, device=device.name).sum() == 4
