import json
import os
from pathlib import Path

import pytest

from tapgate.model.device import INTERPRETER
from tapgate.model.errors import Absent
from tapgate.tools.bench import llama_cpp
from tapgate.tools.bench.llama_cpp import LlamaPrograms, Offload
from tapgate.tools.bench.results import LLAMA_BENCH, LLAMA_SERVER, Figure, Results
from tapgate.tools.bench.workload import Workload

WORK = Workload(vocab=100, contexts=(0, 8), depths=(2,), prefill=16, slots=1, tokens=4, repeats=2)


def measure(folder, depths=(0, 2), n_cpu_moe=0):
    results = Results("m", "cpu", "random")
    whole = LlamaPrograms(folder, Path("m.gguf"), None, INTERPRETER, WORK.contexts, depths).measure(
        WORK, [Offload(n_cpu_moe)], results, str
    )
    return whole, results, [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def assert_all_ended(log):
    for pid in (entry["pid"] for entry in log if "pid" in entry):
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_reads_both_programs_and_starts_the_server_once_a_depth(llama, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_N_PARALLEL", "9")
    whole, results, log = measure(llama, n_cpu_moe=3)
    assert whole and not results.notices
    assert results.best_prefill(LLAMA_BENCH, 16, False).tokens_per_s == Figure(2000, 1000, 3000, 3)
    assert [case.tokens_per_s.median for case in results.decodes(LLAMA_BENCH)] == [100, 92]
    drafted = results.best_drafted(LLAMA_SERVER, 8)
    assert (drafted.depth, drafted.tokens_per_s.median, drafted.acceptance) == (2, 100, 0.75)
    assert results.best_prefill(LLAMA_SERVER, 16, True).tokens_per_s.median == 600

    starts = [entry for entry in log if "argv" in entry]
    commands = [" ".join(entry["argv"]) for entry in starts]
    assert [command.split()[0] for command in commands] == [LLAMA_BENCH] * 2 + [LLAMA_SERVER] * 2
    assert all("-ncmoe 3" in command for command in commands) and not any(entry["flags"] for entry in starts)
    assert "--spec-type" not in commands[2] and "--spec-type draft-mtp --spec-draft-n-max 2" in commands[3]
    assert "--host 127.0.0.1" in commands[3]
    prompts = [entry["request"]["prompt"] for entry in log if "request" in entry]
    assert all(WORK.prompt(*case) in prompts for case in ((0, 0), (0, 1), (8, 0), (16, 0)))
    assert_all_ended(log)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("no model", "failed to load model"),
        ("garbage", "cannot read its output"),
        ("refuses", "answered 400"),
        ("aborts", "llama-server failed"),
        ("no drafts", "made no drafts"),
    ],
)
def test_a_failing_program_is_named_and_stopped(llama, monkeypatch, fault, cause):
    monkeypatch.setenv("STAND_IN_FAULT", fault)
    whole, results, log = measure(llama, depths=(2,))
    assert not whole
    assert all(cause in notice for notice in results.notices) and results.notices
    assert bool(results.decode) == (fault != "no model")
    assert_all_ended(log)


@pytest.mark.parametrize("variable", ["HOME", "XDG_CONFIG_HOME"])
def test_the_users_settings_do_not_reach_the_baseline(llama, tmp_path, monkeypatch, variable):
    (tmp_path / ".config/llama.cpp").mkdir(parents=True)
    (tmp_path / ".config/llama.cpp/config.ini").write_text("[*]\ncache-type-k = q4_0\n")
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setenv(variable, str(tmp_path if variable == "HOME" else tmp_path / ".config"))
    monkeypatch.setenv("GGML_CUDA_DISABLE_GRAPHS", "1")
    assert [entry["flags"] for entry in measure(llama, depths=(0,))[2] if "argv" in entry] == [[]] * 3


def test_the_machines_config_cannot_be_turned_off_so_it_is_named(llama, tmp_path, monkeypatch):
    (config := tmp_path / "config.ini").write_text("[*]\nthreads = 1\n")
    monkeypatch.setattr(llama_cpp, "SYSTEM_CONFIG", config)
    whole, results, _ = measure(llama, depths=(0,))
    assert whole and [str(config) in notice for notice in results.notices] == [True]


def test_a_missing_program_is_absent(llama):
    (llama / LLAMA_SERVER).unlink()
    with pytest.raises(Absent, match="no program llama-server"):
        measure(llama)
    assert measure(llama, depths=())[0]
