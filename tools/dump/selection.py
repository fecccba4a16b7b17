"""Lists of layers and of steps, as `--layers` and `--steps` take them."""

import re

from tapgate.model.errors import BadInput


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
