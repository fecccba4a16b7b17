"""What to store for each step when only some layers or steps are tapped."""

import re
from collections.abc import Collection, Sequence

from tapgate.model.errors import BadInput
from tapgate.model.spec import Spec
from tapgate.refsets.steps import Step
from tapgate.tools.dump.catalog import draft_taps, end_taps, layer_taps


def parse_indices(text: str, count: int, what: str) -> tuple[int, ...]:
    """Read a list such as `0,3,10-12,40-,last2` of indices below `count`."""
    chosen: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"(\d{1,9})(-(\d{1,9})?)?|last([1-9]\d{0,8})?", part.strip())
        if not match:
            raise BadInput(f"{part!r} is not a {what} or a range: write, for example, 0,3,10-12,last2")
        if match[1] is None:
            first, last = max(0, count - int(match[4] or 1)), count - 1
        else:
            first = int(match[1])
            last = int(match[3] or count - 1) if match[2] else first
        if max(first, last) >= count:
            raise BadInput(f"there is no {what} {max(first, last)}: the {what}s are 0 to {count - 1}")
        if first > last:
            raise BadInput(f"the range {part.strip()} is empty")
        chosen.update(range(first, last + 1))
    return tuple(sorted(chosen))


def fed_positions(step: Step, pairing: str) -> range:
    """The trunk's hidden rows that a draft step is fed. Row -1 is zeros."""
    first = step.start - (pairing == "zero-row")
    return range(0) if step.chained else range(first, first + step.rows)


def wanted_taps(steps: Sequence[Step], spec: Spec, layers: Collection[int], pairing: str) -> list[set[str]]:
    """For each step, its own taps if it is tapped, and the history that later tapped steps need from it."""
    trunk = [layer for layer in layers if layer < spec.layers]
    whole = {
        "trunk": set(end_taps(spec)).union(*(layer_taps(spec, layer) for layer in trunk)),
        "draft": set(draft_taps(spec)),
    }
    cache = {
        "trunk": {f"{stem}-{layer}" for layer in trunk if not spec.recurrent[layer] for stem in ("Kcur", "Vcur")},
        "draft": {f"mtp_Kcur-{spec.layers}", f"mtp_Vcur-{spec.layers}"},
    }
    state = {f"{stem}-{n}" for n in trunk if spec.recurrent[n] for stem in ("new_state", "conv_state_last")}

    wanted: list[set[str]] = []
    following: dict[tuple[str, int], Step] = {}  # each graph's next step in each slot
    attended: set[tuple[str, int]] = set()  # where a tapped step is still to come
    fed: set[tuple[int, int]] = set()  # the slot and position of each hidden row that a tapped draft step takes
    for step in reversed(steps):
        key = (step.graph, step.slot)
        names = set(whole[step.graph] if step.tapped else cache[step.graph] if key in attended else ())
        after = following.get(key)
        if after and after.tapped and after.chained:
            names.add("draft.h_nextn")
        if step.graph == "trunk":
            if after and after.tapped and after.start > 0:
                names |= state
            if rows := fed & {(step.slot, position) for position in step.positions}:
                names.add("h_nextn")
                fed -= rows
        elif step.tapped:
            fed |= {(step.slot, position) for position in fed_positions(step, pairing)}
        if step.start == 0:
            attended.discard(key)
        elif step.tapped:
            attended.add(key)
        following[key] = step
        wanted.append(names)
    return wanted[::-1]
