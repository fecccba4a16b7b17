import importlib
import os
import subprocess
import sys
import sysconfig
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner
from triton.runtime.errors import OutOfResources, PTXASError

from tapgate.model.device import CPU, find_device, select_device
from tapgate.model.engine.engine import Engine
from tapgate.refsets.defaults import REFSET
from tapgate.tools.cli import main

ENGINE_COMMANDS = [["gate"], ["generate", "-p", "a"], ["bench"]]


@pytest.fixture
def gpu(monkeypatch):
    """What torch says of one GPU. A test changes the fields."""
    found = SimpleNamespace(name="Some GPU", capability=(8, 6), is_integrated=0, built=["sm_75", "sm_80", "sm_90a"])
    answers = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "get_device_properties": lambda index: found,
        "get_device_name": lambda index: found.name,
        "get_device_capability": lambda index: found.capability,
        "get_arch_list": lambda: found.built,
        "set_device": lambda name: None,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.delenv("CC", raising=False)
    return found


def absent(*args):
    done = CliRunner().invoke(main, list(args))
    assert done.exit_code == 69, done.output
    return done.stderr


def test_a_working_gpu_is_taken(gpu):
    gpu.is_integrated = 1
    device = select_device()
    assert (device.name, device.description, device.unified) == ("cuda:0", "Some GPU", True)
    assert find_device() == device and find_device("cpu") == CPU


@pytest.mark.parametrize("command", ENGINE_COMMANDS, ids=lambda command: command[0])
def test_an_old_gpu_is_absent_for_the_engine(gpu, command):
    gpu.capability = (7, 5)
    said = absent(*command)
    assert "Some GPU has compute capability 7.5" in said and "--device cpu" in said


@pytest.mark.parametrize(("capability", "cause"), [((6, 1), "capability 6.1"), ((12, 0), "no kernels for Some GPU")])
def test_the_oracle_falls_back_to_the_cpu_unless_the_gpu_is_named(gpu, capability, cause):
    gpu.capability = capability
    assert not find_device().is_gpu and cause in find_device().notice
    assert find_device("cuda").is_gpu


def test_compare_runs_on_the_cpu_beside_an_old_gpu(gpu, monkeypatch):
    def stop(taps, model, device, **options):
        sys.exit(f"judging on {device}")

    gpu.capability = (7, 0)
    monkeypatch.setattr(importlib.import_module("tapgate.gates.compare"), "compare", stop)
    assert "judging on cpu" in CliRunner().invoke(main, ["compare", str(REFSET)]).output


def test_a_gpu_newer_than_torch_is_absent_unless_torch_has_ptx(gpu):
    gpu.capability = (12, 0)
    assert "install a build of torch" in absent("gate")
    gpu.built.append("compute_90")
    assert select_device().is_gpu


def test_a_missing_compiler_is_absent(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "there is no C compiler: install gcc" in absent("gate")
    monkeypatch.setenv("CC", "gcc-4")
    assert "CC=gcc-4 is not a program" in absent("gate")


def test_a_missing_python_h_is_absent_unless_the_compiler_finds_one(gpu, tmp_path, monkeypatch):
    include = sysconfig.get_paths()["include"]
    paths = sysconfig.get_paths() | {"include": str(tmp_path)}
    monkeypatch.setattr(sysconfig, "get_paths", lambda *args, **kwargs: paths)
    for variable in ("CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(variable, raising=False)
    said = absent("gate")
    assert "cannot include Python.h" in said and f"python3.{sys.version_info.minor}-dev" in said
    monkeypatch.setenv("CPATH", include)
    assert select_device().is_gpu


@pytest.mark.parametrize(
    ("error", "cure"),
    [
        (OutOfResources(131072, 101376, "shared memory"), "Required: 131072, Hardware limit: 101376): use Triton"),
        (PTXASError("ptxas fatal : Value 'sm_121a' is not defined for option 'gpu-name'"), "TRITON_PTXAS_PATH"),
        (AssertionError("libcuda.so cannot found!\nPlease make sure GPU is set up"), "TRITON_LIBCUDA_PATH"),
        (RuntimeError("CUDA error: no kernel image is available for execution on the device"), "build of torch"),
    ],
)
def test_a_limit_that_shows_during_a_run_is_absent(small, monkeypatch, error, cure):
    def fail(*args):
        raise error

    monkeypatch.setattr(Engine, "__init__", fail)
    assert cure in absent("gate", "placement", "-m", str(small.path))


def test_commands_without_an_engine_need_no_triton_and_no_proc(tmp_path):
    script = """
import sys
sys.modules["triton"] = None
from tapgate.model.device import find_device
from tapgate.model.memory import available
from tapgate.tools.cli import main
available._read = lambda path: ""  # as on macOS, which has neither /proc nor cgroups
print(find_device("cpu").description)
main(["fixture", sys.argv[1], "--preset", "tiny", "--realistic"], standalone_mode=False)
main(["plan", "-m", sys.argv[1]], standalone_mode=False)
"""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-P", "-c", script, str(tmp_path / "m.gguf")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("CPU\nwrote") and "unknown" in done.stdout
