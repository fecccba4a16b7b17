"""Running named jobs in forked processes, with the results and errors that running them in turn would give."""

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


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)


def _child(job: Callable[[str], object], name: str, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent takes Ctrl-C, and ends its children
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that temporary files are removed
    threading.Thread(target=_end_with_parent, daemon=True).start()
    import torch

    torch.set_num_threads(1)  # the other jobs have the other cores, and a pool of threads does not survive a fork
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
