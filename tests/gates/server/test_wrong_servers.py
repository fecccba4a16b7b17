"""A real llama-server, started wrongly."""

import shutil

import gguf
import pytest
from server_models import small_model
from server_processes import llama_server
from server_verdicts import DRAFT_ON, FOR_ANY_SERVER, failed, passed, run_gate, verdicts

from tapgate.gates.server.clauses import consistency, draft_on, draft_right, sampling
from tapgate.gates.server.clauses.model import LOGPROBS, MARGINS
from tapgate.model.errors import BadInput
from tapgate.model.file import open_model
from tapgate.refsets.defaults import MODEL


def test_draft_off_fails_only_the_clauses_that_say_it_is_on(engine, model):
    result = run_gate(engine.plain_url, model, depth=2)
    assert set(failed(result)) == DRAFT_ON
    assert "0 of 0 drafts" in result.first_failure.message and "--spec-type draft-mtp" in result.first_failure.message
    assert FOR_ANY_SERVER | {consistency.CONCURRENT, consistency.CHUNKED} == passed(result)


def test_broken_draft_fails_only_the_accepted_count(program, model, tmp_path):
    """Its norms' gains lack the 1 that a converter must add."""
    broken = shutil.copy(model.path, tmp_path / "broken.gguf")
    for tensor in gguf.GGUFReader(broken, "r+").tensors:
        if tensor.name.endswith(("nextn.enorm.weight", "nextn.shared_head_norm.weight")):
            tensor.data[:] -= 1
    with llama_server(program, broken) as url:
        result = run_gate(url, model, depth=2)
    assert set(failed(result)) == {draft_right.ACCEPTED}
    assert result.data["drafts"]["reported"] < result.data["drafts"]["predicted"] / 2


def test_wrong_rope_base_is_named(program, model):
    with llama_server(program, model.path, "--rope-freq-base", 10_000, depth=1) as url:
        result = run_gate(url, model, depth=1)
    assert {LOGPROBS} <= set(failed(result)) <= {LOGPROBS, MARGINS}
    assert result.first_failure.matches[0] == "RoPE base 10,000, not the file's 10,000,000"


def test_other_weights_fail_the_model_and_match_no_known_fault(program, model, tmp_path):
    with llama_server(program, small_model(tmp_path / "other.gguf", seed=1).path) as url:
        result = run_gate(url, model, depth=2)
    assert {LOGPROBS} <= set(failed(result)) <= {LOGPROBS, MARGINS}
    assert not result.first_failure.matches
    assert {verdicts(result)[name] for name in (draft_right.ACCEPTED, sampling.SAMPLING)} == {"not_run"}


def test_wrong_depth_fails_and_the_real_one_is_still_judged(engine, model):
    result = run_gate(engine.drafting_url, model, depth=3, plain_url=engine.plain_url)
    assert set(failed(result)) == {draft_on.DEPTH}
    assert "depth 2" in result.first_failure.message
    assert {draft_right.ACCEPTED, consistency.PLAIN} <= passed(result)
    assert set(result.data["tokens_per_second"]) == {"draft_on", "draft_off"}


def test_second_server_must_have_the_draft_off(engine, model):
    with pytest.raises(BadInput, match="--plain-url must have the draft off"):
        run_gate(engine.plain_url, model, plain_url=engine.drafting_url)


def test_model_with_a_larger_vocabulary_is_refused(engine):
    with pytest.raises(BadInput, match="serves another model, so give that one with -m"):
        run_gate(engine.plain_url, open_model(MODEL))
