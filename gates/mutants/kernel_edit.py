"""Replacing a function inside the kernels, for as long as a context lasts."""

import importlib
import inspect
import itertools
import linecache
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from types import ModuleType
from typing import Any
from unittest import mock

import triton

from tapgate import kernels
from tapgate.gates.mutants.inject import Injection
from tapgate.kernels.formats.registry import FORMATS
from tapgate.kernels.runtime.launch import hash_callees_first

_numbers = itertools.count()


@cache
def kernel_modules() -> list[ModuleType]:
    found = pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}.")
    return [importlib.import_module(module.name) for module in found]


def python_function(function: Any) -> Any:
    """What `triton.jit` wraps. In the interpreter, an inline function is not wrapped."""
    return getattr(function, "fn", function)


@cache
def kernel_functions() -> dict[str, Any]:
    """Every function of the kernels' modules by its name, as it is with no fault injected."""
    return {
        name: value
        for module in kernel_modules()
        for name, value in vars(module).items()
        if inspect.isfunction(python_function(value)) and python_function(value).__module__ == module.__name__
    }


def source_of(name: str) -> str:
    """With its decorator."""
    return inspect.getsource(python_function(kernel_functions()[name]))


def replace_kernel_fn(name: str, replacement: Callable[..., Any]) -> Injection:
    """Give every kernel that calls the function `name` another in its place. A `module:` before the name is ignored."""

    def inject() -> Any:
        original = kernel_functions()[name.rpartition(":")[2]]
        return _replaced(original, replacement if inspect.isfunction(original) else triton.jit(replacement))

    return inject


def edit_kernel(name: str, old: str, new: str) -> Injection:
    """Replace the text `old` in a kernel or one of its functions, wherever it occurs there."""

    def inject() -> Any:
        if old not in source_of(name):
            raise ValueError(f"{name} no longer holds {old!r}")
        return with_source(name, source_of(name).replace(old, new))

    return inject


@contextmanager
def with_source(name: str, source: str) -> Iterator[None]:
    """Define a kernel or one of its functions anew. Triton reads its source back, so `linecache` is given it."""
    original, file = kernel_functions()[name], f"{name}.edit{next(_numbers)}.py"
    defined: dict[str, Any] = {}
    with mock.patch.dict(linecache.cache, {file: (len(source), None, source.splitlines(keepends=True), file)}):
        exec(compile(source, file, "exec"), python_function(original).__globals__, defined)
        with _replaced(original, defined[name]):
            yield


@contextmanager
def _replaced(original: Any, replacement: Any) -> Iterator[None]:
    """A compiled function remembers the source of all that it calls, so each that leads to `original` is made afresh.

    The others keep their compiled code, and so do the originals, for when they are back.
    """
    hash_callees_first()  # otherwise an original could be keyed by the replacement's source
    pending, seen = [(original, replacement)], {id(original), id(replacement)}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(FORMATS))
        while pending:
            old, new = pending.pop()
            FORMATS.update({kind: replace(form, decode=new) for kind, form in FORMATS.items() if form.decode is old})
            for module in kernel_modules():
                names = {name for name, value in vars(module).items() if value is old}
                for caller in _compiled_callers(module, names):
                    if id(caller) not in seen:
                        fresh = triton.jit(caller.fn, do_not_specialize=caller.do_not_specialize)
                        seen |= {id(caller), id(fresh)}
                        pending.append((caller, fresh))
                for name in names:
                    stack.enter_context(mock.patch.object(module, name, new))
        yield


def _compiled_callers(module: ModuleType, names: set[str]) -> list[Any]:
    compiled = (value for value in vars(module).values() if isinstance(value, triton.JITFunction))
    return [f for f in compiled if f.fn.__module__ == module.__name__ and names & set(f.fn.__code__.co_names)]
