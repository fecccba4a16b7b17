"""Prefill overlaps kernels on two streams. Its bits must not depend on which is ahead."""

from contextlib import contextmanager

import pytest
import torch

from tapgate.kernels.deltanet import chunked
from tapgate.kernels.runtime import side_stream
from tapgate.kernels.runtime.launch import intercept
from tapgate.model.engine import prefill_pass
from tapgate.model.engine.config import EngineConfig
from tapgate.model.engine.engine import Engine
from tapgate.tools.fixture import tiny_model

HOLD_UP_CYCLES = 10**7


@pytest.fixture
def logits(tmp_path, device):
    engine = Engine(tiny_model(tmp_path / "model.gguf", recurrent=(True, False)), EngineConfig(ctx=8), device)

    def after_another_prompt():
        for prompt in ([9, 8, 7], [1, 2, 3]):  # the first leaves wrong values for a kernel that reads too early
            engine.reset(0)
            last = engine.prefill(0, prompt).clone()
        return last

    return after_another_prompt


def test_side_work_may_come_first(logits, monkeypatch):
    @contextmanager
    def side_work_first(rows, side_work):
        side_work()
        yield

    expected = logits()
    for module in (prefill_pass, chunked):
        monkeypatch.setattr(module, "overlapping", side_work_first)
    assert torch.equal(logits(), expected)


@pytest.mark.needs_gpu
@pytest.mark.parametrize("late", ["main", "side"])
def test_either_stream_may_be_late(logits, late, monkeypatch):
    expected, main, seen = logits(), torch.cuda.current_stream(), set()
    monkeypatch.setattr(side_stream, "LEAST_ROWS", 1)

    def hold_up(call, proceed):
        stream = "main" if torch.cuda.current_stream() == main else "side"
        seen.add(stream)
        if stream == late:
            torch.cuda._sleep(HOLD_UP_CYCLES)
        proceed(call)

    with intercept(hold_up):
        assert torch.equal(logits(), expected)
    assert seen == {"main", "side"}
