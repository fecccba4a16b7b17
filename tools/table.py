"""Aligned Markdown tables."""

from collections.abc import Sequence


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """The table's lines, or none if it has no rows. Empty columns are left out, and all but the first align right."""
    if not rows:
        return []
    columns = []
    for index, (title, *cells) in enumerate(zip(header, *rows, strict=True)):
        if any(cells):
            width = max(3, len(title), *map(len, cells))
            align, rule = (str.rjust, "-" * (width - 1) + ":") if index else (str.ljust, "-" * width)
            columns.append([align(text, width) for text in (title, rule, *cells)])
    return [f"| {' | '.join(line)} |" for line in zip(*columns, strict=True)]
