"""The worker and the preset, on a stand-in engine with vLLM's modules. `real_vllm/` runs vLLM itself."""

from types import SimpleNamespace

import pytest
import torch
from serving_engine import PASSES, TEXT, inject_fault, serve

from tapgate.gates.compare import compare
from tapgate.refsets.errors import TapSetError
from tapgate.refsets.foreign.open import open_taps
from tapgate.refsets.source import DeclaredPrecision
from tapgate.refsets.vllm_worker import TapWorker


class Runner:
    """vLLM's first model runner keeps one batch, and calls its draft a drafter."""

    def __init__(self, rank):
        self.rank, self.input_batch, self.drafter = rank, SimpleNamespace(), SimpleNamespace(model=rank.draft)

    def get_model(self):
        return self.rank.trunk

    def execute_model(self, scheduled):
        self.input_batch.req_ids = [r.request for r in scheduled.rows]
        self.rank.step(scheduled.rows, scheduled.padding, draft=True)

    def sample_tokens(self, _grammar):
        pass


class RunnerV2(Runner):
    """The second builds each batch anew, and calls its draft a speculator."""

    def __init__(self, rank):
        self.rank, self.speculator = rank, SimpleNamespace(model=rank.draft)

    def prepare_inputs(self, rows):
        return SimpleNamespace(req_ids=[r.request for r in rows], num_scheduled_tokens=[r.count for r in rows])

    def execute_model(self, scheduled):
        self.prepare_inputs(scheduled.rows)
        self.rank.step(scheduled.rows, scheduled.padding, draft=True)


def worker_of(rank, runner, eager=True):
    worker = TapWorker()
    worker.rank, worker.device, worker.model_runner = rank.index, torch.device("cpu"), runner(rank)
    worker.vllm_config = SimpleNamespace(
        model_config=SimpleNamespace(enforce_eager=eager, dtype=torch.bfloat16),
        cache_config=SimpleNamespace(cache_dtype="auto", mamba_cache_dtype="auto", mamba_ssm_cache_dtype="float32"),
        parallel_config=SimpleNamespace(world_size=rank.size, tensor_parallel_size=rank.size, data_parallel_size=1),
    )
    return worker


def record(model, folder, runner=Runner, ranks=1, fault=None, passes=PASSES):
    def work(rank):
        if fault:
            inject_fault(rank, fault)
        worker = worker_of(rank, runner)
        worker.record_taps(str(folder))
        for rows, padding in passes:
            new = [SimpleNamespace(req_id=r.request, prompt_token_ids=TEXT[r.request]) for r in rows]
            counts = {r.request: r.count for r in rows}
            scheduled = SimpleNamespace(rows=rows, padding=padding, scheduled_new_reqs=new, num_scheduled_tokens=counts)
            worker.model_runner.execute_model(scheduled)
            worker.model_runner.sample_tokens(None)

    serve(model, "vllm", work, ranks)
    return folder


@pytest.mark.parametrize(("runner", "ranks"), [(Runner, 1), (RunnerV2, 2)])
def test_a_right_engine_passes_with_its_draft_rollbacks_and_a_cached_prefix(served, tmp_path, runner, ranks):
    result = compare(record(served, tmp_path, runner, ranks), served, names="vllm", blind_spots=False)
    assert result.passed, result.first_failure
    taps = open_taps(tmp_path, served.spec)
    assert taps.info.precision == DeclaredPrecision("bf16", "f32", "bf16")
    trunk = [index for index, step in enumerate(taps.steps) if step.graph == "trunk"]
    fed = [r for rows, _ in PASSES for r in rows]
    assert [(taps.steps[i].keep, taps.steps[i].prefix_from) for i in trunk] == [
        (r.kept, r.prefix_of and 0) for r in fed
    ]
    assert [len(taps.read(i, "result_output")) for i in trunk] == [r.count if r.accepted else 1 for r in fed]
    assert {"draft.result_output", "mtp_tok_embd-2", "mtp_Vcur-2"} <= set(taps.names(len(taps.steps) - 1))


def test_a_fault_on_one_rank_fails_at_its_op(served, tmp_path):
    record(served, tmp_path, ranks=2, fault="model.layers.1.self_attn.qkv_proj", passes=PASSES[:1])
    assert compare(tmp_path, served, blind_spots=False).first_failure.tap == "Vcur-1"


def test_one_rank_may_lag_by_the_last_pass_and_no_other(served, tmp_path):
    first, *_, last = sorted(record(served, tmp_path, ranks=2, passes=PASSES[:1]).glob("rank1/*.pt"))
    last.rename(tmp_path / "aside")
    assert "not every rank had saved it" in open_taps(tmp_path, served.spec).notices[-1]
    (tmp_path / "aside").rename(last)
    first.unlink()
    with pytest.raises(TapSetError, match=r"cannot read .*pass00000\.pt"):
        open_taps(tmp_path, served.spec)


def test_a_recording_that_would_mislead_is_refused(served, tmp_path):
    with pytest.raises(TapSetError, match="enforce_eager"):
        serve(served, "vllm", lambda rank: worker_of(rank, Runner, eager=False).record_taps(str(tmp_path)))
    record(served, tmp_path, ranks=2, passes=PASSES[:1])
    with pytest.raises(TapSetError, match="already holds a recording"):
        record(served, tmp_path)
    (tmp_path / "rank1").rename(tmp_path / "elsewhere")
    with pytest.raises(TapSetError, match="ran on 2 ranks"):
        open_taps(tmp_path, served.spec)
    with pytest.raises(TapSetError, match="no earlier pass has its rows"):
        open_taps(record(served, tmp_path / "late", passes=PASSES[1:2]), served.spec)
