"""Reading JSON that a person may have written, with errors that say which field is wrong."""

import difflib
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tapgate.refsets.errors import TapSetError

_KINDS = {str: "a string", int: "an integer", bool: "true or false", list: "a list", dict: "an object"}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is given twice")
        found[key] = value
    return found


def read_object(path: Path) -> dict[str, Any]:
    """A JSON object from a file in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        document = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise TapSetError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise TapSetError(f"{path} is truncated or not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise TapSetError(f"{path} does not hold a JSON object")
    return document


def get(entry: Mapping[str, Any], key: str, kind: type, default: Any = None) -> Any:
    """A field of the given kind, or `default` where it is absent or null."""
    value = entry.get(key)
    if value is None:
        return default
    if type(value) is not kind:
        raise TapSetError(f"{key!r} must be {_KINDS[kind]}")
    return value


def get_list(entry: Mapping[str, Any], key: str, kind: type) -> tuple[Any, ...] | None:
    """A list field whose items are all of the given kind."""
    items = get(entry, key, list)
    if items is not None and any(type(item) is not kind for item in items):
        raise TapSetError(f"each item of {key!r} must be {_KINDS[kind]}")
    return None if items is None else tuple(items)


def check_keys(entry: Mapping[str, Any], known: Collection[str]) -> None:
    """Refuse a misspelt key, which would otherwise give way to a default without a word."""
    for key in entry:
        if key not in known:
            near = difflib.get_close_matches(key, known, n=1)
            hint = f"did you mean {near[0]!r}?" if near else f"the keys are {', '.join(known)}"
            raise TapSetError(f"unknown key {key!r}: {hint}")
