"""Running named jobs in forked processes, with the results and errors that running them in turn would give."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from tapgate.model.errors import TapgateError

Result = TypeVar("Result")

# In numpy 2's wheels, in numpy 1's, and in a system's own build. numpy has no call for this.
_OPENBLAS_SETTERS = ("scipy_openblas_set_num_threads64_", "openblas_set_num_threads64_", "openblas_set_num_threads")


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)


def _keep_to_one_core() -> None:
    """The other jobs have the other cores. Torch's threads do not survive a fork, and those of numpy's BLAS spin."""
    import numpy.linalg
    import torch

    torch.set_num_threads(1)
    linked = ctypes.CDLL(numpy.linalg._umath_linalg.__file__)  # type: ignore[attr-defined]
    for name in _OPENBLAS_SETTERS:
        if hasattr(linked, name):
            getattr(linked, name)(1)


def _child(job: Callable[[str], object], name: str, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent takes Ctrl-C, and ends its children
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that temporary files are removed
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _keep_to_one_core()
    try:
        pipe.send((job(name), None))
    except Exception as error:
        error.add_note(traceback.format_exc())
        pipe.send((None, error))


def _receive(name: str, process: Any, pipe: Connection) -> tuple[Any, Exception | None]:
    try:
        return pipe.recv()
    except (EOFError, OSError):  # the second if it ended in the middle of its result
        process.join()
        if process.exitcode >= 0:
            return None, RuntimeError(f"the process of {name} gave no result (exit code {process.exitcode})")
        return None, TapgateError(f"signal {-process.exitcode} ended its process; if memory ran out, run {name} alone")


def side_by_side(job: Callable[[str], Result], names: Sequence[str], cores: int) -> Generator[Result, None, None]:
    """`job(name)` for each name, in order. An error is raised in its turn. Closing this stops the jobs under way."""
    if min(cores, len(names)) < 2:
        yield from map(job, names)
        return
    context, waiting = multiprocessing.get_context("fork"), list(names)
    running: dict[Any, tuple[str, Any]] = {}
    done: dict[str, tuple[Any, Exception | None]] = {}
    try:
        for wanted in names:
            while wanted not in done:
                while waiting and len(running) < cores:
                    name, (ours, theirs) = waiting.pop(0), context.Pipe(duplex=False)
                    process = context.Process(target=_child, args=(job, name, theirs))
                    process.start()
                    running[ours] = (name, process)
                    theirs.close()
                for pipe in wait(list(running)):
                    name, process = running[pipe]
                    done[name] = _receive(name, process, pipe)  # type: ignore[arg-type]
                    process.join()
                    del running[pipe]
            result, error = done[wanted]
            if error:
                raise error
            yield result
    finally:
        for _, process in running.values():
            process.terminate()
        for _, process in running.values():
            process.join()
