"""Reading JSON that a person may have written, with errors that say which field is wrong."""

import difflib
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tapgate.refsets import limits
from tapgate.refsets.errors import TapSetError

_KINDS = {str: "a string", int: "an integer", bool: "true or false", list: "a list", dict: "an object"}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is given twice")
        found[key] = value
    return found


def read_object(path: Path, limit: int) -> dict[str, Any]:
    """A JSON object from a file in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        with open(path, "rb") as file:
            content = b"" if (large := os.fstat(file.fileno()).st_size > limit) else file.read(limit + 1)
        if large or len(content) > limit:  # a pipe has no size
            raise TapSetError(f"{path} is larger than {limit >> 20} MiB, the limit")
        document = json.loads(content, object_pairs_hook=_without_repeats)
    except OSError as error:
        raise TapSetError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise TapSetError(f"{path} is truncated or not valid JSON: {error}") from None
    except RecursionError:
        raise _too_deep(path) from None
    except MemoryError:
        raise TapSetError(f"{path} is too large for this machine's memory") from None
    if not isinstance(document, dict):
        raise TapSetError(f"{path} does not hold a JSON object")
    _check_value(document, path, 0)
    return document


def _too_deep(path: Path) -> TapSetError:
    return TapSetError(f"{path} is nested more than {limits.NESTING} deep, the limit")


def _check_value(value: Any, path: Path, depth: int) -> None:
    if isinstance(value, str):
        try:
            value.encode(errors="surrogateescape")  # which is how Python spells a file name that is not UTF-8
        except UnicodeEncodeError:
            raise TapSetError(f"{path} holds a lone surrogate, which is no character: {value[:80]!a}") from None
    elif isinstance(value, dict | list):
        if depth == limits.NESTING:
            raise _too_deep(path)
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            if type(item) is not int:
                _check_value(item, path, depth + 1)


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
            near = difflib.get_close_matches(str(key)[:100], known, n=1)
            hint = f"did you mean {near[0]!r}?" if near else f"the keys are {', '.join(known)}"
            raise TapSetError(f"unknown key {key!r}: {hint}")
