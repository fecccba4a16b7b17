"""Record speculative decoding's hard cases: a rejection, a multi-row keep, and then a plain pass.

    python docs/examples/record_rollbacks.py

The engine is transformers' Qwen3.5 model. Each step declares how many of its rows were kept. The oracle builds the
state, the conv window and the KV cache from those rows alone, so a faulty rollback fails in the step after it.
"""

from collections.abc import Callable

import torch
from gguf_in_transformers import load
from hook_transformers import TOKENS
from transformers import DynamicCache

from tapgate.gates import assert_taps
from tapgate.refsets import Recorder
from tapgate.refsets.defaults import MODEL
from tapgate.tools.adapters import hooked

DEPTH = 2


@torch.no_grad()
def record(roll_back: Callable[[DynamicCache, int], None] = DynamicCache.crop) -> Recorder:
    network = load(MODEL, torch.float32)
    cache = DynamicCache(config=network.config)
    cache.activate_past_recording(recurrent_states_to_keep=DEPTH)
    wrong = 7
    passes = [
        (TOKENS[:8], 8),  # the prompt
        ([TOKENS[8], wrong, wrong], 1),  # both proposals are rejected
        ([TOKENS[9], TOKENS[10], wrong], 2),  # the first is accepted
        ([TOKENS[11]], 1),  # a plain pass, which must start from the second row's state
    ]
    with hooked(network, MODEL) as recorder:
        for tokens, keep in passes:
            with recorder.step(tokens):
                network(torch.tensor([tokens]), cache=cache)
            recorder.keep(keep)  # an engine learns this only from the pass's logits
            roll_back(cache, keep - len(tokens))
    return recorder


if __name__ == "__main__":
    assert_taps(record(), MODEL)
    print("a rejection, a multi-row keep and a plain pass: pass")
