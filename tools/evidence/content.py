"""The files that can affect the GPU, by content: the same from a folder, with or without git, as from a commit."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from tapgate.tools.evidence.git import Repository
from tapgate.tools.evidence.reach import TOP_LEVEL, gates_reached

Content = Mapping[str, str]  # path -> digest


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def of_folder(root: Path) -> Content:
    content = {}
    for top in TOP_LEVEL:
        for file in [root / top, *(root / top).rglob("*")]:
            path = file.relative_to(root).as_posix()
            if gates_reached(path) and (file.is_symlink() or file.is_file()):
                content[path] = _digest(os.fsencode(os.readlink(file)) if file.is_symlink() else file.read_bytes())
    return dict(sorted(content.items()))


def of_commit(repository: Repository, revision: str) -> Content:
    return {path: _digest(data) for path, data in repository.files(revision, gates_reached).items()}


def content_hash(content: Content) -> str:
    return hashlib.sha256(json.dumps(sorted(content.items())).encode()).hexdigest()


def differences(one: Content, other: Content) -> list[str]:
    """Card files that were edited, added or removed."""
    return sorted(path for path in {*one, *other} if one.get(path) != other.get(path) and gates_reached(path))
