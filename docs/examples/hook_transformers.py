"""Gate a transformers model that is already loaded, such as one with kernels of your own in it.

    python docs/examples/hook_transformers.py [f32|bf16]

The weights come from the embedded GGUF file, so this needs only transformers.
"""

import sys

import torch
from gguf_in_transformers import load

from tapgate.gates import assert_taps
from tapgate.refsets import Recorder
from tapgate.refsets.defaults import MODEL
from tapgate.tools import adapters

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
TOKENS = [321, 754, 360, 14, 631, 314, 261, 336, 294, 16, 400, 455, 631, 16, 400, 201]


def record(precision: str) -> Recorder:
    network = load(MODEL, DTYPES[precision])  # replace or patch its modules here
    return adapters.record(network, MODEL, TOKENS)


if __name__ == "__main__":
    for precision in sys.argv[1:] or DTYPES:
        assert_taps(record(precision), MODEL)
        print(f"transformers in {precision}: pass")
