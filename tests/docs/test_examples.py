"""The worked examples, which also check the oracle against transformers."""

import importlib
from pathlib import Path

import pytest
import torch

from tapgate.gates import assert_taps
from tapgate.refsets.defaults import MODEL

pytest.importorskip("transformers")


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "docs" / "examples")
    return importlib.import_module


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_transformers_passes(example, precision):
    hooked = example("hook_transformers")
    assert assert_taps(hooked.record(precision), MODEL).passed


def test_transformers_fails_in_a_finer_precision_or_another_head_order_than_its_own(example):
    hooked = example("hook_transformers")
    recorder = hooked.record("bf16")
    with pytest.raises(AssertionError, match="linear_attn_qkv_mixed-0"):
        assert_taps(recorder, MODEL, names={"value_heads": "grouped"})
    with pytest.raises(AssertionError, match="coarser"):
        assert_taps(recorder, MODEL, precision="f32")


def test_rollbacks_pass_and_a_state_that_is_not_rolled_back_fails(example):
    recorded = example("record_rollbacks")
    recorder = recorded.record()
    assert [(step.rows, step.keep) for step in recorder.steps[1:]] == [(3, 1), (3, 2), (1, 1)]
    assert assert_taps(recorder, MODEL).passed

    def keep_the_last_state(cache, rows):
        last = torch.clone(cache.layers[0].recurrent_states[0])
        cache.crop(rows)
        cache.layers[0].recurrent_states[0] = last

    with pytest.raises(AssertionError, match="state_predelta-0 step 2"):
        assert_taps(recorded.record(keep_the_last_state), MODEL)
