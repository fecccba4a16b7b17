"""A `*.gates.toml` file: the models and sets to gate."""

import codecs
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tapgate.gates.registry import DEFAULT_GATES, GATES
from tapgate.model.errors import BadInput

_PATH_FLAGS = {"model": "--model", "draft": "--model-draft", "refset": "--refset", "checkpoint": "--checkpoint"}
_LISTS = ("gates", "args")


@dataclass(frozen=True)
class ListedModel:
    """One table of the file. Paths in `arguments` are relative to the file's folder."""

    name: str
    gates: tuple[str, ...]
    arguments: tuple[str, ...]


def _entry(name: str, table: Any) -> ListedModel:
    if not isinstance(table, dict):
        raise BadInput(f"{name!r} is not a table: start each model with a line such as [my-model]")
    for key, value in table.items():
        if key not in (*_PATH_FLAGS, *_LISTS):
            raise BadInput(f"[{name}] has the unknown key {key!r}: use {', '.join((*_PATH_FLAGS, *_LISTS))}")
        strings = value if key in _LISTS else [value]
        if not isinstance(strings, list) or not all(isinstance(item, str) for item in strings):
            raise BadInput(f"[{name}] {key} must be {'a list of strings' if key in _LISTS else 'a string'}")
    gates = tuple(dict.fromkeys(table.get("gates", DEFAULT_GATES)))
    if not gates or not set(gates) <= set(GATES):
        raise BadInput(f"[{name}] gates must name some of {', '.join(GATES)}")
    paths = [f"{flag}={Path(table[key]).expanduser()}" for key, flag in _PATH_FLAGS.items() if key in table]
    return ListedModel(name, gates, (*paths, *table.get("args", ())))


def read_gate_list(path: Path) -> list[ListedModel]:
    raw = path.read_bytes()
    try:
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        tables = tomllib.loads(raw.decode("utf-16" if wide else "utf-8-sig"))
    except ValueError as error:
        raise BadInput(f"not TOML: {error}") from error
    if not tables:
        raise BadInput("it lists no model")
    return [_entry(name, table) for name, table in tables.items()]
