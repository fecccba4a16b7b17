"""The one place where kernels are launched, so that compile checks and profiles see them all."""

import functools
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import triton

INTERPRETED = os.environ.get("TRITON_INTERPRET", "0") == "1"

_unhashed: deque[Any] = deque()  # in the order of their definition


def inline(function: Callable[..., Any]) -> Any:
    """Mark a function that kernels call.

    The interpreter sets itself up again at each call of a `triton.jit` function, which costs more than most of
    these functions do, so there it is left as plain Python.
    """
    if INTERPRETED:
        return function
    _unhashed.append(triton.jit(function))
    return _unhashed[-1]


def hash_callees_first() -> None:
    """Otherwise Triton 3.6 keys a kernel in its disk cache by which kernels ran before it, and compiles it again."""
    while _unhashed:
        hash(_unhashed.popleft())


@dataclass(frozen=True)
class Launch:
    """One launch. `moved` is the least number of bytes that it must read and write, or 0 if that is negligible."""

    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    keywords: dict[str, Any] = field(default_factory=dict)
    moved: int = 0

    @property
    def name(self) -> str:
        return str(self.kernel.fn.__name__)

    @property
    def options(self) -> dict[str, Any]:
        """A kernel with a `PDL` parameter gets programmatic dependent launch, on GPUs that have it.

        It then starts before the kernel ahead ends. That suits short kernels alone, because its programs
        crowd onto whichever multiprocessors come free first.
        """
        options = {"enable_fp_fusion": True, **self.keywords}  # Triton's own default differs between versions
        if "PDL" not in self.kernel.arg_names:
            return options
        pdl = capability() >= 90
        return {**options, "PDL": pdl, "launch_pdl": pdl}

    def run(self) -> None:
        self.kernel[self.grid](*self.args, **self.options)


def capability() -> int:
    """Of the GPU that kernels are compiled for, such as 90; 0 in the interpreter."""
    return 0 if INTERPRETED else _capability(triton.runtime.driver.active)


@functools.cache
def _capability(driver: Any) -> int:
    return int(driver.get_current_target().arch)


_handler: ContextVar[Callable[[Launch], None]] = ContextVar("handler", default=Launch.run)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, moved: int = 0, **keywords: Any) -> None:
    """Launch `kernel`. Keywords are its constants and Triton's options."""
    hash_callees_first()
    _handler.get()(Launch(kernel, grid, args, keywords, moved))


@contextmanager
def intercept(handler: Callable[[Launch, Callable[[Launch], None]], None]) -> Iterator[None]:
    """Hand each launch to `handler(launch, proceed)`, which may count it, change it, or not proceed at all."""
    proceed = _handler.get()
    token = _handler.set(lambda call: handler(call, proceed))
    try:
        yield
    finally:
        _handler.reset(token)


def pow2(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def cdiv(n: int, d: int) -> int:
    return -(-n // d)


def has_large_smem() -> bool:
    """Whether the largest tiles fit: a program has 227 KiB of shared memory on sm_90, and as little as 99 elsewhere."""
    return capability() in (0, 90)
