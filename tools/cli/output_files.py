"""Checking a place for a report before the long work starts. No output may replace an input, whatever its name."""

import os
from collections.abc import Iterator
from pathlib import Path

import click

from tapgate.model.errors import BadInput
from tapgate.refsets.store import manifest
from tapgate.tools.cli.options import MODEL_FILES, OUTPUT

_TAP_SOURCES = ("taps", "refset")  # parameters whose manifest can name files anywhere
_REPORT_SUFFIXES = (".html", ".xml", ".svg")
_MAGIC = (b"GGUF", b"\x93NUMPY", b"PK\x03\x04")


def _inputs() -> Iterator[Path]:
    """The files that the running command reads: its model's, and those behind every other argument."""
    from tapgate.refsets.foreign.open import input_files

    context = click.get_current_context()
    yield from context.meta.get(MODEL_FILES, ())
    for parameter in context.command.params:
        given = context.params.get(parameter.name or "")
        for value in given if isinstance(given, tuple) else [given]:
            if parameter.type is OUTPUT or not isinstance(value, Path | str):
                continue
            if parameter.name in _TAP_SOURCES:
                yield from input_files(value)
            elif os.path.isdir(value) and isinstance(value, Path):  # a checkpoint, where a report may be kept too
                yield from (file for file in value.iterdir() if file.suffix not in _REPORT_SUFFIXES)
            else:
                yield Path(value)


def _refuse_data(path: Path) -> None:
    """Refuse an input of this run, through links too, and what looks like the model or taps of another run."""
    if same := next((file for file in _inputs() if os.path.exists(file) and path.samefile(file)), None):
        raise BadInput(f"will not write a report over {path}: it is this run's input {same}")
    with path.open("rb") as file:
        if file.read(8).startswith(_MAGIC) or path.suffix == ".safetensors" or path.name == manifest.NAME:
            raise BadInput(f"will not write a report over {path}: it holds a model or taps")


def prepare_target(path: Path) -> None:
    """Refuse a place that cannot take a report, or whose file must not be lost."""
    if path.is_dir():
        raise BadInput(f"cannot write a report to {path}: it is a folder")
    path.parent.mkdir(parents=True, exist_ok=True)  # first, so that `new/../taps` is seen for what it is
    if path.is_file():
        _refuse_data(path)
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise BadInput(f"cannot write a report to {path}: permission denied")
