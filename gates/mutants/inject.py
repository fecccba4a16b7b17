"""Ways to plant a fault in the engine from outside it."""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
from torch import Tensor

from tapgate.gates.mutants.models import with_packed
from tapgate.gates.mutants.mutant import Plant, wrapping
from tapgate.model.engine.engine import Engine
from tapgate.model.file import ModelFile
from tapgate.model.taps.points import tap_name
from tapgate.model.taps.stepper import Recording

Original = Callable[..., Any]

_KERNELS = "tapgate.kernels."


def together(*plants: Plant) -> Plant:
    @contextmanager
    def plant() -> Iterator[None]:
        with ExitStack() as stack:
            for each in plants:
                stack.enter_context(each())
            yield

    return plant


def loading(misread: Callable[[ModelFile], ModelFile]) -> Plant:
    """The engine loads `misread(model)`, while the oracle reads the model itself."""

    def init(original: Original, engine: Engine, model: ModelFile, *args: Any) -> None:
        original(engine, misread(model), *args)

    return wrapping(Engine, "__init__", init)


def loading_rows(change: Callable[[np.ndarray], np.ndarray], *suffixes: str) -> Plant:
    """The engine loads `change(packed rows)` for each tensor whose name ends in one of the suffixes."""

    def misread(model: ModelFile) -> ModelFile:
        names = [name for name in model.tensors if name.endswith(suffixes)]
        return with_packed(model, {name: change(np.array(model.raw(name))) for name in names})

    return loading(misread)


def stray_value(tap: str, share: float) -> Plant:
    """In the buffer that an op wrote, the last row's largest value is off by a share of itself."""

    def record(original: Original, recording: Recording, layer: int | None, nodes: Mapping[str, Tensor]) -> None:
        for node, values in nodes.items():
            if tap_name(recording.spec, layer, node) == tap:
                row = values[-1]
                row[torch.unravel_index(row.abs().argmax(), row.shape)] *= 1 + share
        original(recording, layer, nodes)

    return wrapping(Recording, "record", record)


def swapping(helper: str, replacement: Callable[..., Any]) -> Plant:
    """Give every kernel that calls `helper`, named as `module:function` within the kernels, another in its place.

    A compiled function remembers the source of all that it calls. So each one that leads to the helper is replaced
    by a fresh copy too, and the originals, with their compiled code, are back untouched afterwards.
    """

    @contextmanager
    def plant() -> Iterator[None]:
        original = pkgutil.resolve_name(_KERNELS + helper)
        modules = [module for name, module in sys.modules.items() if name.startswith(_KERNELS)]
        pending = [(original, replacement if inspect.isfunction(original) else triton.jit(replacement))]
        replaced = {id(original)}
        with ExitStack() as stack:
            while pending:
                old, new = pending.pop()
                for module in modules:
                    names = {name for name, value in vars(module).items() if value is old}
                    for caller in _compiled_callers(module, names):
                        if id(caller) not in replaced:
                            fresh = triton.jit(caller.fn, do_not_specialize=caller.do_not_specialize)
                            replaced |= {id(caller), id(fresh)}
                            pending.append((caller, fresh))
                    for name in names:
                        stack.enter_context(mock.patch.object(module, name, new))
            yield

    return plant


def _compiled_callers(module: Any, names: set[str]) -> list[Any]:
    compiled = (value for value in vars(module).values() if isinstance(value, triton.JITFunction))
    return [f for f in compiled if f.fn.__module__ == module.__name__ and names & set(f.fn.__code__.co_names)]
