"""A model on disk, under canonical tensor names, so that no caller sees how the file lays it out."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from tapgate.model.arch.qwen35 import draft_fallbacks
from tapgate.model.errors import BadInput
from tapgate.model.files.gguf.header import Header, Metadata, shown
from tapgate.model.files.gguf.shards import read_shards
from tapgate.model.files.gguf.tensors import DRAFT_ONLY, Contents, Stored, read_contents
from tapgate.model.spec import Spec

__all__ = ["ModelFile", "Stored", "open_model"]

# A model up to this size is hashed whole. In a larger one, so are the tensors up to the size of a sample.
_WHOLE_BYTES = 256 << 20
_SAMPLE_RUNS, _RUN_BYTES = 32, 16 << 10


@dataclass(frozen=True, eq=False, repr=False)
class ModelFile:
    """An open model. `path` is the first shard if there are several, and `draft_path` the file given with -md."""

    path: Path
    draft_path: Path | None
    spec: Spec
    metadata: Metadata
    tensors: Mapping[str, Stored]
    no_draft_reason: str | None
    notices: tuple[str, ...]  # what the file has that is ignored

    def __repr__(self) -> str:
        return f"ModelFile({str(self.path)!r})"

    def raw(self, name: str) -> np.ndarray:
        """Packed rows as uint8 `[..., row_bytes]`: mapped read-only, and strided if the file fuses the tensor."""
        return self.tensors[name].raw()

    def identity(self) -> str:
        """A SHA-256 of the dimensions and weights. The path, the layout and descriptive keys do not enter it."""
        return self._identity

    @cached_property
    def _identity(self) -> str:
        whole = sum(stored.nbytes for stored in self.tensors.values()) <= _WHOLE_BYTES
        digest = hashlib.sha256(repr(sorted(asdict(self.spec).items())).encode())
        for name, stored in sorted(self.tensors.items()):
            digest.update(f"{name} {stored.type} {stored.shape}".encode())
            raw = stored.raw()
            small = stored.nbytes <= _SAMPLE_RUNS * _RUN_BYTES or raw.ndim == 1
            digest.update(np.ascontiguousarray(raw if whole or small else _sample(raw)).data)
        return digest.hexdigest()


def _sample(raw: np.ndarray) -> np.ndarray:
    """Runs of rows spread evenly from the first to the last."""
    rows = raw.size // raw.shape[-1]
    run = max(_RUN_BYTES // raw.shape[-1], 1)
    starts = np.arange(_SAMPLE_RUNS) * (rows - run) // (_SAMPLE_RUNS - 1)
    return raw[np.unravel_index((starts[:, None] + np.arange(run)).ravel(), raw.shape[:-1])]


def _read(path: Path) -> tuple[Header, Contents]:
    try:
        header = read_shards(path)
        return header, read_contents(header)
    except BadInput as error:
        raise BadInput(f"{shown(path, 4096)}: {error}") from None


def _separate_draft(path: Path, target: Spec) -> tuple[Path, dict[str, Stored]]:
    """A draft from its own file. As in llama.cpp, it prefers that file's embedding, norm and head to the target's."""
    header, contents = _read(path)
    if not contents.draft:
        raise BadInput(f"{shown(path, 4096)}: cannot be the draft: {contents.no_draft_reason}")
    ours, theirs = asdict(target), asdict(contents.spec)
    for key in ours:
        if key not in ("has_draft", "context") and ours[key] != theirs[key]:
            raise BadInput(
                f"{shown(path, 4096)}: this draft is for another model: "
                f"its {key} is {shown(theirs[key])}, and the model's is {shown(ours[key])}"
            )
    draft = dict(contents.draft)
    renamed: dict[str, Stored] = {}
    for name, shared in draft_fallbacks(target).items():
        if name not in draft and (stored := contents.outer.get(shared)):
            draft[name] = renamed.setdefault(stored.name, replace(stored, name=name))
    return header.paths[0], draft


def open_model(path: str | os.PathLike[str], draft: str | os.PathLike[str] | None = None) -> ModelFile:
    """Open a GGUF file, or any one of its shards, reading only headers. `draft` replaces the file's own draft."""
    header, contents = _read(Path(path))
    if not contents.layers:
        raise BadInput(f"{shown(path, 4096)}: {DRAFT_ONLY}")
    return assemble(header, contents, draft)


def assemble(header: Header, contents: Contents, draft: str | os.PathLike[str] | None = None) -> ModelFile:
    """The model of a file that has been read and has a trunk."""
    draft_path, drafted = (None, contents.draft) if draft is None else _separate_draft(Path(draft), contents.spec)
    tensors = contents.outer | contents.layers | drafted
    if drafted:
        for name, shared in draft_fallbacks(contents.spec).items():
            tensors.setdefault(name, tensors[shared])
    return ModelFile(
        path=header.paths[0],
        draft_path=draft_path,
        spec=replace(contents.spec, has_draft=bool(drafted)),
        metadata=header.metadata,
        tensors=tensors,
        no_draft_reason=None if drafted else contents.no_draft_reason,
        notices=tuple(contents.notices),
    )
