"""compute-sanitizer on the kernels as they really run. It comes with the CUDA toolkit, and must be on the PATH."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tapgate.gates.awkward import sizes
from tapgate.tools.fixture import tiny_model

pytestmark = pytest.mark.needs_gpu
FOUND = 86  # the exit code asked for when the sanitizer reports anything


@pytest.fixture(scope="module")
def sanitize(tmp_path_factory, device):
    program = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if program is None:
        pytest.skip("compute-sanitizer is not installed")
    model = tiny_model(tmp_path_factory.mktemp("sanitizer") / "awkward.gguf", realistic=True, **sizes(device))

    def run(tool, *fault):
        flags = [f"--tool={tool}", f"--error-exitcode={FOUND}", "--kernel-name", "regex=^[a-z_]+_kernel$"]
        flags += ["--padding=512"] * (tool == "memcheck")
        script = [sys.executable, "-P", Path(__file__).with_name("sanitized_run.py"), model.path, *fault]
        env = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        return subprocess.run([program, *flags, *script], env=env, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_sanitizer_finds_nothing_in_a_prefill_and_a_drafted_decode(sanitize, tool):
    done = sanitize(tool)
    assert done.returncode == 0 and "kept" in done.stdout, done.stdout[:4000] + done.stderr[-2000:]


def test_memcheck_finds_a_store_past_a_buffer(sanitize):
    done = sanitize("memcheck", "overrun")
    assert "Invalid __global__ write" in done.stdout and "place_kernel" in done.stdout, done.stdout[:4000]
