"""The one error that this package raises, and how its messages list names."""

from collections.abc import Sequence


class TapSetError(Exception):
    """Taps that cannot be read, written or trusted. Its text names the cause."""

    exit_code = 2


def some_of(names: Sequence[str], limit: int = 6) -> str:
    """Such as "a, b", or past the limit "a, b and 5 more"."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
