"""Filling Triton's disk cache on several cores before the gates run. A gate compiles its kernels one at a time.

The work is done in other processes, which see no GPU. Whatever they fail to compile, the gate compiles as usual.
"""

import hashlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tapgate import kernels
from tapgate.model.errors import BadInput
from tapgate.model.memory.available import free_host_memory
from tapgate.tools.runner.process_pool import is_small

if TYPE_CHECKING:
    from tapgate.gates.request import Request

JOBS = "TAPGATE_COMPILE_JOBS"
MOST_JOBS, JOB_BYTES = 16, 2 << 30
LIMIT_SECONDS = 600


def precompile(request: "Request") -> None:
    """On a GPU, unless it was done before. Each process loads the models, so a large one is left out."""
    jobs = _jobs()
    if not (jobs and request.device.is_gpu and is_small(request.model)):
        return
    import torch

    major, minor = torch.cuda.get_device_capability(request.device.name)
    capability = 10 * major + minor
    models: list[Path | str] = [request.model.path, request.model.draft_path or ""]
    if request.awkward:
        models += [request.awkward, ""]
    try:
        done = _marker(capability, request)
        if not done.exists():
            request.progress(f"compiling kernels in {jobs} processes")
            with tempfile.TemporaryDirectory(prefix="tapgate-") as claims:
                if run_workers(jobs, [capability, claims, *models], request.progress):
                    done.parent.mkdir(parents=True, exist_ok=True)
                    done.touch()
    except OSError as error:
        request.progress(f"kernels were not compiled ahead: {error}")


def _jobs() -> int:
    """By default one for each core, as far as memory allows. A single process would only be slower than the gate."""
    if given := os.environ.get(JOBS):
        if not given.isdecimal():
            raise BadInput(f"{JOBS} must be a number of processes, not {given!r}")
        return int(given)
    from joblib import cpu_count

    jobs = min(cpu_count(), MOST_JOBS, (free_host_memory() or 0) // JOB_BYTES)
    return jobs if jobs > 1 else 0


def _marker(capability: int, request: "Request") -> Path:
    """A file in Triton's cache that stands for these kernels. A wrong one costs only time."""
    import triton

    key = hashlib.sha256(f"{triton.__version__} {capability} {request.model.identity()} {not request.awkward}".encode())
    for source in sorted(Path(kernels.__file__).parent.rglob("*.py")):
        key.update(source.read_bytes())
    return Path(triton.knobs.cache.dir, f"tapgate-{key.hexdigest()}")


def run_workers(count: int, arguments: Sequence[int | str | Path], notice: Callable[[str], None]) -> bool:
    """Run `compile_worker` to its end in `count` processes. If one fails, say so and return False."""
    command = [sys.executable, "-P", "-m", "tapgate.tools.runner.compile_worker", *map(str, arguments)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1"}
    deadline = time.monotonic() + LIMIT_SECONDS
    with tempfile.TemporaryFile("w+", errors="replace") as log, ExitStack() as running:
        workers = []
        for _ in range(count):
            workers.append(running.enter_context(subprocess.Popen(command, env=environment, stdout=log, stderr=log)))
            running.callback(workers[-1].kill)
        with suppress(subprocess.TimeoutExpired):
            for worker in workers:
                worker.wait(deadline - time.monotonic())
        if codes := [code for worker in workers if (code := worker.poll()) != 0]:
            log.seek(0)
            ending = f"stopped after {LIMIT_SECONDS} s" if codes[0] is None else f"exit code {codes[0]}"
            notice(f"some kernels were not compiled ahead: {'; '.join([ending, *log.read().splitlines()[-1:]])}")
    return not codes
