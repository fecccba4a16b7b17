import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner
from server_proxies import answering

from tapgate.gates.server.clauses import consistency
from tapgate.gates.verdict import Clause, GateResult
from tapgate.tools.cli import main

KEY = "sk-never-in-a-report"
LIST_MODULES = """
import atexit, sys
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
from tapgate.tools.cli import main
main()
"""


def test_command_writes_every_report_with_no_triton_no_engine_and_no_key(engine, model, tmp_path):
    junit, page = tmp_path / "report.xml", tmp_path / "report.html"
    with answering(engine) as served:
        arguments = ["gate", "server", "--url", served.url, "-m", model.path, "--mtp", "2", "--device", "cpu", "--json"]
        done = subprocess.run(
            [sys.executable, "-P", "-c", LIST_MODULES, *arguments, "--junit", junit, "--html", page],
            capture_output=True,
            text=True,
            env=os.environ | {"TAPGATE_API_KEY": KEY},
        )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["device_description"] == "CPU"
    assert [clause["name"] for clause in report["clauses"] if clause["verdict"] != "pass"] == [consistency.PLAIN]
    assert len(ElementTree.parse(junit).findall(".//testcase")) == len(report["clauses"])
    assert "would catch a logit error of" in page.read_text()
    assert {headers["Authorization"] for _, headers, _ in served.seen} == {f"Bearer {KEY}"}
    assert KEY not in done.stdout + done.stderr + junit.read_text() + page.read_text()
    modules = done.stderr.splitlines()[-1].split()
    assert "torch" in modules
    assert not [name for name in modules if name.startswith(("triton", "tapgate.model.engine.engine"))]


def test_inconclusive_run_exits_2(monkeypatch):
    inconclusive = GateResult("server", [Clause.judged("tokenizer", 1, "same ids")], error="too few answers")
    monkeypatch.setattr("tapgate.gates.server.gate.run", lambda request: inconclusive)
    result = CliRunner().invoke(main, ["gate", "server", "--url", "unused", "--device", "cpu", "--json"])
    assert (result.exit_code, json.loads(result.stdout)["verdict"]) == (2, "inconclusive")
    assert "too few answers" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["server"], "needs a server"),
        (["taps", "--precision", "bf16"], "--precision is for the server gate"),
        (["taps", "--convention", "draft-norm=joint"], "--convention is for the server gate"),
        (["server", "--url", "unused", "--convention", "draft-norm=none"], "there is no convention"),
        (["server", "taps", "--url", "unused"], "runs alone"),
    ],
)
def test_options_that_do_not_go_together(arguments, message):
    result = CliRunner().invoke(main, ["gate", *arguments])
    assert result.exit_code == 2 and message in result.output
