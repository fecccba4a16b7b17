"""Read a safetensors file's header. The safetensors package needs torch for BF16 and FP8, and `check` has none."""

import math
import mmap
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from tapgate.model.errors import BadInput
from tapgate.model.files.hf.jsonfile import parse_object
from tapgate.model.files.limits import MAX_JSON_BYTES
from tapgate.model.files.mapping import map_file
from tapgate.model.messages import naming, not_a_download, shown

_ITEM_BYTES = {
    **dict.fromkeys(("F64", "I64", "U64"), 8),
    **dict.fromkeys(("F32", "I32", "U32"), 4),
    **dict.fromkeys(("F16", "BF16", "I16", "U16"), 2),
    **dict.fromkeys(("F8_E4M3", "F8_E5M2", "F8_E8M0", "I8", "U8", "BOOL"), 1),
}
_MAX_AXES = 8


@dataclass(frozen=True, slots=True)
class ListedTensor:
    """A tensor as a file lists it."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    data: mmap.mmap
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * _ITEM_BYTES[self.dtype]

    def bits(self) -> np.ndarray:
        """A read-only view of the elements as integers of their width, since numpy lacks BF16 and FP8."""
        return np.frombuffer(self.data, f"<i{_ITEM_BYTES[self.dtype]}", self.size, self.offset).reshape(self.shape)


def read_entries(path: Path, spent: int = 0) -> tuple[list[ListedTensor], int]:
    """A file's tensors, and the size of its header. The other shards' headers have taken `spent` bytes."""
    data = map_file(path)
    length = int.from_bytes(data[:8], "little")
    if data[8:9] != b"{":
        raise BadInput(not_a_download(data[:256]) or "not a safetensors file")
    if spent + length > MAX_JSON_BYTES:
        raise BadInput(f"its header claims {length:,} bytes, and the limit for all shards is {MAX_JSON_BYTES:,}")
    if 8 + length > len(data):
        raise BadInput(f"truncated: the file ends at byte {len(data):,}, inside its header; download it again")
    with naming("corrupt header"):
        listed = parse_object(data[8 : 8 + length])
        listed.pop("__metadata__", None)
        entries = [_entry(name, fields, data, 8 + length) for name, fields in listed.items()]
        for entry, following in pairwise(sorted(entries, key=lambda entry: (entry.offset, entry.nbytes))):
            if entry.offset + entry.nbytes > following.offset:
                raise BadInput(f"{shown(entry.name)} overlaps {shown(following.name)}")
    if (needed := max((entry.offset + entry.nbytes for entry in entries), default=0)) > len(data):
        raise BadInput(
            f"truncated: the file has {len(data):,} bytes and its header needs {needed:,}; download it again"
        )
    return entries, length


def _are_sizes(value: Any) -> bool:
    return type(value) is list and len(value) <= _MAX_AXES and all(type(n) is int and 0 <= n < 1 << 48 for n in value)


def _entry(name: str, fields: Any, data: mmap.mmap, start: int) -> ListedTensor:
    match fields:
        case {"dtype": str(dtype), "shape": shape, "data_offsets": [begin, end]} if _are_sizes(shape):
            if dtype not in _ITEM_BYTES:
                raise BadInput(f"{shown(name)} has type {shown(dtype)}, which is not supported")
            if _are_sizes([begin, end]) and end - begin == math.prod(shape) * _ITEM_BYTES[dtype]:
                return ListedTensor(name, dtype, tuple(shape), data, start + begin)
    raise BadInput(f"the type, shape and offsets of {shown(name)} are missing or contradict each other")
