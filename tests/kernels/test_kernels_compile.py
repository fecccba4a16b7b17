import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import tapgate.kernels
from tapgate.tools import compile_check


def compiled(*args):
    command = [sys.executable, "-P", "-m", "tapgate.tools.compile_check", *map(str, args)]
    done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    return [line.split()[1] for line in done.stdout.splitlines()]


@pytest.mark.parametrize("capability", [90, 120])  # CI's own step adds sm_80, and sm_89, which has sm_86's limit
def test_every_kernel_compiles_and_fits_in_shared_memory(capability):
    sources = "".join(path.read_text() for path in Path(tapgate.kernels.__file__).parent.rglob("*.py"))
    defined = set(re.findall(r"^def (\w+_kernel)\(", sources, re.MULTILINE))
    assert set(compiled(capability)) == defined


def test_the_widest_type_fits_in_an_rtx_4090():
    assert compiled("--type", "F32", 89).count("matmul_kernel") == 2  # dense, and for routed experts


def test_a_kernel_past_the_limit_fails_the_check(monkeypatch):
    monkeypatch.setattr(compile_check, "shared_memory", lambda capability, kind: [("a_kernel", 100 << 10)])
    codes = [CliRunner().invoke(compile_check.main, [capability]).exit_code for capability in ("80", "86", "89")]
    assert codes == [0, 1, 1]


VARIANTS = """
import sys, triton
from tapgate.model.device import INTERPRETER
from tapgate.model.engine.engine import Engine
from tapgate.model.engine.config import EngineConfig
from tapgate.tools.runner.compiling import compiling
from tapgate.tools.fixture import tiny_model

asked = set()
triton.JITFunction._do_compile = lambda kernel, key, *_: asked.add((kernel.__name__, key))  # and compile nothing
engine = Engine(tiny_model(sys.argv[1]), EngineConfig(ctx=700, depth=1, chunk=512), INTERPRETER)
with compiling(90):
    for length in (37, 1, 2, 16, 256, 512, 513, 700):
        engine.prefill(0, [1] * length)
        print(len(asked))
"""


def test_no_prompt_length_asks_for_another_kernel(tmp_path):
    command = [sys.executable, "-P", "-c", VARIANTS, str(tmp_path / "m.gguf")]
    done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    first, *later = map(int, done.stdout.split())
    assert first > 10 and later == [first] * 7
