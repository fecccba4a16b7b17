"""Make seeded, blind edits to the kernels' source, run the gates on each, and list those that survive.

Run as `just blind-edits`. No file is changed: each edit lives in one process's memory.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TextIO

import click
import joblib

from tapgate.model.device import Device, select_device
from tapgate.tools.cli.console import notice
from tapgate.tools.cli.errors import NamedErrors
from tapgate.tools.runner.lock import gpu_lock

if TYPE_CHECKING:  # these import Triton, which has to wait until the device is chosen
    from tapgate.tools.dev.blind_checks import CleanResults, Models

CHECKS = "tapgate.tools.dev.blind_checks"
CLEAN_SECONDS = 1800
MISSES = ("out of memory", "timed out", "survived")


def _serve(pipe: Connection, device: str) -> None:
    select_device(device)
    while True:
        function, args = pipe.recv()
        pipe.send(function(*args))


class Process:
    """A process that lasts from call to call, so that it keeps its CUDA context and its loaded kernels."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._process: Any = None

    def call(self, seconds: float, function: Callable[..., Any], *args: Any) -> Any:
        """Raises TimeoutError if it takes longer, and EOFError if the process dies."""
        if self._process is None:
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload([CHECKS])
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, self._device.name), daemon=True)
            self._process.start()
            theirs.close()
        self._pipe.send((function, args))
        if not self._pipe.poll(seconds):
            raise TimeoutError
        return self._pipe.recv()

    def close(self) -> None:
        """The next call starts another."""
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None


class Workers:
    def __init__(self, device: Device, size: int) -> None:
        self._processes = [Process(device) for _ in range(size)]
        self._idle: SimpleQueue[Process] = SimpleQueue()
        for process in self._processes:
            self._idle.put(process)
        self._threads = ThreadPoolExecutor(size)

    def submit(self, job: Callable[..., Any], *args: Any) -> Any:
        """A future for `job(an idle process, *args)`."""

        def run() -> Any:
            process = self._idle.get()
            try:
                return job(process, *args)
            finally:
                self._idle.put(process)

        return self._threads.submit(run)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.close()


def _write_models(folder: Path, device: Device) -> "Models":
    """The third model has 35B-A3B's widths and types, or in the interpreter the `tiny` preset's."""
    from tapgate.gates.awkward import sizes
    from tapgate.tools.dev.blind_checks import Models
    from tapgate.tools.fixture import PRESETS, tiny_model

    released: dict[str, Any] = vars(PRESETS["35B-A3B"].spec) | {
        "recurrent": (True, False),
        "experts": 32,
        "vocab": 8192,
    }
    tiny_model(folder / "awkward.gguf", realistic=True, **sizes(device))
    tiny_model(folder / "witness.gguf", realistic=True, **(released if device.is_gpu else {}))
    return Models(device, folder / "awkward.gguf", folder / "witness.gguf")


def _run_clean(pool: Workers, models: "Models") -> "CleanResults":
    """This also fills Triton's cache, so that an edit compiles only the kernels that it reaches."""
    from tapgate.tools.dev.blind_checks import PARTS, CleanResults, run_part, witness

    rows = pool.submit(Process.call, CLEAN_SECONDS, witness, models)
    futures = {part: pool.submit(Process.call, CLEAN_SECONDS, run_part, models, part) for part in PARTS}
    parts = {part: future.result() for part, future in futures.items()}
    if failure := next((result.failure for result in parts.values() if result.failure), None):
        raise click.ClickException(f"with no edit, {failure}")
    return CleanResults(parts, rows.result())


def _run_edits(
    pool: Workers, models: "Models", seed: int, numbers: Sequence[int], seconds: float, edit_seconds: float
) -> Iterator[dict[str, Any]]:
    from tapgate.gates.mutants.models import embedded
    from tapgate.model.file import open_model
    from tapgate.tools.dev.blind_checks import try_edit
    from tapgate.tools.dev.kernel_edits import edits

    begun = time.monotonic()
    types = {stored.type for model in (embedded(), open_model(models.awkward)) for stored in model.tensors.values()}
    every_edit, clean = edits(types, models.device.is_gpu, seed), _run_clean(pool, models)
    notice(f"the clean engine passed in {time.monotonic() - begun:.0f} s; there are {len(every_edit):,} possible edits")

    def attempt(process: Process, number: int) -> dict[str, Any] | None:
        edit, start = every_edit[number], time.monotonic()
        if start - begun > seconds:
            return None
        try:
            status, detail = process.call(edit_seconds, try_edit, models, clean, edit)
        except TimeoutError:
            status, detail = "timed out", f"no verdict in {edit_seconds:g} s"
        except EOFError:  # on a GPU only the compiler can end a process; in the interpreter a stray address does
            status, detail = "invalid" if models.device.is_gpu else "crashed", "the process died"
        if status not in ("caught", "unchanged") or not models.device.is_gpu:  # its memory may be damaged
            process.close()
        about = {key: value for key, value in vars(edit).items() if key != "source"}
        took = round(time.monotonic() - start, 1)
        return {"seed": seed, "number": number, **about, "status": status, "detail": detail, "seconds": took}

    futures = [pool.submit(attempt, number) for number in numbers if number < len(every_edit)]
    yield from filter(None, (future.result() for future in as_completed(futures)))


def summary(results: list[dict[str, Any]]) -> list[str]:
    """A crash is a catch, since it fails the gate, and its error is listed. An edit with no verdict is a miss."""
    lines = [
        "{status} {number}: {where} in {function}: {old}  ->  {new}  {detail}".format(**result).rstrip()
        for status in ("crashed", "unchanged", *MISSES)
        for result in sorted(results, key=lambda result: result["number"])
        if result["status"] == status
    ]
    counts = Counter(result["status"] for result in results)
    caught, changing = counts["caught"] + counts["crashed"], len(results) - counts["invalid"] - counts["unchanged"]
    lines.append(f"{len(results)} edits: {', '.join(f'{count} {status}' for status, count in counts.most_common())}")
    return [*lines, f"caught {caught} of the {changing} that change a result ({caught / max(changing, 1):.1%})"]


@click.command(cls=NamedErrors, help=__doc__)
@click.option("-n", "count", default=250, show_default=True, type=click.IntRange(1), help="Edits to try.")
@click.option("--first", default=0, type=click.IntRange(0), help="The first edit's number, as to repeat one.")
@click.option("--seed", default=0, help="Seed of the edits' order.")
@click.option("--seconds", default=float("inf"), help="Start no edit after this long.")
@click.option("--edit-seconds", default=600.0, show_default=True, help="Give up on an edit after this long.")
@click.option("-j", "processes", type=click.IntRange(1), help="Processes, of about 3 GiB each.  [default: the cores]")
@click.option("--device", default="auto", show_default=True)
@click.option("--out", type=click.File("a+"), default=os.devnull, help="Log each edit as JSON; skip those logged.")
def main(
    count: int, first: int, seed: int, seconds: float, edit_seconds: float, processes: int, device: str, out: TextIO
) -> None:
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    chosen, wanted = select_device(device), range(first, first + count)
    out.seek(0)
    results = [result for result in map(json.loads, out) if result["seed"] == seed and result["number"] in wanted]
    numbers = sorted(set(wanted) - {result["number"] for result in results})
    with (
        gpu_lock(chosen, 600, notice),
        tempfile.TemporaryDirectory(prefix="tapgate-") as folder,
        closing(Workers(chosen, processes or joblib.cpu_count())) as pool,
    ):
        models = _write_models(Path(folder), chosen)
        for result in _run_edits(pool, models, seed, numbers, seconds, edit_seconds):
            results.append(result)
            print(json.dumps(result), file=out, flush=True)
            notice("{number} {status} in {seconds} s: {where} {detail:.100}".format(**result))
    print(*summary(results), sep="\n")
    sys.exit(any(result["status"] in MISSES for result in results))


if __name__ == "__main__":
    main()
