import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from sample_reports import TAPS, sample_report

from tapgate.gates.report import Report, terminal
from tapgate.gates.report.html import charts, heat, render_html
from tapgate.gates.report.junit import render_junit
from tapgate.gates.report.text import to_json
from tapgate.gates.verdict import Clause, Failure, Finding, GateResult
from tapgate.model.device import INTERPRETER

AWKWARD = '"><script>&{{ 1 }}]]>\x1b[2J\x00\n\udcff模型'
SHOWN = '"><script>&{{ 1 }}]]>\\x1b[2J\\x00\\n\\udcff模型'


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(render_html(report).encode().decode())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def cells(self, name):
        return [found for tag, found in self.tags if tag == "td" and name in found.get("class", "").split()]


def test_json_has_the_promised_keys_and_is_strict():
    document = json.loads(to_json(sample_report("z-17", ratio=float("nan")).document()), parse_constant=pytest.fail)
    assert (document["verdict"], document["device"], document["first_failure"]["tap"]) == ("fail", "cpu", "z-17")
    assert document["first_failure"]["error"] == "nan"
    assert [clause["verdict"] for clause in document["clauses"]] == ["fail", "not_run", "pass", "pass", "pass"]
    assert json.loads(to_json({"a": np.float32("inf"), 1: np.arange(2)})) == {"a": "inf", "1": [0, 1]}


def test_run_in_which_nothing_ran_fails_in_every_form():
    report = Report(INTERPRETER, [GateResult("taps", [Clause.not_run("graph", "no GPU")])])
    assert report.document()["verdict"] == "fail"
    assert "no clause ran" in "".join(terminal.closing_lines(report))
    assert ElementTree.fromstring(render_junit(report)).get("failures") == "1"
    assert "FAIL" in Page(report).text


def every_form(report):
    return [
        "\n".join(terminal.closing_lines(report)),
        to_json(report.document()),
        render_junit(report),
        Page(report).text,
    ]


def test_every_finding_is_in_every_form():
    findings = [
        Finding("z-0 is too large", "z-0", "gain", 0.01, (0, 2), advice=("look at its scale",)),
        Finding("Vcur-3 is negated", "Vcur-3", "row band", 2.0, (3,), ("a fault",), waived_by="Vcur*"),
    ]
    clause = Clause.judged("exact", 1, "", Failure("z-0 is too large", "z-0"), findings)
    report = Report(INTERPRETER, [GateResult("compare", [clause])])
    for form in every_form(report):
        assert all(said in form for said in ("z-0 is too", "its scale", "Vcur-3 is negated", "a fault", "Vcur*"))
    assert [(found["tap"], found["layers"]) for found in report.document()["findings"]] == [
        ("z-0", [0, 2]),
        ("Vcur-3", [3]),
    ]


def test_an_inconclusive_run_is_no_pass_in_any_form():
    report = Report(INTERPRETER, [GateResult("compare", [Clause.judged("exact", 1, "")], error="too few taps")])
    assert (report.verdict, report.exit_code, report.document()["error"]) == ("inconclusive", 2, "too few taps")
    assert all("too few taps" in form for form in every_form(report))
    assert ElementTree.fromstring(render_junit(report)).get("failures") == "1"


def test_junit_has_a_case_for_each_clause():
    root = ElementTree.fromstring(render_junit(sample_report("z-17")))
    assert [root.get(key) for key in ("tests", "failures", "skipped")] == ["5", "1", "1"]
    assert root.find("testsuite/testcase/failure").text == "FAIL z-17 step 3 row 0: some text\nmatches: a fault"
    assert "interpreter" in root.find("testsuite/properties/property").get("value")


def test_text_from_a_file_stays_text():
    report = sample_report("z-17", text=AWKWARD)
    lines = terminal.gate_lines(report.results[0]) + terminal.closing_lines(report)
    assert "\x1b[2J" not in "".join(lines) and sum(SHOWN in line for line in lines) == 4
    assert ElementTree.fromstring(render_junit(report).encode()).find(".//skipped").get("message") == SHOWN
    page, ordinary = Page(report), Page(sample_report("z-17"))
    assert [tag for tag, _ in page.tags] == [tag for tag, _ in ordinary.tags]
    assert page.text.replace(SHOWN, "some text") == ordinary.text


def test_page_is_self_contained_and_draws_every_figure():
    page = Page(sample_report())
    links = [value for _, found in page.tags for key, value in found.items() if key in ("href", "src")]
    assert all(link.startswith("#") for link in links) and "url(" not in page.text
    assert not {tag for tag, _ in page.tags} & {"script", "link", "img"}
    for words in ("PASS", "interpreter", "Drift by depth", "Routing ties", "run at 21.50 GiB", "2 of 3 caught"):
        assert words in page.text
    assert [cell["title"] for cell in page.cells("after")] == ["pass 3: plain, kept 1 of 1"]
    assert not page.cells("h6") and not page.cells("h7")


@pytest.mark.parametrize(("ratio", "shade"), [(1.01, "h6"), (3e4, "h7"), (float("nan"), "h7"), ("inf", "h7")])
@pytest.mark.parametrize("tap", ["z-17", "mtp_hnorm-40", "result_output"])
def test_failing_tap_is_marked(tap, ratio, shade):
    page = Page(sample_report(tap, float(ratio)))
    [cell] = page.cells(shade)
    assert cell["title"].startswith(f"{tap} step 3 row 0") and "first" in cell["class"]
    assert page.text.index("First failure") < page.text.index("Trunk, by layer")


def test_heat_map_places_every_tap_once_in_the_order_of_the_graph():
    found = heat.heat_maps(sample_report().results[0], 40)[0]
    assert sum(map(len, found.rows.values())) + len(found.ends) + len(found.draft) == len(TAPS)
    assert list(found.draft) == ["mtp_hnorm", "ffn_moe_down", "draft.result_output"]
    rows = list(found.rows)
    assert rows[0] == "attn_norm" and rows[-1] == "l_out"
    assert rows.index("attn_output") < rows.index("Qcur") < rows.index("attn_output (proj.)")


@pytest.mark.parametrize("errors", [[0.0], [1e-3], [0.0, float("nan"), 1e-30, float("inf"), 5.0]])
def test_drift_stays_inside_its_chart(errors):
    chart = charts.drift([{"tap": f"l_out-{layer}", "error": error} for layer, error in enumerate(errors)])
    assert len(chart.marks) == len(errors) and all(charts.TOP <= mark.y <= charts.BOTTOM for mark in chart.marks)
