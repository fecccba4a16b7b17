"""A report as JUnit XML: a suite for each gate, a case for each clause."""

from collections import Counter
from xml.etree import ElementTree as xml

from tapgate.gates.report.report import Report
from tapgate.gates.report.text import flatten, printable
from tapgate.gates.verdict import Clause, Failure, GateResult


def _counts(clauses: list[Clause]) -> dict[str, str]:
    verdicts = Counter(clause.verdict for clause in clauses)
    return {"tests": str(len(clauses)), "failures": str(verdicts["fail"]), "skipped": str(verdicts["not_run"])}


def _text(lines: list[str]) -> str:
    return "\n".join(map(printable, lines))


def _add_case(suite: xml.Element, gate: str, clause: Clause) -> None:
    case = xml.SubElement(suite, "testcase", classname=f"tapgate.{gate}", name=printable(clause.name))
    if clause.verdict == "not_run":
        xml.SubElement(case, "skipped", message=printable(clause.detail))
        return
    findings = [line for finding in clause.all_findings for line in finding.lines()]
    if clause.failure:
        xml.SubElement(case, "failure", message=printable(clause.failure.message)).text = _text(findings)
    xml.SubElement(case, "system-out").text = _text([clause.detail] if clause.failure else [clause.detail, *findings])


def render_junit(report: Report) -> str:
    results = list(report.results)
    if report.verdict == "fail" and not report.count("fail"):  # all skipped would read as a pass
        results.append(GateResult("run", [Clause.judged("some_clause_ran", 0, "no clause ran")]))
    if report.error:
        results.append(GateResult("run", [Clause.judged("run_is_conclusive", 0, "", Failure(report.error))]))
    root = xml.Element("testsuites", _counts([c for result in results for c in result.clauses]), name="tapgate")
    facts = {"device": report.device.description, **flatten(report.provenance)}
    for result in results:
        suite = xml.SubElement(root, "testsuite", _counts(result.clauses), name=result.gate, errors="0")
        properties = xml.SubElement(suite, "properties")
        for name, value in facts.items():
            xml.SubElement(properties, "property", name=printable(name), value=printable(value))
        for clause in result.clauses:
            _add_case(suite, result.gate, clause)
        if result.notices:
            xml.SubElement(suite, "system-out").text = _text(result.notices)
    xml.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + xml.tostring(root, encoding="unicode") + "\n"
