import random
from contextlib import closing

import pytest
import torch

from tapgate.kernels.moe import cache as kernels
from tapgate.kernels.moe.cache import ExpertCache, fetch
from tapgate.model.engine.config import EngineConfig
from tapgate.model.engine.engine import Engine
from tapgate.model.generate.speculative import DRAFTED, PLAIN, Decoder
from tapgate.tools.fixture import tiny_model

EXPERTS = 5
KINDS = (("Q4_K", "Q4_K", "Q6_K"), ("Q8_0", "F16", "Q4_K"), ("Q2_K", "Q5_K", "Q8_0"))  # of each block


class Fetcher:
    def __init__(self, b, entries, experts=EXPERTS, rows=(3, 3, 70)):
        self.b, self.experts = b, experts
        self.blocks = [
            [b.matrix(kind, experts * count, 256)[0] for kind, count in zip(kinds, rows, strict=True)]
            for kinds in KINDS
        ]
        widths = [max(matrix.expert_words(experts) for matrix in role) for role in zip(*self.blocks, strict=True)]
        tables = [(len(KINDS), experts), (entries,), (entries,), (1 + experts,)]
        self.cache = ExpertCache(
            tuple(b.poison(entries, width, dtype=torch.int32) for width in widths),
            *(torch.zeros(shape, dtype=torch.int32, device=b.device) for shape in tables),
            torch.zeros(3, dtype=torch.int64, device=b.device),
        )

    def __call__(self, block, chosen, streaming=False):
        """Checks every chosen expert's words, and returns the experts that were copied."""
        for held in fetch(self.cache, block, self.blocks[block], self.b.ints(chosen), streaming):
            true = held.words.view(self.experts, -1)[chosen]
            assert torch.equal(held.source[held.entry_of[chosen].long(), : true.shape[1]], true)
        count, *copied = self.cache.missing.tolist()
        return copied[:count]


@pytest.mark.parametrize(("experts", "entries", "most"), [(5, 5, 7), (5, 11, 4), (131, 140, 100)])
def test_the_least_recently_used_expert_is_evicted(b, experts, entries, most):
    fetcher, rng = Fetcher(b, entries, experts, rows=(1, 1, 2)), random.Random(0)
    owners, used_at, counts = [None] * entries, [-1] * entries, [0, 0, 0]
    for time in range(12 if experts > 100 else 40):
        block, chosen = rng.randrange(len(KINDS)), rng.choices(range(experts), k=rng.randint(1, most))
        missing = sorted(expert for expert in set(chosen) if (block, expert) not in owners)
        for expert in set(chosen).difference(missing):
            used_at[owners.index((block, expert))] = time
            counts[0] += 1
        for expert in missing:
            victim = used_at.index(min(used_at))
            counts[1:] = counts[1] + 1, counts[2] + (owners[victim] is not None)
            owners[victim], used_at[victim] = (block, expert), time
        assert fetcher(block, chosen) == missing
    assert fetcher.cache.counts.tolist() == counts and all(counts)


def test_a_scan_of_every_block_keeps_some_of_them(b):
    def misses_of_second_scan(streaming):
        fetcher = Fetcher(b, 2 * EXPERTS)
        scans = [[len(fetcher(block, list(range(EXPERTS)), streaming)) for block in range(3)] for _ in range(2)]
        return scans[1]

    assert misses_of_second_scan(streaming=False) == [EXPERTS] * 3
    assert misses_of_second_scan(streaming=True) == [EXPERTS, 0, EXPERTS]


def test_ages_do_not_overflow(b):
    fetcher = Fetcher(b, EXPERTS)
    fetcher(0, [0, 1, 2, 3, 4])
    fetcher.cache.ages.fill_(kernels.OLDEST.value)
    fetcher(0, [0, 1, 3, 4])
    assert fetcher.cache.ages.max() == kernels.OLDEST.value
    assert fetcher(1, [0]) == [0] and fetcher(0, [0, 1, 3, 4]) == []


def test_an_engine_gives_the_same_bits_through_a_cache_when_its_blocks_differ_in_type(b, tmp_path, device):
    types = {"blk.0.ffn_down_exps.weight": "Q6_K", "blk.1.ffn_up_exps.weight": "F16", "*": "Q8_0"}
    model = tiny_model(tmp_path / "m.gguf", types, recurrent=(True, False), expert_width=256, experts=5)
    assert len({tensor.type for name, tensor in model.tensors.items() if "_exps" in name}) == 3

    def logits(**placement):
        with closing(Engine(model, EngineConfig(ctx=16, depth=1, chunk=4, **placement), device)) as engine:
            decoder, found = Decoder(engine), []
            decoder.start(0, [3, 1, 4, 1, 5, 9])
            for kind in (DRAFTED, PLAIN, DRAFTED):
                decoder.step({0: kind})
                found += [engine.buffers[name][0].clone() for name in ("logits", "draft.logits")]
            assert not placement or engine.caches.experts.counts.all()
            return torch.stack(found)

    assert torch.equal(logits(n_cpu_moe=3, cached_experts=9), logits())
