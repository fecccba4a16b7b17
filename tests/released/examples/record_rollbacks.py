"""Record speculative decoding's hard cases: a rejection, a multi-row keep, and then a plain pass.

    python docs/examples/record_rollbacks.py

The engine is transformers' Qwen3.5 model. Each step declares how many of its rows were kept. The oracle builds the
state, the conv window and the KV cache from those rows alone, so a faulty rollback fails in the step after it.
"""

from collections.abc import Callable

import torch
from gguf_in_transformers import load
from hook_transformers import ORDERS, TOKENS, hook
from transformers import DynamicCache

from tapgate.gates import assert_taps
from tapgate.refsets import Recorder
from tapgate.refsets.defaults import MODEL

DEPTH = 2


@torch.no_grad()
def record(roll_back: Callable[[DynamicCache, int], None] = DynamicCache.crop) -> Recorder:
    model = load(MODEL, torch.float32)
    recorder = Recorder("f32", state="f32", kv="f32", name="transformers")
    hook(model, recorder)
    cache = DynamicCache(config=model.config)
    cache.activate_past_recording(recurrent_states_to_keep=DEPTH)

    def run(tokens: list[int], keep: int) -> None:
        with recorder.step(tokens):
            model(torch.tensor([tokens]), cache=cache)
        recorder.keep(keep)  # an engine learns this only from the pass's logits
        roll_back(cache, keep - len(tokens))

    wrong = 7
    run(TOKENS[:8], keep=8)  # the prompt
    run([TOKENS[8], wrong, wrong], keep=1)  # both proposals are rejected
    run([TOKENS[9], TOKENS[10], wrong], keep=2)  # the first is accepted
    run([TOKENS[11]], keep=1)  # a plain pass, which must start from the second row's state
    return recorder


if __name__ == "__main__":
    assert_taps(record(), MODEL, names=ORDERS)
    print("a rejection, a multi-row keep and a plain pass: pass")
