"""Read one GGUF file's header, quickly and in bounded memory, whatever counts it claims."""

import math
import mmap
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from tapgate.model.errors import BadInput
from tapgate.model.files.gguf.types import TYPES, row_bytes, type_name
from tapgate.model.files.limits import MAX_ARRAY_ITEMS, MAX_ENTRIES, MAX_HEADER_BYTES, MAX_NAME_BYTES
from tapgate.model.files.mapping import map_file
from tapgate.model.messages import not_a_download, shown

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_length_at = struct.Struct("<Q").unpack_from


@dataclass(frozen=True)
class _Array:
    """An array that has been stepped over, not decoded."""

    data: mmap.mmap
    start: int
    kind: int
    count: int

    def decode(self) -> list[Any]:
        if self.kind != _STRING:
            return list(struct.unpack_from(f"<{self.count}{_SCALARS[self.kind]}", self.data, self.start))
        items, end = [], self.start
        for _ in range(self.count):
            start = end + 8
            end = start + _length_at(self.data, end)[0]
            items.append(self.data[start:end].decode(errors="replace"))
        return items


class Metadata(Mapping[str, Any]):
    """The header's keys. An array is decoded to a list each time it is asked for."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        return value.decode() if isinstance(value, _Array) else value

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def length(self, key: str) -> int | None:
        """An array's length, without decoding it. None if the key is absent or is not an array."""
        value = self._values.get(key)
        return value.count if isinstance(value, _Array) else None


@dataclass(frozen=True)
class Entry:
    """A tensor as the file lists it. `shape` is rows first, and `offset` counts from the start of `data`."""

    name: str
    type: str
    shape: tuple[int, ...]
    data: mmap.mmap
    offset: int

    @property
    def nbytes(self) -> int:
        """0 for a type that we cannot read."""
        return math.prod(self.shape[:-1]) * row_bytes(self.type, self.shape[-1]) if self.type in TYPES else 0


@dataclass(frozen=True)
class Header:
    """The keys and tensors of a file, or of all the shards of one. `paths` starts with the first shard."""

    paths: tuple[Path, ...]
    metadata: Metadata
    entries: dict[str, Entry]
    nbytes: int
    header_bytes: int


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.at, self.items = data, 0, 0

    def skip(self, nbytes: int) -> int:
        start = self.at
        self.at += nbytes
        if self.at > MAX_HEADER_BYTES:
            raise BadInput(
                f"corrupt header: a field at byte {start:,} claims {nbytes:,} bytes, "
                f"and the limit for a header is {MAX_HEADER_BYTES:,}"
            )
        if self.at > len(self.data):
            raise BadInput(f"truncated: the file ends at byte {len(self.data):,}, inside its header; download it again")
        return start

    def number(self, code: str) -> Any:
        return struct.unpack_from("<" + code, self.data, self.skip(struct.calcsize("<" + code)))[0]

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        count: int = self.number(code)
        if count > limit:
            raise BadInput(f"corrupt header: it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def string(self, limit: int = MAX_HEADER_BYTES) -> str:
        start = self.skip(self.count("bytes in a string", limit))
        return self.data[start : self.at].decode(errors="replace")

    def value(self, key: str) -> Any:
        kind = self.number("I")
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.number(_scalar(kind, key))
        kind = self.number("I")
        count = self.count(f"items in {shown(key)}", MAX_ARRAY_ITEMS - self.items)
        self.items += count
        array = _Array(self.data, self.at, kind, count)
        if kind == _STRING:
            self._skip_strings(count)
        else:
            self.skip(count * struct.calcsize("<" + _scalar(kind, key)))
        return array

    def _skip_strings(self, count: int) -> None:
        data, end = self.data, self.at
        try:
            for _ in range(count):
                end += 8 + _length_at(data, end)[0]
        except (struct.error, OverflowError):  # ran off the end, which skip() reports
            end += 8
        self.skip(end - self.at)


def _scalar(kind: int, key: str) -> str:
    if kind not in _SCALARS:
        raise BadInput(f"corrupt header: {shown(key)} has value type {kind}")
    return _SCALARS[kind]


def _not_gguf(start: bytes) -> str:
    if start[8:9] == b"{":
        return "a safetensors file, not GGUF: to open a checkpoint, give its folder"
    return not_a_download(start) or f"not a GGUF file: it starts with {start[:4]!r}"


def _check_extents(entries: dict[str, Entry], size: int) -> None:
    ordered = sorted(entries.values(), key=lambda entry: entry.offset)
    for entry, following in pairwise(ordered):
        if entry.offset + entry.nbytes > following.offset:
            raise BadInput(
                f"corrupt header: {shown(entry.name)}, a {entry.type} tensor of shape {list(entry.shape)}, "
                f"overlaps {shown(following.name)}"
            )
    needed = ordered[-1].offset + ordered[-1].nbytes if ordered else 0
    if needed > size:
        raise BadInput(f"truncated: the file has {size:,} bytes and its header needs {needed:,}; download it again")


def _entries(cursor: _Cursor, count: int, alignment: Any) -> dict[str, Entry]:
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise BadInput(f"corrupt header: general.alignment is {shown(alignment)}, not a power of two")
    listed = []
    for _ in range(count):
        name = cursor.string(MAX_NAME_BYTES)
        dims = [cursor.number("Q") for _ in range(cursor.count(f"dimensions in {shown(name)}", 4, "I"))]
        listed.append((name, type_name(cursor.number("I")), tuple(reversed(dims)) or (1,), cursor.number("Q")))
    start = cursor.at + -cursor.at % alignment
    entries: dict[str, Entry] = {}
    for name, kind, shape, offset in listed:
        if name in entries:
            raise BadInput(f"corrupt header: tensor {shown(name)} is listed twice")
        if offset % alignment:
            raise BadInput(f"corrupt header: tensor {shown(name)} is not aligned to {alignment} bytes")
        if kind in TYPES and shape[-1] % TYPES[kind].weights:
            raise BadInput(
                f"{shown(name)} has rows of {shape[-1]:,} weights, and a {kind} block holds {TYPES[kind].weights}"
            )
        entries[name] = Entry(name, kind, shape, cursor.data, start + offset)
    _check_extents(entries, len(cursor.data))
    return entries


def read_header(path: Path) -> Header:
    """Parse one file. Errors give the cause and leave naming the file to the caller."""
    data = map_file(path)
    if data[:4] != b"GGUF":
        raise BadInput(_not_gguf(data[:256]))
    cursor = _Cursor(data)
    cursor.skip(4)
    version = cursor.number("I")
    if version in (2 << 24, 3 << 24):
        raise BadInput("a big-endian GGUF file; only little-endian files are read")
    if version not in (2, 3):
        raise BadInput(f"GGUF version {version} is not supported; versions 2 and 3 are")
    tensors, keys = cursor.count("tensors", MAX_ENTRIES), cursor.count("metadata keys", MAX_ENTRIES)
    values: dict[str, Any] = {}
    for _ in range(keys):
        key = cursor.string(MAX_NAME_BYTES)
        if key in values:
            raise BadInput(f"corrupt header: key '{shown(key)}' is listed twice")
        values[key] = cursor.value(key)
    metadata = Metadata(values)
    entries = _entries(cursor, tensors, metadata.get("general.alignment", 32))
    return Header((path,), metadata, entries, len(data), cursor.at)
