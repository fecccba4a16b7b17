"""A checkpoint's JSON, read within the limits."""

import json
import mmap
from pathlib import Path
from typing import Any

from tapgate.model.errors import BadInput
from tapgate.model.files.limits import MAX_JSON_BYTES, MAX_JSON_DEPTH, MAX_JSON_VALUES
from tapgate.model.files.mapping import map_file
from tapgate.model.messages import naming, not_a_download, shown

Json = dict[str, Any]


def read_object(path: Path) -> Json:
    with naming(path.name), map_file(path) as data:
        return parse_object(contents(data))


def contents(data: mmap.mmap) -> bytes:
    """All of a small file."""
    if len(data) > MAX_JSON_BYTES:
        raise BadInput(f"it has {len(data):,} bytes, and the limit is {MAX_JSON_BYTES:,}")
    return data[:]


def parse_object(text: bytes) -> Json:
    # Each value follows one of these, so this bounds the memory that parsing takes.
    if sum(map(text.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES:
        raise BadInput(f"it holds more than the limit of {MAX_JSON_VALUES:,} values")
    too_deep = BadInput(f"it nests deeper than the limit of {MAX_JSON_DEPTH} levels")
    try:
        document = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise BadInput(not_a_download(text[:256]) or f"not JSON: {shown(error)}") from None
    if not isinstance(document, dict):
        raise BadInput("it does not hold a JSON object")
    if _depth(document) > MAX_JSON_DEPTH:
        raise too_deep
    return document


def _depth(document: Json) -> int:
    depth, level = 0, list[Any]([document])
    while level:
        children = (child for item in level for child in (item.values() if type(item) is dict else item))
        depth, level = depth + 1, [child for child in children if type(child) in (dict, list)]
    return depth


def section(document: Json, key: str) -> Json:
    """The object under `key`, or an empty one if that is absent or null."""
    value = document.get(key)
    if not isinstance(value, dict | None):
        raise BadInput(f"{shown(key)} is {shown(value, 60)}: it must be a JSON object")
    return value or {}
