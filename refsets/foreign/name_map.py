"""A name map: what another engine calls our taps, how to make them from its arrays, and how it orders their values."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tapgate.refsets import limits
from tapgate.refsets.errors import TapSetError
from tapgate.refsets.foreign.assemble import MappedTap
from tapgate.refsets.foreign.engines.presets import PRESETS
from tapgate.refsets.foreign.reorder import CHOICES, Orders
from tapgate.refsets.foreign.widths import Dimensions
from tapgate.refsets.store.containers import Arrays, Reader
from tapgate.refsets.store.jsonfile import check_keys, get, get_list, read_object

Names = str | os.PathLike[str] | Mapping[str, Any] | None  # a name map's file, its content, or a preset's name

_KEYS = ("names", "preset", "heads_first", *CHOICES)
_RULE_KEYS = ("tap", "split", "add", "scale", "shards", "fallback")
_SCALES = {"sqrt(delta_dim)": "delta_dim", "sqrt(head_dim)": "head_dim"}
_NUMBERS = {"{n}": "(?P<n>[0-9]{1,9})", "{rank}": "(?P<rank>[0-9]{1,9})"}


@dataclass(frozen=True)
class Rule:
    """What becomes of the arrays whose names match."""

    pattern: re.Pattern[str]
    taps: tuple[str, ...]  # none drops the array, and several split it
    add: str | None = None  # the array to add
    scale: float | str = 1.0
    shards: str | None = None
    fallback: bool = False  # gives way where another rule makes the same tap


@dataclass
class _Match:
    """The arrays of one layer that one rule takes."""

    theirs: str
    layer: int
    ranks: dict[int, Reader] = field(default_factory=dict)


@dataclass(frozen=True)
class NameMap:
    """The first rule that matches a name decides. A name that matches none is kept."""

    rules: tuple[Rule, ...] = ()
    orders: Orders = field(default_factory=Orders)
    respell: Callable[[str], str] | None = None  # corrects a name that no rule matches
    _found: dict[str, tuple[int, dict[str, str]]] = field(default_factory=dict, compare=False)

    def keeps(self, name: str) -> bool:
        index = self._lookup(name)[0]
        return index == len(self.rules) or bool(self.rules[index].taps)

    def mapped(self, shards: Sequence[Arrays], spec: Dimensions) -> dict[str, MappedTap]:
        """Our taps, from the arrays of each tensor-parallel rank."""
        matches = self._matches(shards)
        ruled = sorted(
            ((index, match) for (index, _), match in matches.items() if index < len(self.rules)),
            key=lambda item: (self.rules[item[0]].fallback, item[0]),
        )
        made = [(self.rules[index], tap) for index, m in ruled for tap in _made(self.rules[index], m, shards, spec)]
        added = {_filled(add, match.layer, spec) for index, match in ruled if (add := self.rules[index].add)}
        taps = {
            name: MappedTap(name, name, _of_each_rank(match, len(shards)))
            for (index, name), match in matches.items()
            if index == len(self.rules) and name not in added
        }
        kept = list(taps)
        for rule, tap in made:
            if (other := taps.setdefault(tap.name, tap)) is not tap and not rule.fallback:
                raise TapSetError(f"the name map makes both {other.theirs!r} and {tap.theirs!r} the tap {tap.name!r}")
        return self._respelt(taps, kept)

    def _respelt(self, taps: dict[str, MappedTap], kept: list[str]) -> dict[str, MappedTap]:
        """A name stays as it is where its correction is taken, or is also another's."""
        corrected = {name: self.respell(name) for name in kept} if self.respell else {}
        counts = Counter(corrected.values())
        for name, ours in corrected.items():
            if ours not in taps and counts[ours] == 1:
                taps[ours] = replace(taps.pop(name), name=ours)
        return taps

    def _matches(self, shards: Sequence[Arrays]) -> dict[tuple[int, str], _Match]:
        """By the rule's index, and the name without its rank."""
        matches: dict[tuple[int, str], _Match] = {}
        for rank, arrays in enumerate(shards):
            for name in filter(self.keeps, arrays):
                index, numbers = self._lookup(name)
                key = (index, numbers.get("n", "") if "rank" in numbers else name)
                match = matches.setdefault(key, _Match(name, int(numbers.get("n", 0))))
                if match.ranks.setdefault(int(numbers.get("rank", rank)), arrays[name]) is not arrays[name]:
                    raise TapSetError(f"the name map takes both {match.theirs!r} and {name!r} for one rank's shard")
        return matches

    def _lookup(self, name: str) -> tuple[int, dict[str, str]]:
        if name not in self._found:
            matches = ((index, rule.pattern.fullmatch(name)) for index, rule in enumerate(self.rules))
            self._found[name] = next(((i, m.groupdict()) for i, m in matches if m), (len(self.rules), {}))
        return self._found[name]


def _made(rule: Rule, match: _Match, shards: Sequence[Arrays], spec: Dimensions) -> list[MappedTap]:
    names = tuple(_filled(tap, match.layer, spec) for tap in rule.taps)
    addend = None
    if rule.add and not (addend := shards[0].get(other := _filled(rule.add, match.layer, spec))):
        raise TapSetError(f"the name map adds {other!r} to {match.theirs!r}, but there is no such array")
    scale = getattr(spec, _SCALES[rule.scale]) ** 0.5 if isinstance(rule.scale, str) else rule.scale
    readers, fused = _of_each_rank(match, len(shards)), names if len(names) > 1 else ()
    return [MappedTap(name, match.theirs, readers, fused, rule.shards, addend, scale) for name in names]


def _of_each_rank(match: _Match, ranks: int) -> list[Reader]:
    """An array that only the first rank saved is taken as whole."""
    if list(match.ranks) == [0]:
        return [match.ranks[0]]
    ranks = max(ranks, len(match.ranks))
    if missing := [rank for rank in range(ranks) if rank not in match.ranks]:
        raise TapSetError(f"rank {missing[0]} has no shard of {match.theirs!r}")
    return [match.ranks[rank] for rank in range(ranks)]


def _filled(template: str, layer: int, spec: Dimensions) -> str:
    for key, number in {"{n}": layer, "{n-1}": layer - 1, "{last}": spec.layers - 1, "{draft}": spec.layers}.items():
        template = template.replace(key, str(number))
    return template


def name_map_file(names: Names) -> Path | None:
    """None for a mapping, and for a preset's name where no file has that name."""
    if names is None or isinstance(names, Mapping) or (os.fspath(names) in PRESETS and not os.path.isfile(names)):
        return None
    return Path(names)


def read_name_map(names: Names) -> NameMap:
    """Parse a name map from its JSON file, from the same content as a mapping, or from a preset's name."""
    if names is None:
        return NameMap()
    if (path := name_map_file(names)) is None:
        document = names if isinstance(names, Mapping) else {"preset": os.fspath(names)}
    elif os.path.lexists(path):
        document = read_object(path, limits.NAME_MAP_BYTES)
    else:
        raise TapSetError(f"cannot read {path}: No such file, and no such preset ({', '.join(PRESETS)})")
    try:
        return _parsed(document)
    except TapSetError as error:
        raise TapSetError(f"{path or 'the name map'}: {error}") from None


def _parsed(document: Mapping[str, Any]) -> NameMap:
    if not document.keys() & set(_KEYS) and any(map(_is_rule, document.values())):
        document = {"names": dict(document)}
    check_keys(document, _KEYS)
    if (name := get(document, "preset", str)) not in (None, *PRESETS):
        raise TapSetError(f"'preset' is {name!r}, not one of {', '.join(PRESETS)}")
    preset = PRESETS.get(name, {})
    declared = {key: get(document, key, str, preset.get(key, choices[0])) for key, choices in CHOICES.items()}
    orders = Orders(**declared, heads_first=get_list(document, "heads_first", str) or ())
    rules = [*get(document, "names", dict, {}).items(), *preset.get("names", {}).items()]
    return NameMap(tuple(_rule(theirs, ours) for theirs, ours in rules), orders)


def _is_rule(value: object) -> bool:
    """Tells a map of names alone from one whose only keys are misspelt."""
    if isinstance(value, dict):
        return bool(value.keys() & set(_RULE_KEYS))
    return value is None or (isinstance(value, str) and not any(value in c for c in (*CHOICES.values(), PRESETS)))


def _rule(theirs: str, ours: Any) -> Rule:
    if ours is None or isinstance(ours, str):
        rule = Rule(_pattern(theirs), () if ours is None else (ours,))
    elif isinstance(ours, dict):
        try:
            rule = _long_rule(_pattern(theirs), ours)
        except TapSetError as error:
            raise TapSetError(f"the rule for {theirs!r}: {error}") from None
    else:
        raise TapSetError(f"{theirs!r} must be a string, an object or null")
    for name in (*rule.taps, rule.add or ""):
        if ("{n}" in name or "{n-1}" in name) and "{n}" not in theirs:
            raise TapSetError(f"{theirs!r} must hold '{{n}}' exactly once to give {name!r} its layer")
    return rule


def _long_rule(pattern: re.Pattern[str], rule: Mapping[str, Any]) -> Rule:
    check_keys(rule, _RULE_KEYS)
    tap, split, add = get(rule, "tap", str), get_list(rule, "split", str), get(rule, "add", str)
    scale, shards = rule.get("scale", 1.0), get(rule, "shards", str)
    if (tap is None) == (split is None) or (split is not None and len(set(split)) < 2):
        raise TapSetError("give either 'tap', or 'split' with two taps or more")
    if split and (add or scale != 1):
        raise TapSetError("'add' and 'scale' apply to one 'tap', not to a 'split'")
    if scale not in (*_SCALES,) and (type(scale) not in (int, float) or not 1e-30 < abs(scale) < 1e30):
        raise TapSetError(f"'scale' must be a finite number other than zero, or one of {', '.join(_SCALES)}")
    if shards not in (None, "sum", "join"):
        raise TapSetError(f"'shards' is {shards!r}, not sum or join")
    return Rule(pattern, split or (tap,), add, scale, shards, get(rule, "fallback", bool, False))


def _pattern(theirs: str) -> re.Pattern[str]:
    """`{n}` stands for a layer's number, `{rank}` for a rank's, and `*` for any text."""
    if repeated := [key for key in _NUMBERS if theirs.count(key) > 1]:
        raise TapSetError(f"{theirs!r} must hold '{repeated[0]}' exactly once")
    first, *rest = (
        "".join(_NUMBERS.get(part, re.escape(part)) for part in re.split(r"(\{n\}|\{rank\})", text))
        for text in theirs.split("*")
    )
    # Atomic groups, as in fnmatch: otherwise a rule with many stars could take exponential time.
    return re.compile(first + "".join(f"(?>.*?{text})" for text in rest[:-1]) + "".join(f".*?{t}" for t in rest[-1:]))
