"""Writing a tap set as the taps arrive, in bounded memory."""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy

from tapgate.refsets.errors import TapSetError
from tapgate.refsets.source import STATES, WINDOWS, Info
from tapgate.refsets.steps import Step, check_order
from tapgate.refsets.store import manifest
from tapgate.refsets.store.manifest import Checksum, Manifest
from tapgate.refsets.store.stored_steps import StoredStep

if TYPE_CHECKING:
    from torch import Tensor

FILE_BYTES = 128 << 20  # a step's taps go to a new file once this much is held
DATA_FILE = re.compile(r"step-\d+-[0-9a-f]{12}\.safetensors")  # named by content, so two sets can share a folder

# A step's incoming state is, as a rule, the one that the step before it left. Equal states are stored once.
_STATES = tuple(f"{stem}-" for stem in (*STATES, *WINDOWS))


class SetWriter:
    """Fills an empty folder. The manifest goes last, so a folder without one is an unfinished set."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._entries: list[StoredStep] = []
        self._checksums: dict[str, Checksum] = {}
        self._held: dict[str, np.ndarray | Tensor] = {}
        self._held_bytes = 0
        self._names: set[str] = set()
        self._states: dict[tuple[object, ...], tuple[int, str]] = {}

    def begin(self, step: Step) -> None:
        """Start the next step."""
        self._flush()
        self._entries.append(StoredStep(step))
        self._names.clear()

    def put(self, name: str, tap: np.ndarray | Tensor) -> None:
        """Add a tap to the current step, in its own type. The array must not change afterwards."""
        index = len(self._entries) - 1
        if name in self._names:
            raise TapSetError(f"step {index} has two taps named {name}")
        self._names.add(name)
        tap = np.ascontiguousarray(tap) if isinstance(tap, np.ndarray) else tap.detach().cpu().contiguous()
        if name.startswith(_STATES):
            content = (tap.shape, tap.dtype, hashlib.sha256(_bytes_of(tap)).digest())
            place = self._states.setdefault(content, (index, name))
            if place != (index, name):
                self._entries[-1].same[name] = place
                return
        self._held[name] = tap
        self._held_bytes += tap.nbytes
        if self._held_bytes >= FILE_BYTES:
            self._flush()

    def finish(self, info: Info) -> Manifest:
        """Write what is still held, and then the manifest."""
        self._flush()
        written = Manifest(info, self._entries, self._checksums)
        check_order(written.steps)
        self._write(manifest.NAME, written.to_json().encode())
        return written

    def _flush(self) -> None:
        if not self._held:
            return
        content = _serialized(self._held)
        self._held, self._held_bytes = {}, 0
        checksum = Checksum(len(content), hashlib.sha256(content).hexdigest())
        name = f"step-{len(self._entries) - 1:04}-{checksum.sha256[:12]}.safetensors"
        self._write(name, content)
        self._entries[-1].files.append(name)
        self._checksums[name] = checksum

    def _write(self, name: str, content: bytes) -> None:
        try:
            with open(self.folder / name, "xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise TapSetError(f"cannot write {self.folder / name}: {error.strerror}") from None


def _bytes_of(tap: np.ndarray | Tensor) -> memoryview:
    if isinstance(tap, np.ndarray):
        return tap.data
    import torch

    return tap.flatten().view(torch.uint8).numpy().data


def _serialized(taps: dict[str, np.ndarray | Tensor]) -> bytes:
    """Tensors go through torch, because numpy has no bfloat16 and no FP8. Arrays alone do not import it."""
    arrays = {name: tap for name, tap in taps.items() if isinstance(tap, np.ndarray)}
    if len(arrays) == len(taps):
        return safetensors.numpy.save(arrays)
    import torch
    from safetensors.torch import save

    try:  # copied, since safetensors refuses tensors that share memory
        return save({name: torch.asarray(tap, copy=True) for name, tap in taps.items()})
    except KeyError as error:
        raise TapSetError(f"a tap has the type {error}, which this version of safetensors cannot store") from None
