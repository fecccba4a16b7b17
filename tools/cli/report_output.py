"""Where the report of `gate` or `compare` goes."""

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from tapgate.gates.report import Report, terminal
from tapgate.gates.verdict import GateResult
from tapgate.model.errors import BadInput
from tapgate.tools.cli.console import notice, print_json
from tapgate.tools.cli.options import OUTPUT, Command, json_option
from tapgate.tools.cli.output_files import prepare_target


@dataclass
class Output:
    """The terminal or JSON on stdout, and the files that were asked for."""

    as_json: bool = False
    junit: Path | None = None
    html: Path | None = None
    _shown: list[GateResult] = field(default_factory=list)

    def show(self, result: GateResult) -> None:
        """Print one gate's lines as soon as it ends."""
        self._shown.append(result)
        self._print(terminal.gate_lines(result))

    def finish(self, report: Report) -> int:
        """Write every report, and return the exit code. Files go first, so that a closed pipe cannot lose them."""
        if self.junit:
            from tapgate.gates.report.junit import render_junit

            self.junit.write_text(render_junit(report), encoding="utf-8")
        if self.html:
            from tapgate.gates.report.html import render_html

            self.html.write_text(render_html(report), encoding="utf-8")
        for result in report.results[len(self._shown) :]:
            self.show(result)
        self._print(terminal.closing_lines(report))
        if self.as_json:
            print_json(report.document())
        if report.error:
            notice(f"tapgate: {report.error}")
        return report.exit_code

    def _print(self, lines: list[str]) -> None:
        click.echo("\n".join(lines), err=self.as_json)


def report_options(command: Command) -> Command:
    """--json, --junit and --html: gives `output: Output`."""

    @json_option
    @click.option("--junit", type=OUTPUT, metavar="FILE", help="Also write JUnit XML.")
    @click.option("--html", type=OUTPUT, metavar="FILE", help="Also write one self-contained HTML page.")
    @functools.wraps(command)
    def with_output(*args: Any, as_json: bool, junit: Path | None, html: Path | None, **kwargs: Any) -> Any:
        if junit and html and junit.resolve() == html.resolve():
            raise BadInput(f"--junit and --html both name {html}")
        for path in filter(None, (junit, html)):
            prepare_target(path)
        return command(*args, output=Output(as_json, junit, html), **kwargs)

    return with_output
