import json
import os
import shutil
from pathlib import Path

import pytest
from ci_support import ROOT
from click.testing import CliRunner

from tapgate.refsets.defaults import MODEL
from tapgate.tools.cli import main


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "tests/released/dumped-set", "set")
    Path("model.html").symlink_to(shutil.copy(MODEL, "model"))
    data = next(Path("set").glob("*.safetensors"))
    shutil.copy(data, "taps.bin")
    Path("symlink.html").symlink_to(data)
    os.link(data, "hardlink.html")
    Path("steps.json").write_text(json.dumps({"steps": [{"tokens": [321, 588, 360], "file": "taps.bin"}]}))
    Path("checkpoint").mkdir()
    for name in ("names.txt", "prompt.txt", "checkpoint/config.json"):
        Path(name).write_text("{}")


@pytest.mark.parametrize(
    "arguments",
    [
        "compare taps.bin --html taps.bin",
        "compare taps.bin --html new/../taps.bin",
        "compare steps.json --junit steps.json",
        "compare steps.json --html taps.bin",
        "compare taps.bin --names names.txt --html names.txt",
        "compare set --html symlink.html",
        "compare taps.bin --refset set --junit hardlink.html",
        "gate taps -m model --html model.html",
        "gate weights --checkpoint checkpoint --html checkpoint/config.json",
        "bench -f prompt.txt --save prompt.txt",
    ],
)
def test_no_report_replaces_an_input(arguments):
    target = Path(os.path.normpath(arguments.split()[-1]))
    before = target.read_bytes()
    result = CliRunner().invoke(main, arguments.split())
    assert (result.exit_code, target.read_bytes()) == (2, before)
    assert "this run's input" in result.stderr


def test_an_earlier_report_beside_the_taps_is_replaced():
    Path("set/report.xml").write_text("old")
    assert CliRunner().invoke(main, ["compare", "set", "--device", "cpu", "--junit", "set/report.xml"]).exit_code == 0
    assert "<testsuite" in Path("set/report.xml").read_text()
