"""Filling Triton's disk cache on several cores before the gates run. A gate compiles its kernels one at a time.

The work is done in other processes, which see no GPU. Whatever they fail to compile, the gate compiles as usual.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from tapgate.model.errors import BadInput
from tapgate.tools.runner.process_pool import is_small

if TYPE_CHECKING:
    from tapgate.gates.request import Request

JOBS = "TAPGATE_COMPILE_JOBS"
LIMIT_SECONDS = 600


def precompile(request: "Request") -> None:
    """On a GPU, if the environment asks for it. Each process loads the models, so a large one is left out."""
    jobs = os.environ.get(JOBS) or "0"
    if not jobs.isdecimal():
        raise BadInput(f"{JOBS} must be a number of processes, not {jobs!r}")
    if not int(jobs) or not request.device.is_gpu:
        return
    if not is_small(request.model):
        request.progress(f"{JOBS} is ignored, because the model is too large for each process to load")
        return
    import torch

    major, minor = torch.cuda.get_device_capability(request.device.name)
    models: list[Path | str] = [request.model.path, request.model.draft_path or ""]
    if request.awkward:
        models += [request.awkward, ""]
    request.progress(f"compiling kernels in {jobs} processes")
    try:
        with tempfile.TemporaryDirectory(prefix="tapgate-") as claims:
            run_workers(int(jobs), [10 * major + minor, claims, *models], request.progress)
    except OSError as error:
        request.progress(f"kernels were not compiled ahead: {error}")


def run_workers(count: int, arguments: Sequence[int | str | Path], notice: Callable[[str], None]) -> None:
    """Run `compile_worker` to its end in `count` processes, and say so if one fails."""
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
