"""Everything that its headers say about whether a model can be judged, can run and can draft."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tapgate.model.engine.config import EngineConfig
from tapgate.model.errors import BadInput
from tapgate.model.file import ModelFile, from_checkpoint, from_gguf
from tapgate.model.files.gguf.header import Entry
from tapgate.model.files.gguf.shards import read_shards
from tapgate.model.files.gguf.tensors import DRAFT_ONLY, read_contents
from tapgate.model.files.hf.checkpoint import Checkpoint
from tapgate.model.files.hf.schemes import Weight
from tapgate.model.memory.plan import make_plan
from tapgate.model.messages import shown
from tapgate.model.spec import Spec


@dataclass
class FileReport:
    """What was found of one model. Whatever could not be reached keeps its default."""

    path: Path
    format: str | None = None
    can_judge: bool = False  # the oracle can compute it
    judge_reason: str | None = None  # why it cannot be judged
    can_run: bool = False  # so can our engine
    reason: str | None = None  # why it cannot run
    can_draft: bool = False  # it has a whole draft, in whatever engine runs it
    draft_reason: str | None = "the file cannot run"  # why it cannot draft
    architecture: str | None = None
    bytes: int | None = None
    shards: int | None = None
    types: dict[str, dict[str, int]] = field(default_factory=dict)  # tensors and bytes, largest first
    tokenizer: dict[str, Any] | None = None
    chat_template: bool | None = None
    spec: Spec | None = None
    notices: list[str] = field(default_factory=list)


def inspect_model(path: Path) -> FileReport:
    """Look at the headers of a GGUF file or a checkpoint. Whatever is wrong is in the report, never an error."""
    report = FileReport(path)
    try:
        (_inspect_checkpoint if os.path.isdir(path) else _inspect_gguf)(report)
    except BadInput as error:
        report.reason = str(error)
        report.judge_reason = None if report.can_judge else str(error)
    return report


def _inspect_gguf(report: FileReport) -> None:
    header = read_shards(report.path)
    report.format, report.architecture = "gguf", _text(header.metadata, "general.architecture")
    report.bytes, report.shards, report.types = header.nbytes, len(header.paths), _count_types(header.entries.values())
    _add_tokenizer(report, header.metadata, header.metadata.length("tokenizer.ggml.tokens"))
    contents = read_contents(header)
    report.spec, report.notices = contents.spec, contents.notices
    report.can_draft, report.draft_reason = bool(contents.draft), contents.no_draft_reason
    if contents.layers:
        report.can_judge = True
        _plan(report, from_gguf(header, contents))
    else:
        report.reason = report.judge_reason = DRAFT_ONLY


def _inspect_checkpoint(report: FileReport) -> None:
    checkpoint = Checkpoint(report.path)
    report.format, report.architecture = checkpoint.format, _text(checkpoint.config or {}, "model_type")
    report.bytes, report.shards = sum(shard.stat().st_size for shard in checkpoint.shards), len(checkpoint.shards)
    report.types = _count_types(checkpoint.weights.values())
    model = from_checkpoint(checkpoint)
    report.architecture, report.spec, report.notices = model.spec.architecture, model.spec, list(model.notices)
    report.can_judge, report.can_draft, report.draft_reason = True, model.spec.has_draft, model.no_draft_reason
    try:
        _add_tokenizer(report, model.metadata, len(model.metadata.get("tokenizer.ggml.tokens", ())))
    except BadInput as error:  # taps are judged without a tokenizer
        report.notices.append(str(error))
    _plan(report, model)


def _plan(report: FileReport, model: ModelFile) -> None:
    """Planning refuses whatever our engine does not take."""
    make_plan(model, EngineConfig(ctx=1, draft=model.spec.has_draft))
    report.can_run = True


def _text(values: Mapping[str, Any], key: str) -> str | None:
    value = values.get(key)
    return None if value is None else shown(value)


def _count_types(tensors: Iterable[Entry | Weight]) -> dict[str, dict[str, int]]:
    types: dict[str, dict[str, int]] = {}
    for tensor in tensors:
        counts = types.setdefault(tensor.type, {"tensors": 0, "bytes": 0})
        counts["tensors"] += 1
        counts["bytes"] += tensor.nbytes
    return dict(sorted(types.items(), key=lambda item: -item[1]["bytes"]))


def _add_tokenizer(report: FileReport, metadata: Mapping[str, Any], tokens: int | None) -> None:
    report.chat_template = bool(metadata.get("tokenizer.chat_template"))
    if tokens:
        model, pre = _text(metadata, "tokenizer.ggml.model"), _text(metadata, "tokenizer.ggml.pre")
        report.tokenizer = {"model": model, "pre": pre, "tokens": tokens}
