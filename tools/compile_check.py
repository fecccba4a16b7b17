"""Compile every kernel for several GPUs, with no GPU, and hold its shared memory to each GPU's limit.

Run as `python -m tapgate.tools.compile_check [CAPABILITY...]`, in a process that does not interpret.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from tapgate.kernels.runtime.launch import Launch, intercept
from tapgate.model.device import INTERPRETER
from tapgate.model.engine.config import EngineConfig
from tapgate.model.engine.engine import Engine
from tapgate.model.file import ModelFile, open_model
from tapgate.model.generate.sampling_params import Sampling
from tapgate.model.generate.speculative import DRAFTED, Decoder, NotFinite
from tapgate.tools.fixture import PRESETS, Recipe, resized, write_fixture

SHARED_MEMORY = {80: 163 << 10, 90: 227 << 10, 120: 99 << 10}  # the most that one block may use, by compute capability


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


def full_width_model(folder: Path) -> ModelFile:
    """35B-A3B's widths and types, with one layer of each kind."""
    spec = resized(PRESETS["35B-A3B"].spec, recurrent=(True, False), experts=16, vocab=4096)
    write_fixture(folder / "model.gguf", Recipe(spec))
    return open_model(folder / "model.gguf")


def launch_everything(model: ModelFile) -> None:
    """A prefill and a drafted pass, sampled with no top-k. Nothing runs, so the results are not there to be read."""
    engine = Engine(model, EngineConfig(ctx=256, depth=2), INTERPRETER)
    engine.buffers["sampling.kept"].fill_(1)
    decoder = Decoder(engine)
    decoder.start(0, [1, 2, 3], Sampling(temperature=1.0, top_k=0))
    with suppress(NotFinite):
        decoder.step({0: DRAFTED})


def main(capabilities: list[int]) -> int:
    too_large = 0
    with tempfile.TemporaryDirectory() as folder:
        model = full_width_model(Path(folder))
        for capability in capabilities:
            with compiling(capability) as kernels:
                launch_everything(model)
            for call, kernel in kernels:
                fits = kernel.metadata.shared <= SHARED_MEMORY[capability]
                too_large += not fits
                print(f"sm_{capability} {call.name} {kernel.metadata.shared} {'fits' if fits else 'TOO LARGE'}")
    return 1 if too_large else 0


if __name__ == "__main__":
    sys.exit(main([int(argument) for argument in sys.argv[1:]] or list(SHARED_MEMORY)))
