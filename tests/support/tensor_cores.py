"""A tensor core's sums of float16 products, for Triton's interpreter, whose own sums round to nearest.

A block of exact products and the running sum are aligned to their largest exponent. Each is cut off a few bits below
float32's last place, and their total is cut off at that place. Every cut is toward zero, so the error is a bias.
"""

from contextlib import contextmanager
from unittest import mock

import numpy as np
from triton.runtime import interpreter

from tapgate.kernels.runtime.launch import intercept

CORES = {"wide": (16, 2), "narrow": (8, 1)}  # products in a block, and bits that are kept below the last place
_NOTHING = -200  # the exponent of zero


def _exponent(x):
    return np.where(x == 0, _NOTHING, np.frexp(x)[1] - 1)


def _cut(x, place):
    return np.ldexp(np.trunc(np.ldexp(x, -place)), place)


def truncating_dot(a, b, total, block, extra_bits):
    a, b, total = a.astype(np.float64)[:, :, None], b.astype(np.float64)[None], total.astype(np.float64)
    for start in range(0, a.shape[1], block):
        left, right = a[:, start : start + block], b[:, start : start + block]
        top = np.maximum((_exponent(left) + _exponent(right)).max(1), _exponent(total))
        place = top - 23 - extra_bits
        total = _cut(left * right, place[:, None]).sum(1) + _cut(total, place)
        total = _cut(total, _exponent(total) - 23)
    return total.astype(np.float32)


@contextmanager
def tensor_cores(core, prefix):
    """In the kernels whose names start with `prefix`."""

    def dot(builder, a, b, total, *options):
        return interpreter.TensorHandle(truncating_dot(a.data, b.data, total.data, *CORES[core]), total.dtype.scalar)

    def handler(call, proceed):
        if not call.name.startswith(prefix):
            return proceed(call)
        with mock.patch.object(interpreter.InterpreterBuilder, "create_dot", dot):
            return proceed(call)

    with intercept(handler):
        yield
