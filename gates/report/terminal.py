"""A report as lines of text: a line for each clause, then every finding and the verdict."""

from click import style

from tapgate.gates.report.report import Report
from tapgate.gates.report.text import printable
from tapgate.gates.verdict import GateResult

_LABELS = {"pass": "pass", "fail": "FAIL", "not_run": "not run"}
_COLOURS = {"pass": "green", "fail": "red", "not_run": "yellow", "inconclusive": "yellow"}


def gate_lines(result: GateResult) -> list[str]:
    width = max((len(clause.name) for clause in result.clauses), default=0)
    lines = [style(result.gate, bold=True)]
    for clause in result.clauses:
        label, colour = _LABELS[clause.verdict], _COLOURS[clause.verdict]
        text = clause.failure.message if clause.failure else clause.detail
        lines.append(f"  {style(f'{label:7}', fg=colour)} {printable(f'{clause.name:{width}}  {text}').rstrip()}")
    return lines + [f"  note: {printable(notice)}" for notice in result.notices]


def tally(report: Report) -> str:
    counts = [(report.count("fail"), "failed"), (report.count("pass"), "passed"), (report.count("not_run"), "not run")]
    counts.append((sum(finding.waived_by is not None for finding in report.findings), "waived"))
    return ", ".join(f"{count} {word}" for count, word in counts if count) or "no clauses"


def closing_lines(report: Report) -> list[str]:
    lines = [""]
    for finding in report.findings:
        label = style(finding.label, fg="red" if finding.waived_by is None else "yellow", bold=True)
        lines += [f"{label} {printable(finding.message)}", *(f"  {printable(line)}" for line in finding.details())]
    if report.error:
        lines.append(f"{style('INCONCLUSIVE', fg='yellow', bold=True)} {printable(report.error)}")
    elif not report.count("fail") and (failure := report.first_failure):
        lines.append(f"{style('FAIL', fg='red', bold=True)} {printable(failure.message)}")
    verdict = style(report.verdict, fg=_COLOURS[report.verdict], bold=True)
    return [*lines, f"verdict: {verdict} on {printable(report.device.description)} ({tally(report)})"]
