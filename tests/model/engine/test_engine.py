import os
import subprocess
import sys

import pytest
import torch

from tapgate.kernels.runtime.interpreter_patches import STOCK
from tapgate.model.engine.config import EngineConfig
from tapgate.model.engine.engine import Engine
from tapgate.model.errors import BadInput
from tapgate.model.memory.plan import make_plan
from tapgate.model.taps.stepper import Tapper
from tapgate.tools.fixture import tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("engine") / "model.gguf")


def test_a_tied_head_and_the_drafts_shared_tensors_are_loaded_once(tmp_path, device):
    engine = Engine(tiny_model(tmp_path / "tied.gguf", tied=True), EngineConfig(ctx=8, depth=1), device)
    matrices = (engine.ends.embedding, engine.ends.head, engine.draft.ends.embedding, engine.draft.ends.head)
    assert len({matrix.words.data_ptr() for matrix in matrices}) == 1


def test_the_chunk_size_changes_logits_only_by_rounding_and_a_rerun_not_at_all(model, device):
    def logits(chunk):
        return Engine(model, EngineConfig(ctx=16, chunk=chunk), device).prefill(0, list(range(7))).clone()

    whole, split = logits(16), logits(4)
    assert torch.equal(split, logits(4))
    assert (whole - split).norm() < 1e-2 * whole.norm()


@pytest.mark.parametrize("path", ["prefill", "decode"])
def test_a_dense_ffn_writes_its_swiglu_tap_only_when_tapped(tmp_path, device, path):
    engine = Engine(tiny_model(tmp_path / "dense.gguf", experts=0), EngineConfig(ctx=8), device)
    tapper, tap = Tapper(engine), engine.buffers["swiglu"].fill_(torch.nan)
    untapped = tapper.trunk(0, [5], path, tapped=False)["result_output"].clone()
    assert tap.isnan().all()
    engine.reset(0)
    assert torch.equal(tapper.trunk(0, [5], path)["result_output"], untapped)
    assert tap[0].isfinite().all()


@pytest.mark.parametrize(
    ("tokens", "cause"), [([], "empty"), ([3, 512], "token 512"), ([-1], "token -1"), ([1] * 9, "context of 8")]
)
def test_tokens_that_cannot_run_are_refused(model, device, tokens, cause):
    with pytest.raises(BadInput, match=cause):
        Engine(model, EngineConfig(ctx=8), device).prefill(0, tokens)


@pytest.mark.parametrize(
    ("config", "cause"),
    [(EngineConfig(ctx=0), "context"), (EngineConfig(slots=0), "slots"), (EngineConfig(depth=9), "depth")],
)
def test_an_impossible_config_is_refused(model, config, cause):
    with pytest.raises(BadInput, match=cause):
        make_plan(model, config)


def test_passes_that_would_corrupt_state_are_refused(model, device):
    engine = Engine(model, EngineConfig(ctx=8, slots=2, depth=1), device)
    with pytest.raises(ValueError, match="distinct slots"):
        engine.rows.arrange([(0, 1), (0, 1)])
    tapper = Tapper(engine, layers=())
    with pytest.raises(ValueError, match="up to 2 rows"):
        tapper.trunk(0, [1, 2, 3])
    tapper.trunk(0, [1, 2, 3], "prefill")
    with pytest.raises(ValueError, match="a prefill step keeps all"):
        tapper.commit(2)


DIGEST = """
import hashlib, sys
from tapgate.model.device import select_device
device = select_device("cpu")
from tapgate.model.engine.engine import Engine
from tapgate.model.file import open_model
from tapgate.model.engine.config import EngineConfig
from tapgate.model.taps.stepper import Tapper
engine = Engine(open_model(sys.argv[1]), EngineConfig(ctx=8, depth=1), device)
engine.prefill(0, [1, 2, 3])
taps = Tapper(engine).trunk(0, [4, 5])
print(hashlib.sha256(b"".join(tap.numpy().tobytes() for tap in taps.values())).hexdigest())
"""


def test_memoising_the_interpreter_changes_no_bit(model):
    def digest(stock):
        command = [sys.executable, "-P", "-c", DIGEST, str(model.path)]
        return subprocess.run(command, env={**os.environ, STOCK: stock}, capture_output=True, check=True).stdout

    assert len(quick := digest("0")) == 65
    assert quick == digest("1")
