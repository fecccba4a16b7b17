"""Everything that a header says about whether its file can run and draft."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tapgate.model.engine.config import EngineConfig
from tapgate.model.errors import BadInput
from tapgate.model.file import assemble
from tapgate.model.files.gguf.header import Header, shown
from tapgate.model.files.gguf.shards import read_shards
from tapgate.model.files.gguf.tensors import DRAFT_ONLY, read_contents
from tapgate.model.memory.plan import make_plan
from tapgate.model.spec import Spec


@dataclass
class FileReport:
    """One file's findings. Those that could not be reached keep their defaults."""

    path: Path
    can_run: bool = False
    reason: str | None = None  # why it cannot run
    can_draft: bool = False
    draft_reason: str | None = None  # why it cannot draft
    architecture: str | None = None
    bytes: int | None = None
    shards: int | None = None
    types: dict[str, dict[str, int]] = field(default_factory=dict)  # tensors and bytes, largest first
    tokenizer: dict[str, Any] | None = None
    chat_template: bool | None = None
    spec: Spec | None = None
    notices: list[str] = field(default_factory=list)


def _text(header: Header, key: str) -> str | None:
    value = header.metadata.get(key)
    return None if value is None else shown(value)


def _census(header: Header) -> dict[str, dict[str, int]]:
    types: dict[str, dict[str, int]] = {}
    for entry in header.entries.values():
        counts = types.setdefault(entry.type, {"tensors": 0, "bytes": 0})
        counts["tensors"] += 1
        counts["bytes"] += entry.nbytes
    return dict(sorted(types.items(), key=lambda item: -item[1]["bytes"]))


def _add_container(found: FileReport, header: Header) -> None:
    found.architecture = _text(header, "general.architecture")
    found.bytes, found.shards, found.types = header.nbytes, len(header.paths), _census(header)
    found.chat_template = bool(header.metadata.get("tokenizer.chat_template"))
    if tokens := header.metadata.length("tokenizer.ggml.tokens"):
        model, pre = _text(header, "tokenizer.ggml.model"), _text(header, "tokenizer.ggml.pre")
        found.tokenizer = {"model": model, "pre": pre, "tokens": tokens}


def survey(path: Path) -> FileReport:
    """Look at a file's headers. Whatever is wrong with it is a finding, never an error."""
    found = FileReport(path)
    try:
        header = read_shards(path)
        _add_container(found, header)
        contents = read_contents(header)
        if contents.layers:  # planning refuses dimensions that the kernels do not take
            make_plan(assemble(header, contents), EngineConfig(ctx=1, draft=bool(contents.draft)))
    except BadInput as error:
        found.reason, found.draft_reason = str(error), "the file cannot run"
        return found
    found.spec, found.notices = contents.spec, contents.notices
    found.can_run, found.reason = bool(contents.layers), None if contents.layers else DRAFT_ONLY
    found.can_draft, found.draft_reason = bool(contents.draft), contents.no_draft_reason
    return found
