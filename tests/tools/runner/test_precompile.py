import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import joblib
import pytest
import torch

from tapgate.gates.request import Request
from tapgate.model.device import INTERPRETER, Device
from tapgate.model.errors import BadInput
from tapgate.model.file import open_model
from tapgate.refsets.defaults import MODEL
from tapgate.tools.runner import precompile, process_pool

GPU = Device("cuda:0", "a GPU")

# Prints how many kernels the workers ask for, that count after a part of the taps gate and after the placement gate's
# run with a cache, and whether the first two kernels are in the disk cache.
AFTERWARDS = """
import triton
from tapgate.gates.taps import bitwise
from tapgate.model.device import INTERPRETER
from tapgate.model.engine.config import EngineConfig
from tapgate.model.engine.engine import Engine
from tapgate.model.file import open_model
from tapgate.model.generate.speculative import Decoder
from tapgate.refsets.defaults import MODEL
from tapgate.tools.runner.compiling import compiling, launch_sampled_pass
from tapgate.tools.runner.compile_worker import launch_offloaded_passes, launch_passes

asked, hits, do_compile = set(), [], triton.JITFunction._do_compile
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)

def first_two(kernel, key, *rest):
    asked.add((kernel.__name__, key))
    return do_compile(kernel, key, *rest) if len(hits) < 2 else None

triton.JITFunction._do_compile = first_two
with compiling(90):
    launch_passes(open_model(MODEL))
    launch_offloaded_passes(open_model(MODEL))
    ahead = len(asked)
    cached = EngineConfig(depth=2, chunk=256, n_cpu_moe=2, cached_experts=open_model(MODEL).spec.experts)
    launch_sampled_pass(Decoder(Engine(open_model(MODEL), cached, INTERPRETER)), 1, 2)
    list(bitwise.clauses(Engine(open_model(MODEL), EngineConfig(ctx=67, slots=2, depth=4), INTERPRETER), 0))
print(ahead, len(asked), *hits)
"""


@pytest.fixture
def on_a_gpu(monkeypatch, tmp_path):
    """A request, and the progress lines that it is given."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    monkeypatch.setenv(precompile.JOBS, "2")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    lines = []
    return Request(open_model(MODEL), GPU, progress=lines.append), lines


def test_workers_leave_in_the_disk_cache_what_a_gate_asks_for(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    for number in range(2, 1000):  # as if other workers had taken all but two
        (tmp_path / str(number)).touch()
    notices = []
    precompile.run_workers(2, [90, tmp_path, MODEL, ""], notices.append)
    assert notices == [] and len(list(tmp_path.glob("cache/*/*.cubin"))) == 2

    command = [sys.executable, "-P", "-c", AFTERWARDS]
    done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    ahead, in_all, *hits = done.stdout.split()
    assert int(in_all) == int(ahead) > 50 and hits == ["True", "True"]


def test_workers_are_given_the_gpu_and_both_models(on_a_gpu, monkeypatch, tmp_path):
    runs = []
    monkeypatch.setattr(precompile, "run_workers", lambda count, arguments, notice: runs.append((count, *arguments)))
    precompile.precompile(replace(on_a_gpu[0], awkward=tmp_path))
    [(count, capability, _claims, *models)] = runs
    assert (count, capability, models) == (2, 89, [MODEL, "", tmp_path, ""])


@pytest.mark.parametrize(
    ("script", "said"),
    [("echo no ptxas; exit 3", "exit code 3; no ptxas"), ("exec sleep 600", "stopped after"), (None, "No such file")],
)
def test_a_failure_is_only_a_notice(script, said, on_a_gpu, monkeypatch, tmp_path):
    request, lines = on_a_gpu
    python = tmp_path / "python"
    if script:
        python.write_text(f"#!/bin/sh\n{script}\n")
        python.chmod(0o755)
    if said == "stopped after":
        monkeypatch.setattr(precompile, "LIMIT_SECONDS", 0)
    monkeypatch.setattr(sys, "executable", str(python))
    precompile.precompile(request)
    assert "not compiled ahead" in lines[-1] and said in lines[-1]
    assert not list(tmp_path.glob("cache/*"))  # so the next run tries again


def test_nothing_starts_on_a_cpu_with_a_large_model_or_when_turned_off(on_a_gpu, monkeypatch):
    request, lines = on_a_gpu
    monkeypatch.setattr(precompile, "run_workers", lambda *_: lines.append("started"))
    precompile.precompile(replace(request, device=INTERPRETER))
    with monkeypatch.context() as patch:
        patch.setattr(process_pool, "PARALLEL_BYTES", 0)
        precompile.precompile(request)
    monkeypatch.setenv(precompile.JOBS, "0")
    precompile.precompile(request)
    assert lines == []


def test_a_cache_is_filled_once_for_each_set_of_models(on_a_gpu, monkeypatch, tmp_path):
    runs, first = [], on_a_gpu[0]
    monkeypatch.setattr(precompile, "run_workers", lambda count, arguments, notice: not runs.append(len(arguments)))
    for request in (first, first, replace(first, awkward=tmp_path)) * 2:
        precompile.precompile(request)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "empty"))
    precompile.precompile(first)
    assert runs == [4, 6, 4]


@pytest.mark.parametrize(("cores", "gib", "started"), [(64, 128, [16]), (8, 128, [8]), (8, 7, [3]), (1, 128, [])])
def test_the_default_follows_the_cores_and_the_memory(cores, gib, started, on_a_gpu, monkeypatch):
    runs = []
    monkeypatch.delenv(precompile.JOBS)
    monkeypatch.setattr(joblib, "cpu_count", lambda: cores)
    monkeypatch.setattr(precompile, "free_host_memory", lambda: gib << 30)
    monkeypatch.setattr(precompile, "run_workers", lambda count, *_: runs.append(count))
    precompile.precompile(on_a_gpu[0])
    assert runs == started


def test_a_count_that_is_no_number_is_refused(on_a_gpu, monkeypatch):
    monkeypatch.setenv(precompile.JOBS, "many")
    with pytest.raises(BadInput, match="must be a number of processes, not 'many'"):
        precompile.precompile(on_a_gpu[0])


KEYS = """
import sys
from contextlib import nullcontext
from tapgate.gates.mutants.kernel_edit import edit_kernel, kernel_functions
from tapgate.kernels.runtime.launch import intercept, launch

kernels = {name: kernel for name, kernel in kernel_functions().items() if name.endswith("_kernel")}
fault = edit_kernel("side_by_side", "range(7)", "range(8)")() if "edited" in sys.argv else nullcontext()
with fault, intercept(lambda call, proceed: None):
    launch(None, (1,))
print(sorted((name, kernels[name].cache_key) for name in sorted(kernels, reverse="backwards" in sys.argv)))
"""


def test_a_kernels_key_in_the_disk_cache_does_not_depend_on_what_ran_before():
    """It is Triton 3.6 that needs help with this, so the test takes the one that `.ci/engines` installs."""
    tested = Path(__file__).parents[3] / ".venv" / "triton-3.6"
    path = os.pathsep.join(filter(None, [str(tested), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": path}
    first, *others = (
        subprocess.check_output([sys.executable, "-P", "-c", KEYS, how], env=env)
        for how in ("forwards", "backwards", "edited")
    )
    assert b"project_kernel" in first and others == [first, first]
