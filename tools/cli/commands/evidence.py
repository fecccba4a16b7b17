"""`tapgate evidence`."""

import json
import os
import sys
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

import click

from tapgate.gates.report.text import printable
from tapgate.model.errors import BadInput
from tapgate.tools.cli import options
from tapgate.tools.cli.console import print_json
from tapgate.tools.evidence.change import read_change
from tapgate.tools.evidence.check import check, read_records
from tapgate.tools.evidence.git import Repository
from tapgate.tools.evidence.pins import PINS, check_pins

RECORDS = click.argument("records", nargs=-1, type=click.Path(exists=True, path_type=Path))


def _checkout() -> Repository:
    """The checkout around the current folder. It need not have a .git."""
    for folder in (Path.cwd(), *Path.cwd().parents):
        if (folder / "pyproject.toml").is_file() and (folder / "gates").is_dir():
            return Repository(folder)
    raise BadInput(f"{Path.cwd()} is not inside a tapgate checkout")


def _variable(name: str) -> str:
    if not os.environ.get(name):
        raise BadInput(f"{name} is not set: this command is for a GitHub workflow")
    return os.environ[name]


def _append(variable: str, lines: list[str]) -> None:
    with open(_variable(variable), "a", encoding="utf-8") as file:
        file.writelines(f"{printable(line)}\n" for line in lines)


@click.group("evidence")
def command() -> None:
    """Check that records of GPU runs cover a change.

    `tapgate gate --evidence .evidence` writes a record. It guards against mistakes, not against forgery.
    """


@command.command("check")
@RECORDS
@click.option("--base", metavar="REV", help="What the change is made against.  [default: ask for every gate]")
@click.option("--head", metavar="REV", help="The changed revision.  [default: the working tree]")
@options.json_option
def check_command(records: tuple[Path, ...], base: str | None, head: str | None, as_json: bool) -> None:
    """Exit 0 if the gates that a change needs have passed on a GPU, on the code as it is now.

    Reads the records in .evidence/, and RECORDS (files or folders) besides.
    """
    change = read_change(_checkout(), base, head)
    coverage = check(change.needs, change.content, change.records | read_records(records))
    if as_json:
        print_json(
            {
                "verdict": "fail" if coverage.lacking else "pass",
                "content": change.content.hash(),
                "changed": change.files,
                "needed": change.needs,
                "recipe": coverage.recipe,
                **asdict(coverage),
            }
        )
    else:
        click.echo("\n".join(map(printable, coverage.lines())))
    sys.exit(1 if coverage.lacking else 0)


@command.command("pins")
@click.option("--base", metavar="REV", required=True, help="What the change is made against.")
def pins_command(base: str) -> None:
    """Exit 1 if a constant in gates/pins.py is loosened with no new PIN(YYYY-MM-DD) and reason."""
    repository = _checkout()
    before = repository.files(repository.fork_point(base, "HEAD"), PINS.__eq__).get(PINS, b"")
    problems = check_pins(before, (repository.root / PINS).read_bytes(), datetime.now(UTC).date())
    click.echo("\n".join(printable(f"FAIL {problem}") for problem in problems) or "no pin is loosened without a reason")
    sys.exit(1 if problems else 0)


@command.command("label")
@RECORDS
def label_command(records: tuple[Path, ...]) -> None:
    """In a GitHub workflow: set the pull request's labels and check. RECORDS are a GPU runner's."""
    from tapgate.tools.evidence.github.api import GitHub
    from tapgate.tools.evidence.github.events import subject_of
    from tapgate.tools.evidence.github.labels import settle

    event = json.loads(Path(_variable("GITHUB_EVENT_PATH")).read_bytes())
    github = GitHub(_variable("GITHUB_API_URL"), _variable("GITHUB_REPOSITORY"), _variable("GITHUB_TOKEN"))
    link = f"{_variable('GITHUB_SERVER_URL')}/{github.repository}/actions/runs/{_variable('GITHUB_RUN_ID')}"
    if not (subject := subject_of(github, event)):
        _append("GITHUB_STEP_SUMMARY", ["The branch has no open pull request into the default branch."])
        return
    decision = settle(github, _checkout(), subject, read_records(records), link)
    # A record's text goes to an indented block of the summary, never to the log, where `::` and `##[` are commands.
    _append("GITHUB_STEP_SUMMARY", ["### GPU evidence", "", *(f"    {line}" for line in decision.lines)])
    _append("GITHUB_OUTPUT", [f"gates={' '.join(decision.run)}", f"commit={subject.commit}"])
