"""Compile every kernel for several GPUs, with no GPU, and hold its shared memory to each GPU's limit.

Run as `python -m tapgate.tools.compile_check [--types] [CAPABILITY...]`, in a process that does not interpret.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import click
import joblib
import triton
from triton.backends.compiler import GPUTarget

from tapgate.kernels.runtime import buffer_sizes
from tapgate.kernels.runtime.launch import Launch, intercept
from tapgate.model.device import INTERPRETER
from tapgate.model.engine.config import EngineConfig
from tapgate.model.engine.engine import Engine
from tapgate.model.file import ModelFile, open_model
from tapgate.model.files.gguf.types import TYPES
from tapgate.model.generate.sampling_params import Sampling
from tapgate.model.generate.speculative import Decoder, NotFinite
from tapgate.tools.fixture import PRESETS, Recipe, resized, write_fixture

# The most that one block may use, by compute capability.
SHARED_MEMORY = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}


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


def full_width_model(path: Path, kind: str | None) -> ModelFile:
    """35B-A3B's widths and types, with one layer of each kind; or a smaller model whose matrices are all `kind`."""
    spec = resized(PRESETS["35B-A3B"].spec, recurrent=(True, False), experts=16, vocab=4096)
    if kind:
        spec = resized(spec, recurrent=(False,), heads=8, experts=8, vocab=512)
    write_fixture(path, Recipe(spec, {"*": kind} if kind else {}))
    return open_model(path)


def launch_sampled_pass(decoder: Decoder, slots: int, depth: int) -> None:
    """A prefill in each slot, then one pass, sampled with no top-k. Nothing runs, so there are no results to read."""
    decoder.engine.buffers["sampling.kept"].fill_(1)
    for slot in range(slots):
        decoder.start(slot, [1, 2, 3], Sampling(temperature=1.0, top_k=0))
    with suppress(NotFinite):
        decoder.step({slot: decoder.kind_for(slot, depth) for slot in range(slots)}, depth)


def launch_everything(model: ModelFile, cached: bool) -> None:
    setup = EngineConfig(ctx=256, depth=2, n_cpu_moe=int(cached), cached_experts=cached * model.spec.experts)
    launch_sampled_pass(Decoder(Engine(model, setup, INTERPRETER)), 1, setup.depth)


@contextmanager
def _one_shape_of_each_reader() -> Iterator[None]:
    """Drop launches that decode no weights, and those that differ from an earlier one only in their sizes."""
    seen = set()

    def first_only(call: Launch, proceed: Callable[[Launch], None]) -> None:
        form = (call.name, *(argument is None for argument in call.args))
        if form not in seen and any("DECODE" in name for name in call.kernel.arg_names):
            seen.add(form)
            proceed(call)

    with intercept(first_only):
        yield


def shared_memory(capability: int, kind: str | None = None) -> list[tuple[str, int]]:
    """Each kernel's name and bytes. With `kind`, only the kernels that decode weights, for that type."""
    with tempfile.TemporaryDirectory() as folder:
        model = full_width_model(Path(folder) / "model.gguf", kind)
        with compiling(capability) as kernels, _one_shape_of_each_reader() if kind else nullcontext():
            for chunked in (False,) if kind else (False, True):  # both forms of the delta rule
                with mock.patch.object(buffer_sizes, "CHUNKED_DELTA", chunked):
                    launch_everything(model, cached=not kind)
    return [(call.name, kernel.metadata.shared) for call, kernel in kernels]


@click.command()
@click.argument("capabilities", nargs=-1, type=click.Choice([str(each) for each in SHARED_MEMORY]))
@click.option("--types", is_flag=True, help="Also compile the kernels that decode weights for every type.")
@click.option("--type", "chosen", multiple=True, type=click.Choice(list(TYPES)), help="Compile only those, for one.")
def main(capabilities: tuple[str, ...], types: bool, chosen: tuple[str, ...]) -> None:
    """Exit 1 if a kernel needs more shared memory than a GPU of these compute capabilities has; by default, of all."""
    kinds: list[str | None] = [*chosen] or ([None, *TYPES] if types else [None])
    jobs = [(int(capability), kind) for capability in capabilities or SHARED_MEMORY for kind in kinds]
    parallel = joblib.Parallel(min(len(jobs), joblib.cpu_count()), return_as="generator")
    results, too_large = parallel(joblib.delayed(shared_memory)(*job) for job in jobs), 0
    for (capability, kind), kernels in zip(jobs, results, strict=True):
        for name, nbytes in kernels:
            fits = nbytes <= SHARED_MEMORY[capability]
            too_large += not fits
            click.echo(f"sm_{capability} {name} {kind or 'mix'} {nbytes} {'fits' if fits else 'TOO LARGE'}")
    sys.exit(1 if too_large else 0)


if __name__ == "__main__":
    main()
