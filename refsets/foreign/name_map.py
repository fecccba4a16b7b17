"""A name map: what another engine calls our taps, and how it orders their values."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tapgate.refsets.errors import TapSetError
from tapgate.refsets.foreign.containers import Arrays
from tapgate.refsets.foreign.reorder import CHOICES, Orders
from tapgate.refsets.store.jsonfile import check_keys, get, get_list, read_object


@dataclass(frozen=True)
class NameMap:
    """The first rule that matches a name gives ours, or drops the tap."""

    rules: tuple[tuple[re.Pattern[str], str | None], ...] = ()
    orders: Orders = field(default_factory=Orders)

    def renamed(self, arrays: Arrays) -> Arrays:
        theirs: dict[str, str] = {}
        for name in arrays:
            if (ours := self._ours(name)) is not None and theirs.setdefault(ours, name) != name:
                raise TapSetError(f"the name map makes both {theirs[ours]!r} and {name!r} the tap {ours!r}")
        return {ours: arrays[name] for ours, name in theirs.items()}

    def _ours(self, name: str) -> str | None:
        for pattern, ours in self.rules:
            if match := pattern.fullmatch(name):
                return ours.replace("{n}", str(int(match[1]))) if ours and pattern.groups else ours
        return name


def read_name_map(names: str | os.PathLike[str] | Mapping[str, Any] | None) -> NameMap:
    """Parse a name map from its JSON file, or from the same content as a mapping."""
    if names is None:
        return NameMap()
    document = names if isinstance(names, Mapping) else read_object(Path(names))
    try:
        if not document.keys() & {"names", "heads_first", *CHOICES} and any(map(_is_tap, document.values())):
            document = {"names": dict(document)}
        check_keys(document, ("names", *CHOICES, "heads_first"))
        rules = get(document, "names", dict, {})
        declared = {key: get(document, key, str, choices[0]) for key, choices in CHOICES.items()}
        orders = Orders(**declared, heads_first=get_list(document, "heads_first", str) or ())
        return NameMap(tuple(_rule(theirs, get(rules, theirs, str)) for theirs in rules), orders)
    except TapSetError as error:
        raise TapSetError(f"{'the name map' if isinstance(names, Mapping) else names}: {error}") from None


def _is_tap(value: object) -> bool:
    """Tells a map of names alone from one whose only keys are misspelt orders."""
    return value is None or (isinstance(value, str) and not any(value in choices for choices in CHOICES.values()))


def _rule(theirs: str, ours: str | None) -> tuple[re.Pattern[str], str | None]:
    """`{n}` stands for a layer's number, and `*` for any text."""
    if theirs.count("{n}") > 1 or (ours and "{n}" in ours and "{n}" not in theirs):
        raise TapSetError(f"{theirs!r} must hold '{{n}}' exactly once to give {ours!r} its layer")
    pieces = {"{n}": "([0-9]{1,9})", "*": ".*?"}
    return re.compile("".join(pieces.get(part, re.escape(part)) for part in re.split(r"(\{n\}|\*)", theirs))), ours
