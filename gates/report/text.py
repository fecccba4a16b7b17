"""Text that is safe to show, whatever file it came from."""

import json
import math
from pathlib import PurePath
from typing import Any


def printable(text: str) -> str:
    """One line, with control characters and lone surrogates spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def plain(value: Any) -> Any:
    """`value` in strict JSON's types. A float that JSON lacks becomes "nan", "inf" or "-inf"."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, PurePath) else value


def to_json(document: Any) -> str:
    return json.dumps(plain(document), indent=2, allow_nan=False)


def flatten(facts: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """Nested facts as `outer.inner: text`, leaving out those that are None."""
    flat: dict[str, str] = {}
    for key, value in facts.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        elif value is not None:
            flat[f"{prefix}{key}"] = str(value)
    return flat
