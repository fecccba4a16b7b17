"""Running gates in parallel processes, with the results and errors that running them one by one would give."""

import os
import signal
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, TypeVar

from tapgate.model.errors import TapgateError

if TYPE_CHECKING:
    from tapgate.model.file import ModelFile

PARALLEL_BYTES = 256 << 20

Result = TypeVar("Result")


def is_small(model: "ModelFile") -> bool:
    """Whether each of several processes may load the model for itself."""
    return sum(tensor.nbytes for tensor in model.tensors.values()) <= PARALLEL_BYTES


def _follow(parent: int) -> None:
    """Leave Ctrl-C to the parent, and end if the parent is killed. A gate would otherwise run on for minutes."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _attempt(job: Callable[[str], Result], name: str) -> Result | Exception:
    """An error is returned, so that the jobs before this one are still reported."""
    try:
        return job(name)
    except Exception as error:
        error.add_note(traceback.format_exc())
        return error


def in_parallel(job: Callable[[str], Result], names: Sequence[str]) -> Generator[Result, None, None]:
    """`job(name)` for each name, in order, with one process to a core. Closing this stops the running jobs."""
    from joblib import Parallel, cpu_count, delayed, parallel_config
    from joblib.externals.loky.process_executor import TerminatedWorkerError

    with parallel_config("loky", inner_max_num_threads=1, initializer=_follow, initargs=(os.getpid(),)):
        pool = Parallel(min(cpu_count(), len(names)), return_as="generator", batch_size=1)
    warnings.filterwarnings("ignore", module="joblib")  # it warns of the jobs that closing cancels
    try:
        with closing(pool(delayed(_attempt)(job, name) for name in names)) as results:
            for result in results:
                if isinstance(result, Exception):
                    raise result
                yield result
    except TerminatedWorkerError as error:
        raise TapgateError("a gate's process was killed; if memory ran out, run one gate at a time") from error
