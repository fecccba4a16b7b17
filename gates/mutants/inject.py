"""Ways to inject a fault into the engine's Python or its weights. `kernel_edit` has those for its kernels."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
from torch import Tensor

from tapgate.gates.mutants.models import with_packed
from tapgate.model.engine.engine import Engine
from tapgate.model.file import ModelFile

Injection = Callable[[], AbstractContextManager[Any]]
Original = Callable[..., Any]
Ring = Callable[[int, int], dict[int, Tensor]]  # `Caches.state_at` or `Caches.conv_at`


def wrap_method(owner: object, name: str, wrapper: Callable[..., Any]) -> Injection:
    """Send calls of a class's method or a module's function to `wrapper(original, *args, **kwargs)`."""

    @contextmanager
    def inject() -> Iterator[None]:
        original = getattr(owner, name)

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        with mock.patch.object(owner, name, wrapped):
            yield

    return inject


def together(*injections: Injection) -> Injection:
    @contextmanager
    def inject() -> Iterator[None]:
        with ExitStack() as stack:
            for each in injections:
                stack.enter_context(each())
            yield

    return inject


def misread_model(misread: Callable[[ModelFile], ModelFile]) -> Injection:
    """The engine loads `misread(model)`, while the oracle reads the model itself."""

    def init(original: Original, engine: Engine, model: ModelFile, *args: Any) -> None:
        original(engine, misread(model), *args)

    return wrap_method(Engine, "__init__", init)


def corrupt_weights(change: Callable[[np.ndarray], np.ndarray], *suffixes: str) -> Injection:
    """The engine loads `change(packed rows)` for each tensor whose name ends in one of the suffixes."""

    def misread(model: ModelFile) -> ModelFile:
        names = [name for name in model.tensors if name.endswith(suffixes)]
        return with_packed(model, {name: change(np.array(model.raw(name))) for name in names})

    return misread_model(misread)


def add_one(raw: np.ndarray) -> np.ndarray:
    """To packed F32 weights."""
    return (raw.view(np.float32) + 1).view(np.uint8)


class Snapshot:
    """A copy of what a slot's ring holds for one position, in every delta layer."""

    def __init__(self, ring: Ring, slot: int, position: int) -> None:
        self._ring, self._slot = ring, slot
        self.saved = [row.clone() for row in ring(slot, position).values()]

    def put(self, position: int) -> None:
        for live, saved in zip(self._ring(self._slot, position).values(), self.saved, strict=True):
            live.copy_(saved)


def keep_rejected_state(engine: Engine, slot: int, last: int, rejected: int) -> None:
    """Leave the state after the rejected rows where that of position `last` belongs."""
    Snapshot(engine.caches.state_at, slot, last + rejected).put(last)


def keep_rejected_window(engine: Engine, slot: int, last: int, rejected: int) -> None:
    """The same for the conv window."""
    window = range(last - engine.spec.conv_width + 2, last + 1)
    later = [Snapshot(engine.caches.conv_at, slot, position + rejected) for position in window]
    for position, snapshot in zip(window, later, strict=True):
        snapshot.put(position)
