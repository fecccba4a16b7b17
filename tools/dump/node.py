"""A node of llama.cpp's graph, while its evaluation callback runs."""

import ctypes
import re
from ctypes import c_char, c_int, c_int32, c_int64, c_size_t, c_void_p

import numpy as np

from tapgate.model.errors import BadInput
from tapgate.tools.dump.library import load_library

_DTYPES: dict[int, type] = {0: np.float32, 26: np.int32}
_LAYERED = re.compile(r"(.+)-(\d+)")


class _Tensor(ctypes.Structure):
    """`ggml_tensor`, as far as its name."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("op_params", c_int32 * 16),
        ("flags", c_int32),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
        ("name", c_char * 64),
    )


class Node:
    """`Kcur-3` has the stem `Kcur` and the layer 3."""

    def __init__(self, address: int) -> None:
        self._address = address
        self._tensor = _Tensor.from_address(address)
        self.name: str = self._tensor.name.decode(errors="replace")
        layered = _LAYERED.fullmatch(self.name)
        self.stem: str = layered[1] if layered else self.name
        self.layer: int | None = int(layered[2]) if layered else None

    @property
    def op(self) -> str:
        return str(load_library().ggml.ggml_op_name(self._tensor.op).decode())

    @property
    def operand(self) -> str:
        """The name of the first operand. One copied between backends has its name inside a longer one."""
        return Node(self._tensor.src[0]).name if self._tensor.src[0] else ""

    @property
    def viewed(self) -> "Node | None":
        """The node whose memory this one is a view of."""
        return Node(self._tensor.view_src) if self._tensor.view_src else None

    def read(self) -> np.ndarray:
        """The values, outermost axis first."""
        shape, strides = tuple(self._tensor.ne)[::-1], tuple(self._tensor.nb)[::-1]
        if 0 in shape:
            return np.empty(shape, self._dtype)
        size = self._dtype.itemsize
        span = self.read_flat(0, 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) // size)
        return np.ascontiguousarray(np.lib.stride_tricks.as_strided(span, shape, strides))

    def read_flat(self, first: int, count: int) -> np.ndarray:
        """Consecutive values as they lie in memory, on whichever backend holds them."""
        values = np.empty(count, self._dtype)
        get = load_library().ggml.ggml_backend_tensor_get
        get(self._address, values.ctypes.data, first * values.itemsize, values.nbytes)
        return values

    @property
    def _dtype(self) -> np.dtype:
        if self._tensor.type not in _DTYPES:
            raise BadInput(f"llama.cpp's node {self.name} has ggml type {self._tensor.type}, not F32 or I32")
        return np.dtype(_DTYPES[self._tensor.type])
