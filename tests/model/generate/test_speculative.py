from dataclasses import replace

import pytest
import torch

from tapgate.gates.sampling.gate import HOT
from tapgate.model.engine.config import EngineConfig
from tapgate.model.engine.engine import Engine
from tapgate.model.errors import BadInput
from tapgate.model.generate.speculative import DRAFTED, PLAIN, Decoder


def test_the_decoder_refuses_a_pass_that_cannot_run(narrow, device):
    decoder = Decoder(Engine(narrow, EngineConfig(ctx=4, slots=2, depth=2), device))
    decoder.start(0, [1, 2])
    for kinds, depth, cause in (
        ({1: PLAIN}, 0, "no text"),
        ({0: DRAFTED}, 2, "too little context"),
        ({0: DRAFTED}, 3, "up to 2"),
    ):
        with pytest.raises(BadInput, match=cause):
            decoder.step(kinds, depth)


def test_leaving_a_run_early_loses_no_pass(narrow, device):
    decoder = Decoder(Engine(narrow, EngineConfig(ctx=16, depth=1), device))
    text = decoder.start(0, [1, 2])
    for _ in decoder.run(depth=0):
        break
    assert text.position == int(decoder.engine.caches.lengths[0]) == 4


@pytest.mark.needs_gpu
def test_a_pass_is_one_graph_and_allocates_nothing(narrow, device):
    decoder = Decoder(Engine(narrow, EngineConfig(ctx=64, depth=3), device))
    decoder.start(0, [1, 2], replace(HOT, top_k=0))
    decoder.step({0: DRAFTED})
    decoder.feed = None  # a replay runs no Python
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    assert all(decoder.step({0: DRAFTED}) for _ in range(5))
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
