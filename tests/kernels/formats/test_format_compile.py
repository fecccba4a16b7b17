import os
import subprocess
import sys

from tapgate.kernels.formats.layouts import LAYOUTS

SCRIPT = """
import torch
from tapgate.kernels.linear.embed import embed
from tapgate.kernels.formats.packed import pack
from tapgate.model.files.gguf.types import TYPES, row_bytes
from tapgate.tools.runner.compiling import compiling

for type in TYPES:
    matrix = pack(torch.zeros(1, row_bytes(type, 2048), dtype=torch.uint8), type, 2048)
    with compiling(90) as kernels:
        embed(matrix, torch.zeros(1, dtype=torch.int32), torch.empty(1, 2048))
    print(type, "sm_90" in kernels[0][1].asm["ptx"])
"""


def test_every_decoder_compiles_for_a_gpu():
    """The compiler refuses much that the interpreter takes, and it sees the branches that only a GPU runs."""
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, "-P", "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert set(done.stdout.splitlines()) == {f"{type} True" for type in LAYOUTS}
