"""The OpenAI completions API. vLLM and SGLang are stand-ins here: neither has been run."""

import math

import pytest
from server_proxies import NOT_FOUND, Sglang, TextOnly, Vllm, answering
from server_verdicts import failed, run_gate, verdicts

from tapgate.gates.server.apis import connect
from tapgate.gates.server.apis.base import best
from tapgate.gates.server.clauses import consistency, draft_on, draft_right, sampling, tokenizer
from tapgate.gates.server.clauses.model import LOGPROBS, MARGINS
from tapgate.gates.server.prompts import Prompts
from tapgate.gates.server.queries import Query
from tapgate.gates.server.target import ServerTarget
from tapgate.gates.server.transcript import PROMPT_LENGTHS, TEXT_TOKENS
from tapgate.model.errors import BadInput

PROMPT = (130, 131, 132, 133)


def api_at(url, model, **target):
    return connect(url, ServerTarget(url, **target), model, PROMPT)


def details(result):
    return {clause.name: clause.detail for clause in result.clauses}


@pytest.mark.parametrize(("stand_in", "name"), [(Vllm, "vLLM"), (Sglang, "SGLang")])
def test_extensions_give_prompt_logprobs_and_draft_counts(engine, model, stand_in, name):
    with answering(stand_in(engine, model)) as served:
        result = run_gate(served.url + "/v1", model, 2, precision="ggml")
    assert result.data["api"] == name and result.passed
    judged = (LOGPROBS, draft_on.UNNAMED, draft_on.DEPTH, draft_right.ACCEPTED, sampling.SAMPLING, tokenizer.TOKENIZER)
    assert {verdicts(result)[name] for name in judged} == {"pass"}
    assert result.data["rows"][LOGPROBS]["logprob_rows"] > sum(PROMPT_LENGTHS) + TEXT_TOKENS * 6
    if stand_in is Sglang:
        assert "--disable-radix-cache" in details(result)[consistency.CACHED]
    else:
        assert any("does not report cache hits" in notice for notice in result.notices)


def test_vllm_counters_serve_only_when_no_one_else_is_using_the_server(engine, model):
    def drafts(**behaviour):
        with answering(Vllm(engine, model, **behaviour)) as served:
            return api_at(served.url, model).complete(Query(PROMPT, 12)).drafts

    assert drafts().proposed and drafts(per_request=False) == drafts()
    assert drafts(per_request=False, other_traffic=5) is None


def test_llama_servers_own_openai_route(engine, model):
    result = run_gate(engine.drafting_url, model, 2, api="openai")
    assert not failed(result)
    assert {verdicts(result)[name] for name in (LOGPROBS, MARGINS, draft_right.ACCEPTED)} == {"pass"}


def test_server_with_no_logprobs_is_judged_by_margins(engine, model):
    stand_in = TextOnly(engine, model, logprobs=False)
    with answering(stand_in) as served:
        result = run_gate(served.url, model, 2)
    assert result.passed and verdicts(result)[MARGINS] == "pass"
    assert "let it return top logprobs" in details(result)[LOGPROBS]
    assert "no draft counts" in details(result)[draft_on.UNNAMED]
    assert "by their counts only" in details(result)[tokenizer.TOKENIZER]


def test_tokens_given_as_text_are_identified(engine, model):
    query = Query(Prompts(model, 0).take(8), 3)
    expected = api_at(engine.plain_url, model).complete(query)
    with answering(TextOnly(engine, model)) as served:
        completion = api_at(served.url, model).complete(query)
    assert completion.tokens and completion.tokens == expected.tokens[: len(completion.tokens)]
    assert completion.logprobs[8].items() <= expected.logprobs[8].items()


def test_other_count_of_prompt_tokens_fails_the_tokenizer(engine, model):
    stand_in = TextOnly(engine, model)

    def add_bos(path, body):
        return stand_in(path, body and body | {"prompt": body["prompt"] + body["prompt"][:1]})

    with answering(add_bos) as served:
        assert tokenizer.tokenizer_gives_the_files_ids(api_at(served.url, model)).verdict == "fail"


@pytest.mark.parametrize(
    ("token", "logprob", "message"),
    [(10**6, -1.0, "serves another model"), (5, 14.2, "--logprobs-mode"), (-1, -1.0, "no whole number")],
)
def test_impossible_answers_are_refused(model, token, logprob, message):
    entry = {"id": token, "top_logprobs": [{"id": token, "logprob": logprob}]}
    answer = {"choices": [{"logprobs": {"content": [entry]}}]}
    with answering(lambda path, body: answer if body else NOT_FOUND) as served, pytest.raises(BadInput, match=message):
        api_at(served.url, model)


def test_null_is_read_as_nan_and_placeholders_are_dropped():
    assert best([(3, -0.5), (4, -3.4e38), (1, -0.5)]) == {1: -0.5, 3: -0.5}
    assert math.isnan(best([(3, None)])[3])
