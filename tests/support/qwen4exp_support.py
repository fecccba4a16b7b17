"""A small qwen4exp, and steps that pass its sparse threshold of 11 tokens, roll back and chain the draft."""

import random

from oracle_support import step

from tapgate.tools.fixture import tiny_model

SMALL = {"width": 64, "head_dim": 32, "delta_dim": 16, "expert_width": 32, "ffn_width": 32}
TOKENS = random.Random(0).sample(range(500), 60)
STEPS = [
    step("trunk", 0, TOKENS[:29]),
    step("draft", 0, TOKENS[:29]),
    step("draft", 29, TOKENS[29:30], keep=0),
    step("draft", 30, TOKENS[30:31], keep=0, chained=True),
    step("draft", 31, TOKENS[31:32], keep=0, chained=True),
    step("trunk", 29, TOKENS[29:33], keep=1),
    step("trunk", 30, TOKENS[40:46]),
]


def small_qwen4exp(folder, **changes):
    return tiny_model(folder / "qwen4exp.gguf", "F32", architecture="qwen4exp", **SMALL | changes)


def is_layer_output(name):
    return name.startswith(("l_out", "mtp_post_ffn"))
