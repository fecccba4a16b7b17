"""Files of named arrays: safetensors, `.npz`, and a folder of `.npy`. Arrays are read when they are asked for."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from safetensors import SafetensorError, safe_open

from tapgate.refsets.errors import TapSetError

if TYPE_CHECKING:
    import torch

Arrays = dict[str, Callable[[], "torch.Tensor"]]

_UNREADABLE = (OSError, ValueError, EOFError, SafetensorError, zipfile.BadZipFile, zlib.error)


def npy_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.glob("*.npy") if not file.name.startswith("._"))


def open_arrays(path: Path) -> Arrays:
    """A reader for each array in the file or folder. A file's kind is told from its content, not its name."""
    try:
        if path.is_dir():
            files = npy_files(path)
            if not files:
                raise TapSetError(f"{path} holds no taps: it has neither a manifest.json nor .npy files")
            return {file.stem: partial(_from_numpy, file, file.stem, partial(np.load, file)) for file in files}
        with open(path, "rb") as file:
            start = file.read(9)
        if start[8:] == b"{":
            opened = safe_open(path, "pt")
            return {name: partial(_from_safetensors, path, name, opened.get_tensor) for name in opened.keys()}  # noqa: SIM118
        if start.startswith(b"PK"):
            archive = np.load(path)  # closes when its last reader goes
            if any(name.endswith("/data.pkl") for name in archive.files):
                raise TapSetError(f"{path} was written by torch.save: use safetensors.torch.save_file")
            return {name: partial(_from_numpy, path, name, partial(archive.get, name)) for name in archive.files}
    except OSError as error:
        raise TapSetError(f"cannot read {path}: {error.strerror or error}") from None
    except _UNREADABLE as error:
        raise TapSetError(f"{path} is truncated or damaged: {error}") from None
    if start.startswith(b"\x93NUMPY"):
        raise TapSetError(f"{path} is one array: give the folder that holds it and tokens.npy")
    raise TapSetError(f"{path} is not a safetensors file, an .npz or a folder of .npy files")


def _from_safetensors(path: Path, name: str, load: Callable[[str], torch.Tensor]) -> torch.Tensor:
    try:
        return _usable(path, name, load(name))
    except (*_UNREADABLE, RuntimeError) as error:
        raise TapSetError(f"cannot read {name!r} from {path}: {error}") from None


def _from_numpy(path: Path, name: str, load: Callable[[], np.ndarray]) -> torch.Tensor:
    import torch

    try:
        array = load()
    except _UNREADABLE as error:
        raise TapSetError(f"cannot read {name!r} from {path}: {error}") from None
    if not isinstance(array, np.ndarray):
        raise TapSetError(f"{name!r} in {path} is not an array")
    if array.dtype == np.dtype("V2"):  # how numpy saves the bfloat16 of ml_dtypes and JAX
        return torch.from_numpy(np.ascontiguousarray(array).view(np.int16)).view(torch.bfloat16)
    if array.dtype.kind not in "fiu":
        raise TapSetError(f"{name!r} in {path} holds {array.dtype}, not real numbers")
    native = np.dtype(np.float64) if array.dtype.itemsize > 8 else array.dtype.newbyteorder("=")
    return _usable(path, name, torch.from_numpy(np.ascontiguousarray(array, native)))


def _usable(path: Path, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Widen, without loss, the types that torch can hold but hardly compute with."""
    import torch

    if tensor.is_complex() or tensor.dtype == torch.bool:
        raise TapSetError(f"{name!r} in {path} holds {tensor.dtype}, not real numbers")
    if tensor.is_floating_point():
        return tensor.float() if tensor.element_size() == 1 else tensor
    return tensor if tensor.dtype == torch.int32 else tensor.long()
