"""The names in another engine's taps: obvious respellings of ours, and those that are not ours at all."""

import difflib
import re

from tapgate.gates.oracle.taps import tap_names
from tapgate.model.messages import listed
from tapgate.model.spec import Spec
from tapgate.refsets.source import TapSource, stem_of

_COMPARED = 200  # unknown names for which a near one is looked for
_NEAR = 0.5


def _spelling(name: str) -> tuple[str, str]:
    """A name without its case and separators, and the layer that ends it."""
    stem = name.rstrip("0123456789")
    layer = name[len(stem) :]
    return re.sub(r"[-_. :/]", "", stem).lower(), layer.lstrip("0") or layer[:1]


class Respeller:
    """Reads `l_out_0`, `l_out.0` or `L_OUT0` as `l_out-0`, and remembers what it changed."""

    def __init__(self, spec: Spec) -> None:
        self._known = {_spelling(name): name for graph in ("trunk", "draft") for name in tap_names(spec, graph)}
        self._changed: dict[str, str] = {}

    def __call__(self, name: str) -> str:
        ours = self._known.get(_spelling(name), name)
        if ours != name:
            self._changed[name] = ours
        return ours

    def notices(self, source: TapSource) -> list[str]:
        kept = {name for step in range(len(source.steps)) for name in source.names(step)}
        read = [f"{theirs} as {ours}" for theirs, ours in self._changed.items() if theirs not in kept]
        return [f"read {listed(read, 3)}"] * bool(read)


def unknown_names(source: TapSource, spec: Spec) -> list[str]:
    """A line for the names that the model's graph lacks, and one for taps that lie in a step of the other graph."""
    known = {graph: dict.fromkeys(tap_names(spec, graph)) for graph in ("trunk", "draft")}
    ours = known["trunk"] | known["draft"]
    stray: dict[str, None] = {}
    for index, step in enumerate(source.steps):
        stray |= dict.fromkeys(sorted(name for name in source.names(index) if name not in known[step.graph]))
    unknown, misplaced = [name for name in stray if name not in ours], [name for name in stray if name in ours]
    notices = [_unknown(unknown, list(ours))] if unknown else []
    if misplaced:
        notices.append(f"not judged where a step of the other graph, trunk or draft, holds them: {listed(misplaced)}")
    return notices


def _unknown(names: list[str], ours: list[str]) -> str:
    """It starts with the name that is most likely a mistake for one of ours."""
    stems = list(dict.fromkeys(stem_of(name) for name in ours))

    def nearness(name: str) -> float:
        stem = stem_of(name)[:100]
        near = difflib.get_close_matches(stem, stems, 1, _NEAR)
        return difflib.SequenceMatcher(None, stem, near[0]).ratio() if near else 0

    first = max(names[:_COMPARED], key=nearness)
    line = f"unknown tap {first} was not judged"
    if nearest := difflib.get_close_matches(first[:100], ours, 3, _NEAR):
        line += f"; nearest: {', '.join(nearest)}"
    others = [name for name in names if name != first]
    return line + f"; also unknown: {listed(others)}" * bool(others)
