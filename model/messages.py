"""Putting lists of names, and what a file holds, into a message."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tapgate.model.errors import BadInput

LISTED = 6


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Start the message of any refusal with the file that it is about."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{place}: {error}") from None


def shown(text: object, limit: int = 100) -> str:
    """Text from a file, cut short and made safe to print on a terminal."""
    whole = str(text)
    safe = "".join(c if c.isprintable() else repr(c)[1:-1] for c in whole[:limit])
    return safe + "..." if len(whole) > limit else safe


def listed(names: Sequence[str], limit: int = LISTED, word: str = "and") -> str:
    """Such as "a, b and c", or past the limit "a, b and 5 more"."""
    if len(names) > limit:
        return f"{', '.join(names[:limit])} {word} {len(names) - limit:,} more"
    return f"{', '.join(names[:-1])} {word} {names[-1]}" if len(names) > 1 else "".join(names)


def some_of(names: Sequence[str]) -> str:
    """The first few of many names from a file, made safe to print."""
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(shown(name) for name in names[:3]) + more


def not_a_download(start: bytes) -> str | None:
    """What a file that begins with `start` is, if it is something that a failed download leaves."""
    text = start.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").lower()
    if text.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the model: run `git lfs pull`, or download the file itself"
    if text.startswith((b"<!doctype", b"<html", b"<?xml")):
        return "a web page, not the model: the download saved the page in its place"
    return None
