"""Which failures a `--waive` pattern covers."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from tapgate.gates.judge.diagnose.signatures import KNOWN_FAULTS
from tapgate.refsets.source import stem_of


def waiver_of(patterns: Sequence[str], tap: str, faults: Sequence[str] = ()) -> str | None:
    """The first pattern that covers this tap, or one of the known faults that account for it."""
    return next((pattern for pattern in patterns if _covers(pattern, tap, faults)), None)


def _covers(pattern: str, tap: str, faults: Sequence[str]) -> bool:
    """A glob of a tap, its name without the layer, or a known fault's id or title; or several words of that title."""
    titles = [KNOWN_FAULTS[fault].title for fault in faults]
    if " " in pattern.strip() and any(pattern.lower() in title.lower() for title in titles):
        return True
    return any(fnmatchcase(name, pattern) for name in (tap, stem_of(tap), *faults, *titles))
