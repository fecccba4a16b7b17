"""Faults that no flag of a real server gives, added by a proxy in front of one."""

import threading

import pytest
from server_processes import CHUNK
from server_proxies import answering, proxy
from server_verdicts import failed, run_gate, verdicts

from tapgate.gates.server import transcript
from tapgate.gates.server.clauses import consistency, draft_on, sampling, tokenizer
from tapgate.gates.server.clauses.model import LOGPROBS, MARGINS

STALE = [200, 41, 77, 250]


def gate_through(engine, model, complete, depth=2):
    with proxy(engine, complete) as served:
        return run_gate(served.url, model, depth)


def with_prompt(engine, body, prompt):
    return engine("/completion", body | {"prompt": prompt, "cache_prompt": False})


def is_sampled(body):
    return "seed" in body


def test_faultless_proxy_passes_every_clause_in_a_bounded_number_of_requests(engine, model):
    with answering(engine) as served:
        result = run_gate(served.url, model, 2, plain_url=engine.plain_url)
    assert set(verdicts(result).values()) == {"pass"}
    assert len(served.seen) <= result.data["requests"] <= 100
    assert all(0 < figures["sensitivity"] <= 3 for figures in result.data["rows"].values())


def test_server_that_fills_in_sampling_and_drafts_only_when_greedy(engine, model):
    """No --mtp is needed to see it."""
    result = gate_through(engine, model, lambda body: body.get("temperature", 1.0) and engine.plain(body), depth=None)
    assert set(failed(result)) == {draft_on.UNNAMED, draft_on.FOR_MODEL_CARD}
    assert "0 of 0 drafts" in result.first_failure.message
    assert "temperature 1 turns the draft off, and the server fills in" in result.first_failure.message


def test_the_setting_that_turns_the_draft_off_is_named(engine, model):
    result = gate_through(engine, model, lambda body: body.get("presence_penalty") and engine.plain(body))
    assert set(failed(result)) == {draft_on.FOR_MODEL_CARD}
    assert result.first_failure.message.endswith("; presence_penalty 1.5 turns the draft off")


@pytest.mark.parametrize(("setting", "advice"), [({"temperature": 0.8}, "temperature"), ({"top_k": 0}, "top-k filter")])
def test_ignored_setting_fails_sampling(engine, model, setting, advice):
    result = gate_through(engine, model, lambda body: is_sampled(body) and engine("/completion", body | setting))
    assert set(failed(result)) == {sampling.SAMPLING}
    assert advice in result.first_failure.message.partition("look at")[2]


def test_slot_that_keeps_its_last_state(engine, model):
    def inherit(body):
        if "id_slot" in body and body["n_predict"] == transcript.REPEAT_TOKENS and not body["cache_prompt"]:
            return with_prompt(engine, body, STALE * 4 + body["prompt"])

    assert set(failed(gate_through(engine, model, inherit))) == {consistency.REUSED}


def test_cached_prefix_with_another_state(engine, model):
    def stale(body):
        if body["cache_prompt"]:
            answer = with_prompt(engine, body, STALE + body["prompt"][-3:])
            answer["timings"]["cache_n"] = len(body["prompt"]) - 3
            return answer

    assert set(failed(gate_through(engine, model, stale))) == {consistency.CACHED}


def test_concurrent_requests_that_swap_their_states(engine, model):
    """The barrier also proves that the requests are in flight together."""
    together, prompts = threading.Barrier(4), {}

    def swap(body):
        if body["n_predict"] in transcript.CONCURRENT_TOKENS:
            place = together.wait(60)
            prompts[place] = body["prompt"]
            together.wait(60)
            return with_prompt(engine, body, prompts[place ^ 1][:-1] + body["prompt"][-1:])

    assert set(failed(gate_through(engine, model, swap))) == {consistency.CONCURRENT}


def test_second_chunk_that_starts_afresh(engine, model):
    def forget(body):
        if body["n_predict"] == transcript.LONG_TOKENS:
            return with_prompt(engine, body, body["prompt"][CHUNK:])

    assert set(failed(gate_through(engine, model, forget))) == {consistency.CHUNKED}


def test_rejected_rows_that_stay_in_the_state(engine, model):
    def keep_rejected(body):
        if body.get("n_probs") and body["n_predict"] > 1:
            answer = engine("/completion", body)
            rest = with_prompt(engine, body | {"n_predict": body["n_predict"] - 1}, STALE + answer["tokens"][:1])
            for key in ("tokens", "completion_probabilities"):
                answer[key][1:] = rest[key]
            return answer

    assert {consistency.REJECTED, LOGPROBS} <= set(failed(gate_through(engine, model, keep_rejected)))


def test_right_logprobs_beside_a_wrong_token(engine, model):
    def emit_another(body):
        answer = engine("/completion", body)
        if body["n_predict"] == 1 and body.get("n_probs"):
            (entry,) = answer["completion_probabilities"]
            answer["tokens"][0] = entry["id"] = entry["top_logprobs"][-1]["id"]
        return answer

    assert set(failed(gate_through(engine, model, emit_another))) == {MARGINS}


def test_second_server_that_differs_and_a_tokenizer_that_adds_a_bos(engine, model):
    def add_bos(path, body):
        answer = engine(path, body)
        return {"tokens": [1, *answer["tokens"]]} if path == "/tokenize" else answer

    def differ(body):
        return engine.plain(body | {"prompt": STALE + body["prompt"][-1:]})

    with answering(add_bos) as served, proxy(engine, differ) as second:
        result = run_gate(served.url, model, 2, plain_url=second.url)
    assert set(failed(result)) == {consistency.PLAIN, tokenizer.TOKENIZER}
