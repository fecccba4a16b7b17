"""The frame around the gates: flags, exit codes, locks and the time limit. The gates and GPUs are stand-ins."""

import json
import os
import signal
import subprocess
import sys
from xml.etree import ElementTree

import joblib
import pytest
from ci_support import TAPGATE, run, stand_in_env

from tapgate.refsets.defaults import MODEL


@pytest.fixture
def gate(tmp_path):
    def start(*arguments, **settings):
        return run([*TAPGATE, "gate", *arguments], env=stand_in_env(tmp_path / "locks", **settings), cwd=tmp_path)

    return start


@pytest.fixture
def hanging(tmp_path):
    """A run that holds GPU 0."""
    env = stand_in_env(tmp_path / "locks", gpus=2, taps="hang")
    with subprocess.Popen([*TAPGATE, "gate"], env=env, stderr=subprocess.PIPE, text=True) as process:
        assert "hanging\n" in process.stderr
        yield process
        process.kill()


def test_default_run_is_four_gates_and_says_where_it_ran(gate):
    done = gate("--json", "-c", "64", "--room", "1.5G", "--mtp", "2")
    report = json.loads(done.stdout)
    assert (done.returncode, report["verdict"], report["device"], report["first_failure"]) == (0, "pass", "cpu", None)
    assert [clause["gate"] for clause in report["clauses"]] == ["taps", "schedule", "sampling", "placement"]
    assert report["clauses"][0]["detail"] == f"ctx 64 room {3 << 29} depth 2 set True"
    assert "llama.cpp" in report["provenance"]["refset"]["producer"]
    assert "interpreter" in done.stderr


def test_failure_is_exit_1_and_later_gates_still_run(gate, tmp_path):
    done = gate("taps", "sampling", "--junit", "new folder/j.xml", "--html", "r.html", taps="fail", gpus=1)
    assert done.returncode == 1
    assert done.stdout.splitlines()[-2:] == [
        "FAIL z-0 step 1 row 2: error 1, band 0.1",
        "verdict: fail on Stand-in GPU (1 failed, 1 passed)",
    ]
    assert ElementTree.parse(tmp_path / "new folder/j.xml").getroot().get("failures") == "1"
    assert "z-0 step 1 row 2" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["--device", "cuda"], 69, "no CUDA GPU"),
        (["--demand-card", "--device", "cpu"], 2, "requires a GPU"),
        (["--device", "tpu"], 2, "unknown device"),
        (["tap"], 2, "'tap' is not one of"),
        (["taps", "--checkpoint", "."], 2, "goes with the weights gate"),
        (["-m", "absent.gguf"], 2, "absent.gguf"),
        (["-m", MODEL, "-hf", "a/b"], 2, "give one"),
        (["--refset", "absent"], 2, "no such folder"),
        (["--room", "lots"], 2, "lots"),
        (["--html", "."], 2, "is a folder"),
        (["--html", "r", "--junit", "./r"], 2, "both name"),
    ],
)
def test_refusal_names_its_cause_before_any_gate(gate, arguments, code, cause):
    done = gate(*arguments)
    assert (done.returncode, done.stdout) == (code, "")
    assert cause in done.stderr and "Traceback" not in done.stderr


def test_report_never_replaces_a_model(gate, tmp_path):
    (tmp_path / "m").write_bytes(b"GGUF and so on")
    assert gate("--html", "m").returncode == 2
    assert (tmp_path / "m").read_bytes() == b"GGUF and so on"


def test_console_script_demands_a_gpu(tmp_path):
    script = [sys.executable, "-P", "-c", "from tapgate.tools.cli import gate_on_gpu; gate_on_gpu()", "--json"]
    without = run(script, env=stand_in_env(tmp_path))
    assert without.returncode == json.loads(without.stdout)["exit_code"] == 69
    assert json.loads(run(script, env=stand_in_env(tmp_path, gpus=1)).stdout)["device"] == "cuda:0"


@pytest.mark.parametrize(
    ("error", "code", "traceback"),
    [
        ("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has", 2, False),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", 75, False),
        ("a bug of ours", 1, True),
    ],
)
def test_only_a_bug_shows_a_traceback(gate, error, code, traceback):
    done = gate("taps", taps=f"raise:{error}")
    assert (done.returncode, "Traceback" in done.stderr) == (code, traceback)


def test_closed_pipe_is_quiet(tmp_path):
    read, write = os.pipe()
    os.close(read)
    done = subprocess.run([*TAPGATE, "gate"], env=stand_in_env(tmp_path), stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert done.returncode == 141
    assert b"Error" not in done.stderr


def test_interrupt_is_exit_130(hanging):
    hanging.send_signal(signal.SIGINT)
    assert (hanging.stderr.read(), hanging.wait()) == ("tapgate: interrupted\n", 130)


def test_held_gpu_is_exit_75_until_its_holder_dies(gate, hanging):
    busy = gate("taps", "--wait", "1", gpus=2)
    assert (busy.returncode, busy.stdout) == (75, "")
    assert "waiting up to 1 s" in busy.stderr
    assert gate("taps", "--wait", "0", "--device", "cuda:1", gpus=2).returncode == 0
    hanging.kill()
    assert gate("taps", gpus=2).returncode == 0


def test_hung_gate_is_stopped_and_reported(gate, tmp_path):
    done = gate("taps", "sampling", "--time-limit", "2", "--json", "--junit", "j.xml", sampling="hang")
    report = json.loads(done.stdout)
    assert done.returncode == 1
    assert [(clause["name"], clause["verdict"]) for clause in report["clauses"]] == [
        ("taps_holds", "pass"),
        ("ends_within_time_limit", "fail"),
    ]
    assert "in run (sitecustomize.py" in report["first_failure"]["message"]
    assert ElementTree.parse(tmp_path / "j.xml").getroot().get("failures") == "1"


def test_a_refused_gate_does_not_lose_the_gates_before_it(gate, tmp_path):
    done = gate("taps", "sampling", "--html", "r.html", "--json", sampling="refuse")
    report = json.loads(done.stdout)
    assert done.returncode == report["exit_code"] == 2 and f"tapgate: {report['error']}" in done.stderr
    assert [clause["verdict"] for clause in report["clauses"]] == ["pass", "fail"]
    assert "sampling could not run" in (tmp_path / "r.html").read_text()


def test_gpu_tests_alone_needs_a_gpu(gate):
    assert [gate("gpu-tests", gpus=gpus).returncode for gpus in (0, 1)] == [69, 0]


two_cores = pytest.mark.skipif(joblib.cpu_count() < 2, reason="gates run in parallel only on two cores")


@two_cores
def test_on_a_cpu_gates_run_in_parallel_and_are_reported_in_order(gate):
    done = gate("--json", taps="await:made", placement="edit:made")
    gates = [clause["gate"] for clause in json.loads(done.stdout)["clauses"]]
    assert (done.returncode, gates) == (0, ["taps", "schedule", "sampling", "placement"])


@two_cores
@pytest.mark.parametrize(
    ("action", "code", "said"), [("refuse", 2, "under a floor"), ("die", 2, "was killed"), ("raise:a bug", 1, "in run")]
)
def test_a_gate_that_ends_badly_stops_the_one_beside_it(gate, action, code, said):
    done = gate("taps", "sampling", taps=action, sampling="hang")
    assert (done.returncode, "Traceback" in done.stderr) == (code, code == 1)
    assert said in done.stderr


@two_cores
@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_gates_in_parallel_end_with_their_command(tmp_path, stop, code):
    """The pipe closes only once every process that holds it has ended."""
    env = stand_in_env(tmp_path, taps="hang", schedule="hang")
    with subprocess.Popen([*TAPGATE, "gate"], env=env, stderr=subprocess.PIPE, text=True) as process:
        assert "hanging\n" in process.stderr and "hanging\n" in process.stderr
        process.send_signal(stop)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == code
