"""Files of named arrays: safetensors, `.npz`, `.pt`, and a folder of `.npy`. An array is read when it is asked for."""

from __future__ import annotations

import math
import os
import pickle
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors import safe_open

from tapgate.refsets import limits
from tapgate.refsets.errors import TapSetError

if TYPE_CHECKING:
    from torch import Tensor

Reader = Callable[[], "Tensor"]
Arrays = dict[str, Reader]

_ENCRYPTED = 1  # a zip entry's flag
_OLD_TORCH_SAVE = b"\x80\x02\x8a\x0a"


def open_arrays(path: Path) -> Arrays:
    """A reader for each array in the file or folder. A file's kind is told from its content, not its name."""
    with _reading(path):
        arrays = _open_folder(path) if path.is_dir() else _open_file(path)
    _check_count(path, len(arrays))
    return {name: partial(_read, path, name, load) for name, load in arrays.items()}


def npy_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("*.npy") if not file.name.startswith("._"))


def safetensors_names(path: Path) -> list[str]:
    """The arrays of a safetensors file, without importing torch."""
    with _reading(path), _in_utf8(path) as name, safe_open(name, "numpy") as opened:
        return list(opened.keys())


def load_pt(path: Path) -> Any:
    """What `torch.save` wrote, with tensors mapped from the file. Only tensors and plain data load, so no code runs."""
    import torch

    with _reading(path):
        for entry in _zip_entries(path):
            if entry.compress_type != zipfile.ZIP_STORED:
                raise TapSetError(f"{path} was compressed after torch.save wrote it: give the file as it was written")
            if entry.filename.endswith(".pkl") and entry.file_size > limits.PICKLE_BYTES:
                raise TapSetError(f"{path} holds over {limits.PICKLE_BYTES >> 20} MiB that is no tensor's, the limit")
        try:
            with _in_utf8(path) as name:
                return torch.load(name, "cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError:
            raise TapSetError(
                f"{path} is damaged, or holds objects that could run code when loaded: "
                "save only tensors, in dicts, lists and tuples"
            ) from None


def tensors_in(path: Path, saved: Any) -> Arrays:
    """The tensors of a loaded `.pt` file. Keys and indices are joined by dots, as in `layers.0.output.1`."""
    return {name: partial(_read, path, name, load) for name, load in _flattened(path, saved).items()}


def token_ids(ids: Tensor, what: str) -> list[int]:
    """One sequence of whole numbers, such as tokens or positions."""
    if ids.numel() > limits.ROWS:
        raise TapSetError(f"{what} has {ids.numel():,} rows, and the limit is {limits.ROWS:,}")
    if ids.is_floating_point() and (ids.element_size() < 4 or not bool((ids.isfinite() & (ids == ids.round())).all())):
        raise TapSetError(f"{what} holds {ids.dtype} values that are not exact token ids: save integers")
    return [int(token) for token in ids.flatten().tolist()]


@contextmanager
def _reading(path: Path, name: str | None = None) -> Iterator[None]:
    """Name the file in whatever a library raises. Between them, the parsers raise nearly every kind of exception."""
    what = str(path) if name is None else f"{name!r} in {path}"
    try:
        yield
    except TapSetError:
        raise
    except OSError as error:
        raise TapSetError(f"cannot read {what}: {error.strerror or error}") from None
    except MemoryError:
        raise TapSetError(f"{what} is damaged, or too large for this machine's memory") from None
    except Exception as error:
        raise TapSetError(f"{what} is truncated or damaged: {error}") from None


@contextmanager
def _in_utf8(path: Path) -> Iterator[str]:
    """A name for the file that safetensors and torch can take: they refuse one that is not UTF-8, such as Latin-1."""
    with open(path, "rb") as file:
        yield str(path) if str(path).isprintable() else f"/dev/fd/{file.fileno()}"


def _check_count(path: Path, arrays: int) -> None:
    if arrays > limits.ARRAYS:
        raise TapSetError(f"{path} holds more than {limits.ARRAYS:,} items, the limit for one file")


def _open_folder(path: Path) -> dict[str, Callable[[], Any]]:
    if not (files := npy_files(path)):
        raise TapSetError(f"{path} holds no taps: it has no manifest.json, no .npy files and no engine's dump")
    return {file.stem: partial(_load_npy, file) for file in files}


def _load_npy(path: Path) -> np.ndarray:
    with _reading(path):
        return np.array(np.lib.format.open_memmap(path, "r"))  # mapping holds the header's shape to the file's size


def _open_file(path: Path) -> dict[str, Callable[[], Any]]:
    if os.path.exists(path) and not path.is_file():
        raise TapSetError(f"{path} is not a regular file")
    with open(path, "rb") as file:
        start = file.read(9)
    if start[8:] == b"{":
        with _in_utf8(path) as name:
            opened = safe_open(name, "pt")
        return {key: partial(opened.get_tensor, key) for key in opened.keys()}  # noqa: SIM118
    if start.startswith(b"PK"):
        entries = _zip_entries(path)
        if any(entry.filename.endswith("/data.pkl") for entry in entries):
            return _flattened(path, load_pt(path))
        npz = _Npz(path)
        return {entry.filename.removesuffix(".npy"): partial(npz.load, entry) for entry in entries}
    if start.startswith(b"\x93NUMPY"):
        raise TapSetError(f"{path} is one array: give the folder that holds it and tokens.npy")
    if start.startswith(_OLD_TORCH_SAVE):
        raise TapSetError(f"{path} is in the format of torch.save before 1.6: save it again with torch's defaults")
    raise TapSetError(f"{path} is not a safetensors file, an .npz, a .pt file or a folder of .npy files")


def _zip_entries(path: Path) -> list[zipfile.ZipInfo]:
    with zipfile.ZipFile(path) as archive:
        entries = [entry for entry in archive.infolist() if not entry.is_dir()]
    for entry in entries:
        if entry.flag_bits & _ENCRYPTED:
            raise TapSetError(f"{path} is encrypted: unpack it, and give the folder of .npy files")
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            method = zipfile.compressor_names.get(entry.compress_type, f"method {entry.compress_type}")  # type: ignore[attr-defined]
            raise TapSetError(f"{path} is compressed with {method}: unpack it, and give the folder of .npy files")
        if entry.file_size > max(limits.UNPACKED_BYTES, limits.UNPACKED_RATIO * entry.compress_size):
            raise TapSetError(
                f"{entry.filename!r} in {path} would unpack from {entry.compress_size:,} bytes to {entry.file_size:,}, "
                "which is past the limit: save it uncompressed"
            )
    return entries


@dataclass(frozen=True, eq=False)
class _Npz:
    """Only a few archives are open at a time, since a run may have more steps than a process has descriptors."""

    path: Path

    def load(self, entry: zipfile.ZipInfo) -> np.ndarray:
        with _archive(self).open(entry) as file:
            return np.lib.format.read_array(file)


@lru_cache(maxsize=16)
def _archive(npz: _Npz) -> zipfile.ZipFile:
    return zipfile.ZipFile(npz.path)


def _flattened(path: Path, saved: Any) -> dict[str, Callable[[], Any]]:
    import torch

    if isinstance(saved, torch.Tensor):
        raise TapSetError(f"{path} is one tensor: save a dict of names and tensors")
    found: dict[str, Callable[[], Any]] = {}
    pending: list[tuple[tuple[str, ...], Any]] = [((), saved)]
    seen = 0
    while pending:
        keys, value = pending.pop()
        if isinstance(value, dict | list | tuple) and len(keys) == limits.NESTING:
            raise TapSetError(f"{path} is nested more than {limits.NESTING} deep, the limit")
        if isinstance(value, torch.Tensor) or _is_ids(value):
            if (name := ".".join(keys)) in found:
                raise TapSetError(f"{path} has two tensors named {name!r}")
            found[name] = partial(torch.as_tensor, value)
        elif isinstance(value, dict | list | tuple):
            _check_count(path, seen := seen + len(value))
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += reversed([((*keys, str(key)), item) for key, item in items if isinstance(key, str | int)])
    return found


def _is_ids(value: Any) -> bool:
    """A plain list of integers counts as an array, since tokens are often saved as one."""
    return isinstance(value, list | tuple) and bool(value) and type(value[0]) is int and type(value[-1]) is int


def _read(path: Path, name: str, load: Callable[[], Any]) -> Tensor:
    """Floats keep their type, which says how they were rounded. Integers become a type that torch computes with."""
    import torch

    with _reading(path, name):
        array, what = load(), f"{name!r} in {path}"
        tensor = _from_numpy(array, what) if isinstance(array, np.ndarray) else array.detach()
        if tensor.is_complex() or tensor.is_quantized or tensor.dtype == torch.bool:
            raise TapSetError(f"{what} holds {tensor.dtype}, not real numbers")
        if tensor.layout != torch.strided or tensor.is_meta:
            raise TapSetError(f"{what} is a sparse or meta tensor: save a dense one")
        if math.prod(tensor.shape) * tensor.element_size() > limits.ARRAY_BYTES:
            raise TapSetError(f"{what} is larger than {limits.ARRAY_BYTES >> 30} GiB, the limit for one array")
        return tensor if tensor.is_floating_point() or tensor.dtype == torch.int32 else tensor.long()


def _from_numpy(array: np.ndarray, what: str) -> Tensor:
    import torch

    if array.dtype == np.dtype("V2"):  # how numpy saves the bfloat16 of ml_dtypes and JAX
        return torch.from_numpy(np.ascontiguousarray(array).view(np.int16)).view(torch.bfloat16)
    if array.dtype.kind not in "fiu":
        raise TapSetError(f"{what} holds {array.dtype}, not real numbers")
    native = np.dtype(np.float64) if array.dtype.itemsize > 8 else array.dtype.newbyteorder("=")
    return torch.from_numpy(np.ascontiguousarray(array, native))
