"""Stopping a hung gate. A thread that waits on a GPU takes no signal, so another thread ends the process."""

import faulthandler
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

GRACE_SECONDS = 30
_STDERR = 2


def _whereabouts(thread: int) -> str:
    frames = traceback.extract_stack(sys._current_frames()[thread])[-3:]
    return ", called by ".join(f"{f.name} ({Path(f.filename).name}:{f.lineno})" for f in reversed(frames))


@contextmanager
def time_limit(seconds: float, on_expiry: Callable[[str], object]) -> Iterator[None]:
    """After `seconds` (0 is never), call `on_expiry` with where the body is, and end the process with exit code 1."""
    if not seconds:
        yield
        return
    body = threading.get_ident()

    def expire() -> None:
        try:
            on_expiry(_whereabouts(body))
            sys.stdout.flush()
        finally:
            os._exit(1)

    timer = threading.Timer(seconds, expire)
    timer.start()
    # The timer needs the interpreter's lock. This does not, and covers a call that hangs while holding it.
    faulthandler.dump_traceback_later(seconds + GRACE_SECONDS, exit=True, file=_STDERR)
    try:
        yield
    finally:
        timer.cancel()
        timer.join()  # if it has fired, the process ends here
        faulthandler.cancel_dump_traceback_later()
