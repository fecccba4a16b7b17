"""A tensor of llama.cpp's graph. It can be read only while the shim waits at the node that it came with."""

import re
from collections.abc import Sequence

import numpy as np

from tapgate.model.errors import BadInput
from tapgate.tools.dump.llama.shim import Command, Shim

_DTYPES = {"f32": np.dtype(np.float32), "i32": np.dtype(np.int32)}
_COPY = re.compile(r"[^#]+#(.+)#\d+")  # of a tensor that another backend holds
_NAMES = (
    re.compile(r"(?P<stem>.+)-(?P<layer>\d+)"),
    re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<stem>.+)\.weight"),
    re.compile(r"(?P<stem>cache_\w)_l(?P<layer>\d+)"),
)
_FIELDS = 7  # that describe one tensor


def _stem_and_layer(name: str) -> tuple[str, int | None]:
    name = copy[1] if (copy := _COPY.fullmatch(name)) else name
    for pattern in _NAMES:
        if found := pattern.fullmatch(name):
            return found["stem"], int(found["layer"]) if found["layer"] else None
    return name, None


class GgmlTensor:
    """`Kcur-3`, `blk.3.attn_k.weight` and `cache_s_l3` are in layer 3, with the stems Kcur, attn_k and cache_s."""

    def __init__(self, shim: Shim, fields: Sequence[str]) -> None:
        self._shim = shim
        self.name, self.op, self._address, self._type, self._offset, self._shape, self._strides = fields
        self.stem, self.layer = _stem_and_layer(self.name)

    @property
    def offset(self) -> int:
        """How many values into the viewed tensor this one starts."""
        return int(self._offset) // self._dtype.itemsize

    def read(self) -> np.ndarray:
        """The values, outermost axis first."""
        shape, strides = ([int(number) for number in text.split()] for text in (self._shape, self._strides))
        if 0 in shape:
            return np.empty(shape, self._dtype)
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) // self._dtype.itemsize
        return np.ascontiguousarray(np.lib.stride_tricks.as_strided(self.read_first(last + 1), shape, strides))

    def read_first(self, count: int) -> np.ndarray:
        """The first values as they lie in memory, on whichever backend holds them."""
        self._shim.send(Command.READ, int(self._address), count * self._dtype.itemsize)
        return self._shim.receive(count, self._dtype)

    @property
    def _dtype(self) -> np.dtype:
        if self._type not in _DTYPES:
            raise BadInput(f"llama.cpp's node {self.name} has the type {self._type}, not f32 or i32")
        return _DTYPES[self._type]


class GgmlNode(GgmlTensor):
    """A tensor that has just been computed, with its first two operands and the tensor that it is a view of.

    One of those that it lacks has an empty name and op.
    """

    def __init__(self, shim: Shim, fields: Sequence[str]) -> None:
        own, *related = (fields[start : start + _FIELDS] for start in range(0, len(fields), _FIELDS))
        super().__init__(shim, own)
        self.first, self.second, self.viewed = (GgmlTensor(shim, part) for part in related)
