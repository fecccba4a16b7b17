"""Checking that a tap set is whole, unaltered and of the right model."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tapgate.refsets.errors import TapSetError
from tapgate.refsets.store import manifest
from tapgate.refsets.store.containers import safetensors_names
from tapgate.refsets.store.manifest import Checksum, Manifest, read_manifest
from tapgate.refsets.store.writer import DATA_FILE

_LFS_POINTER = b"version https://git-lfs"


def verify_set(folder: Path, model: str | None = None) -> Manifest:
    """Check a set's manifest and every hash. `model` is the identity of the model that it must have been made from."""
    try:
        found = read_manifest(manifest_of(folder))
        if found.checksums is None:
            raise TapSetError(f"{folder} is no reference set: its manifest has no 'files' with their SHA-256")
        if model is not None and found.info.model is None:
            raise TapSetError(f"{folder} is no reference set: its manifest does not say which model it was made from")
        if any(entry.shards or entry.packing for entry in found.entries):
            raise TapSetError(f"{folder} is no reference set: it has steps with 'shards' or 'sequences'")
        check_model(found, folder, model)
        check_files(found, folder)
        _check_names(found, folder)
    except OSError as error:
        raise TapSetError(f"cannot read {error.filename or folder}: {error.strerror}") from None
    return found


def check_model(found: Manifest, folder: Path, model: str | None) -> None:
    """Refuse taps that declare another model than this one."""
    if model is not None and found.info.model not in (None, model):
        raise TapSetError(f"{folder} was made from another model: {found.info.model!r}, and this one is {model!r}")


def check_files(found: Manifest, folder: Path) -> None:
    """Hold each file, and the manifest itself, to the hashes that the manifest has."""
    checksums = found.checksums or {}
    for index, entry in enumerate(found.entries):
        for name in (*entry.files, *entry.shards):
            if found.checksums is not None and name not in checksums:
                raise TapSetError(f"{folder}: step {index} uses {name!r}, which has no SHA-256 in the manifest")
    paths = [locate(folder, name) for name in checksums]
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        list(pool.map(_check_file, paths, checksums.values()))
    if found.altered:
        raise TapSetError(f"{folder / manifest.NAME} was altered: it does not match its own digest")


def locate(folder: Path, name: str) -> Path:
    """The path of a file that a manifest names. A link may not lead out of the folder."""
    path = folder / name
    if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
        raise TapSetError(f"{folder} names a file outside its folder: {name!r} is a link that leads out of it")
    if not os.path.exists(path):
        raise TapSetError(f"{folder} is incomplete: {name!r} is missing")
    return path


def manifest_of(folder: Path) -> Path:
    """The manifest of a set that was finished."""
    if not folder.is_dir():
        raise TapSetError(f"{folder} is not a tap set: " + ("it is a file" if folder.exists() else "no such folder"))
    if (folder / manifest.NAME).is_file():
        return folder / manifest.NAME
    if any(DATA_FILE.fullmatch(name) for name in os.listdir(folder)):
        raise TapSetError(f"{folder} is unfinished: it has taps but no {manifest.NAME}")
    raise TapSetError(f"{folder} is not a tap set: it has no {manifest.NAME}")


def _check_file(path: Path, expected: Checksum) -> None:
    if not path.is_file():
        raise TapSetError(f"{path} is not a regular file")
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size != expected.bytes and file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise TapSetError(f"{path} is a Git LFS pointer: run `git lfs pull`")
        if size < expected.bytes:
            raise TapSetError(f"{path} is truncated: {size} of {expected.bytes} bytes")
        if size > expected.bytes:
            raise TapSetError(f"{path} was altered: {size} bytes, and the manifest says {expected.bytes}")
        if hashlib.file_digest(file, "sha256").hexdigest() != expected.sha256:
            raise TapSetError(f"{path} was altered: its SHA-256 is not the manifest's")


def _check_names(found: Manifest, folder: Path) -> None:
    stored: set[tuple[int, str]] = set()
    for index, entry in enumerate(found.entries):
        for file in entry.files:
            for name in safetensors_names(folder / file):
                if (index, name) in stored or name in entry.same:
                    raise TapSetError(f"{folder}: step {index} has two taps named {name!r}")
                stored.add((index, name))
        for name, place in entry.same.items():
            if place not in stored:
                raise TapSetError(f"{folder}: {name!r} of step {index} is said to be {place}, which is not stored")
    if not stored:
        raise TapSetError(f"{folder} holds no taps")
