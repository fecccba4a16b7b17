"""Byte sizes as people write them."""

import re
from fractions import Fraction

from tapgate.model.errors import BadInput

_PREFIXES = "KMGT"
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([KMGT])(iB|i|B)?|B)?", re.IGNORECASE | re.ASCII)


def parse_size(text: str) -> int:
    """Bytes in `16G`, `15.5GiB` (powers of 1,024), `16GB` (powers of 1,000) or `17179869184`."""
    match = _SIZE.fullmatch(text.strip())
    if not match or (not match[2] and "." in match[1]):
        raise BadInput(f"cannot read {text!r} as a size: write it like 16G, 15.5GiB or a whole number of bytes")
    number, prefix, suffix = match.groups("")
    base = 1000 if suffix.upper() == "B" else 1024
    power = _PREFIXES.index(prefix.upper()) + 1 if prefix else 0
    return int(Fraction(number) * base**power)


def format_size(size: int) -> str:
    """`size` in the largest binary unit that it fills."""
    for power in range(len(_PREFIXES), 0, -1):
        if abs(size) >= 1024**power:
            return f"{size / 1024**power:,.2f} {_PREFIXES[power - 1]}iB"
    return f"{size} B"


def exact_size(size: int) -> str:
    """`size` with its bytes as well, for figures that may differ by one."""
    return f"{format_size(size)} ({size} bytes)" if abs(size) >= 1024 else format_size(size)
