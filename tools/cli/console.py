"""What commands print: results on stdout, everything else on stderr."""

from typing import Any

import click

from tapgate.gates.report.text import printable, to_json

JSON_OWED = "tapgate.json_owed"  # in the click context's `meta`: --json was given and nothing is printed yet


def notice(message: str) -> None:
    """A progress line or a notice. Control characters from a user's file are escaped."""
    click.echo("\n".join(map(printable, message.split("\n"))), err=True)


def print_json(document: Any) -> None:
    """The one document that `--json` puts on stdout."""
    if context := click.get_current_context(silent=True):
        context.meta[JSON_OWED] = False
    click.echo(to_json(document))


def print_json_error(message: str, exit_code: int) -> None:
    """Keep the promise of `--json` when a command ends in an error."""
    if click.get_current_context().meta.get(JSON_OWED):
        print_json({"error": message, "exit_code": exit_code})
