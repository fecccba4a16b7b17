"""The `steps` of a manifest, with the defaults that a person may rely on."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from tapgate.refsets import limits
from tapgate.refsets.errors import TapSetError
from tapgate.refsets.steps import Cursor, Packing, Step
from tapgate.refsets.store.jsonfile import check_keys, get, get_list

TokensIn = Callable[[Sequence[str], str, bool], list[int]]  # finds a graph's tokens, packed or not, in these files

_OF_PASS = ("graph", "chained", "precision", "tapped")
_OF_SEQUENCE = ("slot", "tokens", "positions", "start", "keep", "prefix_from")
_FILES = ("file", "files", "shards")


@dataclass
class StoredStep:
    """A step and the files that hold its taps. Of steps that were packed into one pass, the first has the files."""

    step: Step
    files: list[str] = field(default_factory=list)
    same: dict[str, tuple[int, str]] = field(default_factory=dict)  # taps kept once, under this step and name
    shards: list[str] = field(default_factory=list)  # a file for each tensor-parallel rank
    packing: Packing | None = None


def inside(name: str) -> str:
    """A file's name, unless it could lead out of the manifest's folder."""
    windows = PureWindowsPath(name)
    if windows.anchor or ".." in windows.parts or not PurePosixPath(name).parts or "\0" in name:
        raise TapSetError(f"it names a file outside its folder: {name!r}")
    return name


def files_of(item: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """A step's files, and its shards."""
    files = [name for name in (get(item, "file", str), *(get_list(item, "files", str) or ())) if name]
    return [inside(name) for name in files], [inside(name) for name in get_list(item, "shards", str) or ()]


def read_steps(document: Mapping[str, Any], tokens_in: TokensIn | None) -> list[StoredStep]:
    """A packed pass gives one step for each of its sequences."""
    entries: list[StoredStep] = []
    cursor, rows = Cursor(), 0
    for item in get_list(document, "steps", dict) or ():
        try:
            found = _stored(item, len(entries), cursor, tokens_in)
        except TapSetError as error:
            raise TapSetError(f"step {len(entries)}: {error}") from None
        entries += found
        rows += sum(entry.step.rows for entry in found)
        if len(entries) > limits.STEPS or rows > limits.ROWS:
            raise TapSetError(f"it is past the limit of {limits.STEPS:,} steps and {limits.ROWS:,} rows")
    if not entries:
        raise TapSetError("it lists no steps")
    return entries


def _stored(item: Mapping[str, Any], index: int, cursor: Cursor, tokens_in: TokensIn | None) -> list[StoredStep]:
    files, shards = files_of(item)
    graph, packed = get(item, "graph", str, "trunk"), "sequences" in item
    saved = cache(partial(tokens_in or (lambda *_: []), files + shards[:1], graph, packed))
    if not packed:
        check_keys(item, (*_OF_PASS, *_OF_SEQUENCE, *_FILES, "same", "sequences"))
        step = _step(item, get_list(item, "tokens", int) or saved(), cursor)
        return [StoredStep(step, files, _same(item, index), shards)]
    check_keys(item, (*_OF_PASS, *_FILES, "sequences"))
    steps, packing = _packed(item, saved, cursor)
    return [StoredStep(steps[0], files, {}, shards, packing), *map(StoredStep, steps[1:])]


def _packed(item: Mapping[str, Any], saved: Callable[[], list[int]], cursor: Cursor) -> tuple[list[Step], Packing]:
    steps: list[Step] = []
    offsets, row = [], 0
    for sequence in get_list(item, "sequences", dict) or ():
        check_keys(
            sequence, ("padding",) if "padding" in sequence else (*_OF_PASS[1:], *_OF_SEQUENCE, "rows", "padding")
        )
        tokens = get_list(sequence, "tokens", int) or ()
        rows = get(sequence, "padding" if "padding" in sequence else "rows", int, len(tokens))
        if not 0 <= rows <= limits.ROWS - row or len(steps) == limits.STEPS:
            raise TapSetError(
                f"its rows are negative, or past the limit of {limits.STEPS:,} steps and {limits.ROWS:,} rows"
            )
        if "padding" not in sequence:
            if not rows or len(tokens := tokens or tuple(saved()[row : row + rows])) != rows:
                raise TapSetError(f"sequence {len(steps)} needs its 'tokens', or 'rows' that the file has tokens for")
            offsets.append(row)
            steps.append(_step({**item, "slot": len(steps), **sequence}, tokens, cursor))
        row += rows
    if not steps:
        raise TapSetError("'sequences' lists none")
    return steps, Packing(row, tuple(offsets))


def _step(item: Mapping[str, Any], tokens: Sequence[int], cursor: Cursor) -> Step:
    graph, slot = get(item, "graph", str, "trunk"), get(item, "slot", int, 0)
    chained, prefix_from = get(item, "chained", bool, False), get(item, "prefix_from", int)
    if "start" in item and "positions" in item:
        raise TapSetError("give 'start' or 'positions', not both")
    if len(tokens) > limits.ROWS:
        raise TapSetError(f"it is past the limit of {limits.ROWS:,} rows")
    start = get(item, "start", int, cursor.next_start(graph, slot if prefix_from is None else prefix_from, chained))
    positions = get_list(item, "positions", int) or tuple(range(start, start + len(tokens)))
    keep = get(item, "keep", int, 0 if chained else len(tokens))
    precision, tapped = get(item, "precision", str), get(item, "tapped", bool, True)
    step = Step(graph, slot, tuple(tokens), positions, keep, chained, precision, tapped, prefix_from)
    cursor.advance(step)
    return step


def _same(item: Mapping[str, Any], index: int) -> dict[str, tuple[int, str]]:
    same = {}
    for name, place in get(item, "same", dict, {}).items():
        if type(place) is not list or [type(part) for part in place] != [int, str] or not 0 <= place[0] <= index:
            raise TapSetError(f"'same' must give {name!r} a [step, tap] of this step or an earlier one")
        same[name] = (place[0], place[1])
    return same
