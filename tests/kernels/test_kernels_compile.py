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
