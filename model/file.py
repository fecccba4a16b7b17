"""A model on disk, under canonical tensor names, so that no caller sees how the file lays it out."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tapgate.model.arch.registry import ARCHITECTURES
from tapgate.model.conventions import UNDECLARED, Declared
from tapgate.model.errors import BadInput
from tapgate.model.files.gguf.header import Header
from tapgate.model.files.gguf.shards import read_shards
from tapgate.model.files.gguf.tensors import DRAFT_ONLY, Contents, Stored, read_contents
from tapgate.model.files.hf.activation_quant import AS_THE_CHECKPOINT_ASKS, ActivationQuant, in_effect
from tapgate.model.files.hf.checkpoint import Checkpoint
from tapgate.model.files.hf.contents import Saved, find_tensors
from tapgate.model.files.hf.metadata import CheckpointMetadata
from tapgate.model.files.identity import identity_of
from tapgate.model.messages import naming, shown
from tapgate.model.spec import Spec

__all__ = ["ModelFile", "Saved", "Stored", "open_model"]

# The fields of `Spec` in which a draft's own file may differ from its model's.
_FREE_IN_A_DRAFT = ("has_draft", "context", "key_blocks", "draft_key_block", "ngram")


@dataclass(frozen=True, eq=False, repr=False)
class ModelFile:
    """An open model. `path` is the first shard or a checkpoint's folder, and `draft_path` the file given with -md."""

    path: Path
    draft_path: Path | None
    spec: Spec
    metadata: Mapping[str, Any]  # GGUF's keys; a checkpoint has those of the tokenizer and of sampling
    tensors: Mapping[str, Stored | Saved]
    no_draft_reason: str | None
    notices: tuple[str, ...]  # what the file has that is ignored
    paths: tuple[Path, ...] = ()  # every file that the model is read from
    checkpoint: Checkpoint | None = None
    activation_quant: ActivationQuant = AS_THE_CHECKPOINT_ASKS  # what the engine under test does

    def __repr__(self) -> str:
        return f"ModelFile({str(self.path)!r})"

    @property
    def is_checkpoint(self) -> bool:
        return self.checkpoint is not None

    @property
    def format(self) -> Literal["gguf", "hf", "mlx"]:
        return "gguf" if self.checkpoint is None else self.checkpoint.format

    def activation_quant_of(self, name: str) -> ActivationQuant:
        """How the engine quantizes the input of this matrix. It is empty for GGUF and for weight-only schemes."""
        tensor = self.tensors[name]
        if isinstance(tensor, Saved):
            return in_effect(self.activation_quant, tensor.weight, routed=len(tensor.shape) == 3)
        return frozenset()

    def following(self, conventions: Declared) -> "ModelFile":
        """The model as an engine with these conventions computes it. Its identity is the same."""
        declared = self.spec.conventions.declared(conventions)
        return (
            self if declared == self.spec.conventions else replace(self, spec=replace(self.spec, conventions=declared))
        )

    def require_gguf(self, reader: str) -> None:
        """Refuse a checkpoint on behalf of `reader`, such as "tapgate's engine"."""
        if self.is_checkpoint:
            raise BadInput(
                f"{reader} reads only GGUF files, and this model is a checkpoint: "
                "convert it with llama.cpp's convert_hf_to_gguf.py"
            )

    def raw(self, name: str) -> np.ndarray:
        """Packed rows as uint8 `[..., row_bytes]`: mapped read-only, and strided or copied if the file fuses it."""
        tensor = self.tensors[name]
        if not isinstance(tensor, Stored):
            raise BadInput(f"{name} has no GGUF rows, because this model is a checkpoint")
        return tensor.raw()

    def identity(self) -> str:
        """A SHA-256 of the dimensions and weights. The path, the layout and descriptive keys do not enter it."""
        return self._identity

    @cached_property
    def _identity(self) -> str:
        return identity_of(replace(self.spec, conventions=UNDECLARED), self.tensors)


def open_model(path: str | os.PathLike[str], draft: str | os.PathLike[str] | None = None) -> ModelFile:
    """Open a GGUF file, any one of its shards, or a checkpoint's folder, reading only headers.

    `draft` is a GGUF file that replaces a GGUF model's own draft.
    """
    if os.path.isdir(path):
        with naming(shown(path, 4096)):
            if draft is not None:
                raise BadInput("a checkpoint keeps its draft in its own folder: -md goes with a GGUF file")
            return from_checkpoint(Checkpoint(Path(path)))
    header, contents = _read(Path(path))
    if not contents.layers:
        raise BadInput(f"{shown(path, 4096)}: {DRAFT_ONLY}")
    return from_gguf(header, contents, draft)


def from_checkpoint(checkpoint: Checkpoint) -> ModelFile:
    found = find_tensors(checkpoint)
    return ModelFile(
        path=checkpoint.folder,
        draft_path=None,
        spec=found.spec,
        metadata=CheckpointMetadata(checkpoint, found.spec.vocab),
        tensors=found.tensors,
        no_draft_reason=found.no_draft_reason,
        notices=tuple(found.notices),
        paths=checkpoint.paths,
        checkpoint=checkpoint,
    )


def from_gguf(header: Header, contents: Contents, draft: str | os.PathLike[str] | None = None) -> ModelFile:
    """The model of a file that has been read and has a trunk."""
    draft_paths: tuple[Path, ...] = ()
    spec, drafted = contents.spec, contents.draft
    if draft is not None:
        draft_paths, spec, drafted = _separate_draft(Path(draft), spec)
    tensors = contents.outer | contents.layers | drafted
    if drafted:
        for name, shared in _draft_fallbacks(contents.spec).items():
            tensors.setdefault(name, tensors[shared])
    return ModelFile(
        path=header.paths[0],
        draft_path=draft_paths[0] if draft_paths else None,
        spec=spec,
        metadata=header.metadata,
        tensors=tensors,
        no_draft_reason=None if drafted else contents.no_draft_reason,
        notices=tuple(contents.notices),
        paths=(*header.paths, *draft_paths),
    )


def _read(path: Path) -> tuple[Header, Contents]:
    with naming(shown(path, 4096)):
        header = read_shards(path)
        return header, read_contents(header)


def _draft_fallbacks(spec: Spec) -> dict[str, str]:
    return ARCHITECTURES[spec.architecture].draft_fallbacks(spec)


def _separate_draft(path: Path, target: Spec) -> tuple[tuple[Path, ...], Spec, dict[str, Stored]]:
    """A draft from its own file. As in llama.cpp, it prefers that file's embedding, norm and head to the target's."""
    header, contents = _read(path)
    if not contents.draft:
        raise BadInput(f"{shown(path, 4096)}: cannot be the draft: {contents.no_draft_reason}")
    ours, theirs = asdict(target), asdict(contents.spec)
    for key in ours:
        if key not in _FREE_IN_A_DRAFT and ours[key] != theirs[key]:
            raise BadInput(
                f"{shown(path, 4096)}: this draft is for another model: "
                f"its {key} is {shown(theirs[key])}, and the model's is {shown(ours[key])}"
            )
    draft = dict(contents.draft)
    renamed: dict[str, Stored] = {}
    for name, shared in _draft_fallbacks(target).items():
        if name not in draft and (stored := contents.outer.get(shared)):
            draft[name] = renamed.setdefault(stored.name, replace(stored, name=name))
    return header.paths, replace(target, has_draft=True, draft_key_block=contents.spec.draft_key_block), draft
