"""Compiling an engine's kernels for a GPU that is not there."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from tapgate.kernels.runtime.launch import Launch, intercept
from tapgate.model.device import INTERPRETER
from tapgate.model.engine.config import EngineConfig
from tapgate.model.engine.engine import Engine
from tapgate.model.file import ModelFile
from tapgate.model.generate.sampling_params import Sampling
from tapgate.model.generate.speculative import Decoder, NotFinite


class _AbsentGpu:
    """As much of a driver as compiling needs. Triton keeps compiled kernels by device, so each GPU has its own."""

    def __init__(self, capability: int) -> None:
        self.capability = capability

    def get_current_device(self) -> int:
        return self.capability

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)


@contextmanager
def compiling(capability: int) -> Iterator[list[tuple[Launch, Any]]]:
    """Compile what is launched in place of running it. Collects each distinct kernel with its first launch."""
    triton.runtime.driver.set_active(_AbsentGpu(capability))
    kernels: list[tuple[Launch, Any]] = []

    def build(call: Launch, proceed: Callable[[Launch], None]) -> None:
        kernel = call.kernel.warmup(*call.args, grid=call.grid, **call.options)
        if all(kernel is not known for _, known in kernels):
            kernels.append((call, kernel))

    with intercept(build):
        yield kernels


def launch_sampled_pass(decoder: Decoder, slots: int, depth: int) -> None:
    """A prefill in each slot, then one pass, sampled with no top-k. Nothing runs, so there are no results to read."""
    decoder.engine.buffers["sampling.kept"].fill_(1)
    for slot in range(slots):
        decoder.start(slot, [1, 2, 3], Sampling(temperature=1.0, top_k=0))
    with suppress(NotFinite):
        decoder.step({slot: decoder.kind_for(slot, depth) for slot in range(slots)}, depth)


def launch_one_slot(model: ModelFile, config: EngineConfig) -> None:
    """`launch_sampled_pass` at the full depth, on an engine of its own."""
    with closing(Engine(model, config, INTERPRETER)) as engine:
        launch_sampled_pass(Decoder(engine), 1, config.depth)
