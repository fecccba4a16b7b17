"""Compile every kernel for several GPUs, with no GPU, and hold its shared memory to each GPU's limit.

Run as `python -m tapgate.tools.compile_check [--types] [CAPABILITY...]`, in a process that does not interpret.
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import click
import joblib

from tapgate.kernels.runtime.launch import Launch, intercept
from tapgate.model.engine.config import EngineConfig
from tapgate.model.file import ModelFile, open_model
from tapgate.model.files.gguf.types import TYPES
from tapgate.tools.fixture import PRESETS, Recipe, resized, write_fixture
from tapgate.tools.runner.compiling import compiling, launch_one_slot

# The most that one block may use, by compute capability.
SHARED_MEMORY = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}


def full_width_model(path: Path, kind: str | None) -> ModelFile:
    """35B-A3B's widths and types, with one layer of each kind; or a smaller model whose matrices are all `kind`."""
    spec = resized(PRESETS["35B-A3B"].spec, recurrent=(True, False), experts=16, vocab=4096)
    if kind:
        spec = resized(spec, recurrent=(False,), heads=8, experts=8, vocab=512)
    write_fixture(path, Recipe(spec, {"*": kind} if kind else {}))
    return open_model(path)


def launch_everything(model: ModelFile, cached: bool) -> None:
    config = EngineConfig(ctx=256, depth=2, n_cpu_moe=int(cached), cached_experts=cached * model.spec.experts)
    launch_one_slot(model, config)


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
