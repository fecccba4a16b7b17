"""Memoising the bookkeeping of Triton's interpreter, which otherwise takes most of a CPU run.

Nothing here touches arithmetic or memory access. These are Triton's internals, so they are replaced only in the
versions where that has been tested; any other version runs as it is, more slowly.
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

from tapgate.kernels.runtime.launch import INTERPRETED

TESTED = ((3, 6), (3, 9))  # first and last
STOCK = "TAPGATE_STOCK_INTERPRETER"  # set to 1 to leave the interpreter alone


def _type_key(dtype: Any) -> Hashable:
    return dtype.name, getattr(dtype, "const", False)


def _tensor_key(x: Any) -> Hashable:
    return x.type.name, getattr(x.dtype, "const", False)


def _remember_block_types() -> None:
    build, known = tl.block_type.__init__, {}

    def init(self: Any, element_ty: Any, shape: Any) -> None:
        key = (_type_key(element_ty), *[getattr(size, "value", size) for size in getattr(shape, "values", shape)])
        if key not in known:
            build(self, element_ty, shape)
            known[key] = dict(self.__dict__)
        self.__dict__.update(known[key])

    tl.block_type.__init__ = init


def _remember_tensor_shapes() -> None:
    build, known = tl.tensor.__init__, {}

    def init(self: Any, handle: Any, type: Any) -> None:
        if type.name not in known:
            build(self, None, type)
            known[type.name] = dict(self.__dict__)
        self.__dict__.update(known[type.name], handle=handle, type=type, dtype=type.scalar)

    tl.tensor.__init__ = init


def _remember_broadcasts() -> None:
    """Triton works out each pair of operand types once. After that, only the data is stretched, as it would do it."""
    semantic, known = interpreter.interpreter_semantic, {}
    broadcast, np_dtype = semantic.broadcast_impl_value, interpreter._get_np_dtype

    def stretched(x: Any, type: Any, shape: tuple[int, ...]) -> Any:
        if type is None:
            return x
        data = x.handle.data
        data = np.broadcast_to(data, shape) if x.type.is_block() else np.full(shape, data, np_dtype(x.handle.dtype))
        return tl.tensor(interpreter.TensorHandle(data, x.handle.dtype.scalar), type)

    def both(lhs: Any, rhs: Any) -> tuple[Any, Any]:
        key = (_tensor_key(lhs), _tensor_key(rhs))
        if key not in known:
            left, right = broadcast(lhs, rhs)
            types = (None if left is lhs else left.type, None if right is rhs else right.type)
            known[key] = (*types, tuple(int(size) for size in left.shape))
            return left, right
        left, right, shape = known[key]
        return stretched(lhs, left, shape), stretched(rhs, right, shape)

    semantic.broadcast_impl_value = both


def _remember_promotions() -> None:
    semantic, known = interpreter.interpreter_semantic, {}
    promote = semantic.computation_type_impl

    def promoted(a: Any, a_is_scalar: bool, b: Any, b_is_scalar: bool, div_or_mod: bool) -> Any:
        key = (a.name, a_is_scalar, b.name, b_is_scalar, div_or_mod)
        if key not in known:
            known[key] = promote(a, a_is_scalar, b, b_is_scalar, div_or_mod)
        return known[key]

    semantic.computation_type_impl = promoted


def _remembered(function: Callable[[Any], Any], key: Callable[[Any], Hashable]) -> Callable[[Any], Any]:
    known: dict[Hashable, Any] = {}

    def call(argument: Any) -> Any:
        name = key(argument)
        if name not in known:
            known[name] = function(argument)
        return known[name]

    return call


def _patch_language_once() -> None:
    """The interpreter rebinds all of `tl` at each call and restores it after, for a compile that never comes."""
    patch = interpreter._patch_lang

    def keep_patched(function: Any) -> Any:
        patch(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = _remembered(keep_patched, lambda function: function.__module__)


@functools.cache
def patch_interpreter() -> None:
    """Do so once, for the rest of the process. On a GPU there is nothing to patch."""
    version = tuple(int(part) for part in triton.__version__.split(".")[:2])
    if not INTERPRETED or not TESTED[0] <= version <= TESTED[1] or os.environ.get(STOCK) == "1":
        return
    _remember_block_types()
    _remember_tensor_shapes()
    _remember_promotions()
    _patch_language_once()
    interpreter._get_np_dtype = _remembered(interpreter._get_np_dtype, _type_key)
    _remember_broadcasts()
    # The overflow checks repeat each integer operation in 64 bits, and their result is read only in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
