"""One of `precompile`'s processes. It goes through an engine's passes with no GPU, and compiles its share of them.

Its arguments are a compute capability, a folder that the processes share, and each model with its draft's file or "".
"""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing, contextmanager, suppress
from ctypes.util import find_library
from dataclasses import replace
from pathlib import Path

from triton.backends.nvidia.driver import CudaLauncher

from tapgate.kernels.runtime import tiles
from tapgate.kernels.runtime.launch import Launch, intercept
from tapgate.kernels.runtime.occupancy import resident_limit
from tapgate.model.device import INTERPRETER
from tapgate.model.engine.config import DEFAULT_DEPTH, EngineConfig
from tapgate.model.engine.engine import Engine
from tapgate.model.file import ModelFile, open_model
from tapgate.model.generate.speculative import Decoder
from tapgate.model.memory.plan import expert_blocks
from tapgate.model.taps.stepper import Tapper
from tapgate.tools.runner.compiling import compiling, launch_one_slot, launch_sampled_pass

LARGE_GPU_PROGRAMS = 1024  # a GEMV's form can depend on how many programs the GPU runs at once


def launch_passes(model: ModelFile) -> None:
    """A tapped prefill, and passes of every number of rows in a tile. Lengths and slots ask for no other kernels."""
    config = EngineConfig(ctx=256, slots=tiles.DECODE_ROWS, depth=DEFAULT_DEPTH * model.spec.has_draft)
    with closing(Engine(model, config, INTERPRETER)) as engine:
        tapper, decoder = Tapper(engine), Decoder(engine)
        tapper.trunk(0, [0, 0], "prefill")
        if engine.draft:
            tapper.draft("prefill")
        for slots in range(1, config.slots + 1):
            for depth in {0, config.depth}:
                launch_sampled_pass(decoder, slots, depth)


def launch_offloaded_passes(model: ModelFile) -> None:
    """What the placement gate adds: experts that are read from the host, and from its smallest cache."""

    def as_if_on_the_host(call: Launch, proceed: Callable[[Launch], None]) -> None:
        """With no GPU, every buffer is on one device, so the launchers ask to prefetch the experts."""
        if "FETCH" in call.keywords:
            proceed(replace(call, keywords=call.keywords | {"FETCH": False}))

    config = EngineConfig(ctx=256, depth=DEFAULT_DEPTH * model.spec.has_draft)
    if expert_blocks(model, config) < 2:
        return
    with intercept(as_if_on_the_host):
        launch_one_slot(model, config)
    launch_one_slot(model, replace(config, n_cpu_moe=2, cached_experts=model.spec.experts))


@contextmanager
def own_share(claims: Path) -> Iterator[None]:
    """Drop the launches that another process has claimed. All meet them in one order, so a number names each form."""
    mine: dict[Hashable, bool] = {}

    def claimed(number: int) -> bool:
        with suppress(FileExistsError):
            (claims / str(number)).touch(exist_ok=False)
            return True
        return False

    def only_mine(call: Launch, proceed: Callable[[Launch], None]) -> None:
        form = (call.kernel, *(argument is None for argument in call.args), *call.keywords.items())
        if form not in mine:
            mine[form] = claimed(len(mine))
        if mine[form]:
            proceed(call)

    with intercept(only_mine):
        yield


def main(capability: str, claims: str, *paths: str) -> None:
    with compiling(int(capability)) as kernels, own_share(Path(claims)), resident_limit(LARGE_GPU_PROGRAMS):
        models = [open_model(path, draft or None) for path, draft in zip(paths[::2], paths[1::2], strict=True)]
        for model in models:
            launch_passes(model)
        launch_offloaded_passes(models[0])
    if find_library("cuda"):  # Triton also builds a C module to launch each kernel, and links it to the driver
        for _, kernel in kernels:
            CudaLauncher(kernel.src, kernel.metadata)


if __name__ == "__main__":
    main(*sys.argv[1:])
