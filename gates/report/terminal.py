"""A report as lines of text: a line for each clause, then the first failure and the verdict."""

from click import style

from tapgate.gates.report.report import Report
from tapgate.gates.report.text import printable
from tapgate.gates.verdict import GateResult

_LABELS = {"pass": ("pass", "green"), "fail": ("FAIL", "red"), "not_run": ("not run", "yellow")}


def gate_lines(result: GateResult) -> list[str]:
    width = max((len(clause.name) for clause in result.clauses), default=0)
    lines = [style(result.gate, bold=True)]
    for clause in result.clauses:
        label, colour = _LABELS[clause.verdict]
        text = clause.failure.message if clause.failure else clause.detail
        lines.append(f"  {style(f'{label:7}', fg=colour)} {printable(f'{clause.name:{width}}  {text}').rstrip()}")
    return lines + [f"  note: {printable(notice)}" for notice in result.notices]


def tally(report: Report) -> str:
    counts = [(report.count("fail"), "failed"), (report.count("pass"), "passed"), (report.count("not_run"), "not run")]
    return ", ".join(f"{count} {word}" for count, word in counts if count) or "no clauses"


def closing_lines(report: Report) -> list[str]:
    lines = [""]
    if failure := report.first_failure:
        lines.append(f"{style('FAIL', fg='red', bold=True)} {printable(failure.message)}")
        lines += [f"  matches: {printable(match)}" for match in failure.matches if match not in failure.message]
    verdict = style(report.verdict, fg=_LABELS[report.verdict][1], bold=True)
    return [*lines, f"verdict: {verdict} on {printable(report.device.description)} ({tally(report)})"]
