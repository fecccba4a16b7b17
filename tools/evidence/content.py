"""The files that can affect the GPU, by content: the same from a folder, with or without git, as from a commit."""

import hashlib
import json
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tapgate.tools.evidence import digest
from tapgate.tools.evidence.git import Repository
from tapgate.tools.evidence.reach import GPU_GATES, TOP_LEVEL, gates_reached

Digests = Mapping[str, str]  # by path


@dataclass(frozen=True)
class Content:
    files: Mapping[str, bytes]

    @cached_property
    def digests(self) -> Digests:
        return {path: digest.of_code(path, data) for path, data in sorted(self.files.items())}

    @cached_property
    def byte_digests(self) -> Digests:
        """As records of format 1 hold them."""
        return {path: digest.of_bytes(data) for path, data in self.files.items()}

    def hash(self, gates: Collection[str] = GPU_GATES) -> str:
        """One digest of all that reaches these gates."""
        listed = [(path, value) for path, value in self.digests.items() if _reaches(path, gates)]
        return hashlib.sha256(json.dumps(listed).encode()).hexdigest()


def _reaches(path: str, gates: Collection[str]) -> bool:
    return any(gate in gates for gate in gates_reached(path))


def of_folder(root: Path) -> Content:
    files = {}
    for top in TOP_LEVEL:
        for file in [root / top, *(root / top).rglob("*")]:
            path = file.relative_to(root).as_posix()
            if gates_reached(path) and (file.is_symlink() or file.is_file()):
                files[path] = os.fsencode(os.readlink(file)) if file.is_symlink() else file.read_bytes()
    return Content(files)


def of_commit(repository: Repository, revision: str) -> Content:
    return Content(repository.files(revision, gates_reached))


def differences(one: Digests, other: Digests, gates: Collection[str] = GPU_GATES) -> list[str]:
    """The files that reach these gates and were edited, added or removed."""
    return sorted(path for path in {*one, *other} if one.get(path) != other.get(path) and _reaches(path, gates))
