"""Gates as pytest items, over workers and gateways. The gates and GPUs are stand-ins."""

import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from ci_support import run, stand_in_env

from tapgate.model.errors import BadInput
from tapgate.tools.runner.gate_list import read_gate_list

LIST = '[one]\ngates = ["taps", "sampling"]\n[two]\ngates = ["taps", "sampling"]\nargs = ["--time-limit", "60"]\n'
GATEWAY = [sys.executable, "-u", "-m", "execnet.script.socketserver", "127.0.0.1:0"]


@pytest.fixture
def items(tmp_path):
    """Run pytest on a list; give its exit code, and each item's outcome and properties from the one JUnit file."""

    def start(*arguments, listing=LIST, **settings):
        (tmp_path / "models.gates.toml").write_text(listing)
        command = [sys.executable, "-P", "-m", "pytest", "-p", "tapgate.tools.cards.plugin", "-p", "xdist.plugin"]
        env = stand_in_env(tmp_path / "locks", **settings) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        done = run([*command, "--junitxml=j.xml", *arguments], env=env, cwd=tmp_path)
        cases = {}
        for case in ElementTree.parse(tmp_path / "j.xml").iter("testcase"):
            outcome = next((child for child in case if child.tag != "properties"), ElementTree.Element("passed"))
            facts = {entry.get("name"): entry.get("value") for entry in case.iter("property")}
            cases[case.get("name")] = {"outcome": outcome.tag, "message": outcome.get("message"), **facts}
        return done.returncode, cases

    return start


def outcomes(cases):
    return {case["outcome"] for case in cases.values()}


def test_missing_gpu_skips_unless_one_is_demanded(items):
    code, cases = items("-m", "needs_gpu")
    assert (code, len(cases), outcomes(cases)) == (0, 4, {"skipped"})
    code, cases = items("--demand-card")
    assert (code, outcomes(cases)) == (1, {"error"})


def test_two_workers_take_a_gpu_each_at_the_same_time(items, tmp_path):
    (tmp_path / "meeting").mkdir()
    listing = '[one]\ngates = ["taps"]\n[two]\ngates = ["taps"]\n'
    code, cases = items("--demand-card", "-n", "auto", listing=listing, gpus=2, taps=f"meet:{tmp_path}/meeting")
    assert (code, outcomes(cases)) == (0, {"passed"})
    assert sorted(case["device"] for case in cases.values()) == ["cuda:0", "cuda:1"]


def test_two_local_workers_and_a_loopback_gateway_give_one_report(items, tmp_path):
    env = stand_in_env(tmp_path / "locks", gpus=3, sampling="fail") | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    (tmp_path / "other.gates.toml").write_text("[not_asked_for]")
    with subprocess.Popen(GATEWAY, env=env, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as gateway:
        try:
            port = re.search(r"'127.0.0.1', (\d+)", gateway.stdout.readline())[1]
            remote = f"socket=127.0.0.1:{port}//chdir={tmp_path}"
            workers = ["--demand-card", "-d", "--tx", "2*popen", "--tx", remote]
            code, cases = items("--gate-list=models.gates.toml", *workers, gpus=3, sampling="fail")
        finally:
            gateway.kill()
    assert code == 1
    assert {name: case["outcome"] for name, case in cases.items()} == {
        "taps[one]": "passed",
        "taps[two]": "passed",
        "sampling[one]": "failure",
        "sampling[two]": "failure",
    }
    assert "FAIL z-0 step 1 row 2" in cases["sampling[one]"]["message"]
    assert len({case["worker"] for case in cases.values()}) == 3


def test_hang_and_refusal_each_cost_one_item(items):
    listing = """
        [hung]
        gates = ["schedule"]
        args = ["--time-limit", "1"]
        [absent]
        model = "no such.gguf"
        gates = ["taps"]
        [fine]
        gates = ["taps"]
    """
    code, cases = items("--interpreter", listing=listing, schedule="hang")
    assert code == 1
    assert "time limit of 1 s" in cases["schedule[hung]"]["message"]
    assert "exit 2" in cases["taps[absent]"]["message"] and "no such.gguf" in cases["taps[absent]"]["message"]
    assert (cases["taps[fine]"]["outcome"], cases["taps[fine]"]["device"]) == ("passed", "cpu")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_list_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "l").write_text('[big]\r\nmodel = "é x.gguf"\r\nrefset = "-s"\r\n', encoding=encoding)
    [entry] = read_gate_list(tmp_path / "l")
    assert (entry.arguments, len(entry.gates)) == (("--model=é x.gguf", "--refset=-s"), 4)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no model"),
        ("[a", "not TOML"),
        ('model = "x"', "not a table"),
        ('[a]\nmodle = "x"', "unknown key 'modle'"),
        ('[a]\nargs = "-c 4"', "list of strings"),
        ("[a]\ngates = []", "must name some"),
        ('[a]\ngates = ["tap"]', "must name some"),
    ],
)
def test_bad_list_is_refused(tmp_path, text, cause):
    (tmp_path / "l").write_text(text)
    with pytest.raises(BadInput, match=cause):
        read_gate_list(tmp_path / "l")
