import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tapgate.kernels


@pytest.mark.parametrize("capability", [80, 90, 120])
def test_every_kernel_compiles_and_fits_in_shared_memory(capability):
    command = [sys.executable, "-P", "-m", "tapgate.tools.compile_check", str(capability)]
    done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    sources = "".join(path.read_text() for path in Path(tapgate.kernels.__file__).parent.rglob("*.py"))
    defined = set(re.findall(r"^def (\w+_kernel)\(", sources, re.MULTILINE))
    assert {line.split()[1] for line in done.stdout.splitlines()} == defined


VARIANTS = """
import sys, triton
from tapgate.model.device import INTERPRETER
from tapgate.model.engine.engine import Engine
from tapgate.model.memory.plan import Setup
from tapgate.tools.compile_check import compiling
from tapgate.tools.fixture import tiny_model

asked = set()
triton.JITFunction._do_compile = lambda kernel, key, *_: asked.add((kernel.__name__, key))  # and compile nothing
engine = Engine(tiny_model(sys.argv[1]), Setup(ctx=700, depth=1, chunk=512), INTERPRETER)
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
