"""A tap source on disk."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from tapgate.refsets.errors import TapSetError
from tapgate.refsets.source import no_such_tap
from tapgate.refsets.store.containers import Arrays, open_arrays
from tapgate.refsets.store.manifest import Manifest
from tapgate.refsets.store.verify import locate, verify_set

if TYPE_CHECKING:
    import torch


class StoredTaps:
    """Taps in files. Each is read when it is asked for, as a CPU tensor."""

    def __init__(self, path: Path, manifest: Manifest, arrays: list[Arrays]) -> None:
        self.path = path
        self.info = manifest.info
        self.steps = manifest.steps
        self.identity = manifest.identity if manifest.checksums else None  # by content; None without hashes
        self.notices: list[str] = []  # what the files hold, or lack, that will not be judged
        self._arrays = arrays

    def names(self, step: int) -> Collection[str]:
        return self._arrays[step].keys()

    def read(self, step: int, name: str) -> torch.Tensor:
        if name not in self._arrays[step]:
            raise no_such_tap(step, name)
        return self._arrays[step][name]()


def open_set(folder: Path, model: str | None = None) -> StoredTaps:
    """Verify a reference set and open it. `model` is the identity of the model that it must have been made from."""
    manifest = verify_set(folder, model)
    return StoredTaps(folder, manifest, open_steps(folder, manifest))


def open_steps(folder: Path, manifest: Manifest) -> list[Arrays]:
    """Each step's arrays, from all of its files."""
    steps: list[Arrays] = []
    for index, entry in enumerate(manifest.entries):
        arrays: Arrays = {}
        steps.append(arrays)
        for file in entry.files:
            more = open_arrays(locate(folder, file))
            if twice := sorted(arrays.keys() & more.keys()):
                raise TapSetError(f"{folder}: step {index} has two taps named {twice[0]!r}")
            arrays.update(more)
        for name, (step, other) in entry.same.items():
            if other not in steps[step]:
                raise TapSetError(
                    f"{folder}: {name!r} of step {index} is said to be {step, other}, which is not stored"
                )
            arrays[name] = steps[step][other]
    return steps
