"""vLLM's extensions to the OpenAI completions API."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any

from tapgate.gates.server.apis.base import best, by_position, whole
from tapgate.gates.server.apis.openai import OpenAi
from tapgate.gates.server.connection import WrongAnswer
from tapgate.gates.server.queries import TOP, Drafts, Query, ServerCompletion

_COUNTER = re.compile(r"^vllm:(\w+)_total(?:\{.*\})? (\S+)$", re.MULTILINE)


class Vllm(OpenAi):
    name = "vLLM"
    pairing = "shifted"
    conventions = ("draft-norm=joint",)
    runs_gguf = False
    how_to_count_drafts = "start it with --per-request-spec-decode-metrics summary, or leave it idle with /metrics on"
    how_to_draft = "start it with a --speculative-config"
    how_to_cache = "start it with --enable-prefix-caching, and give a --prefill-chunk above its block size"
    how_to_lengthen = "start it with a larger --max-model-len"

    def _extensions(self, query: Query) -> dict[str, Any]:
        body = {"return_token_ids": True, "return_tokens_as_token_ids": True, "cache_salt": query.salt}
        asked = {"logprobs": query.logprobs, "prompt_logprobs": query.prompt_logprobs}
        return body | {name: TOP for name in asked if asked[name]}

    def _complete(self, query: Query) -> ServerCompletion:
        before = self._counters() if query.length > 2 else Counter()
        completion, answer = self._ask(query)
        choice = answer["choices"][0]
        tokens = tuple(whole(token) for token in choice["token_ids"])
        prompt_rows = (
            best((int(token), entry["logprob"]) for token, entry in (row or {}).items())
            for row in choice.get("prompt_logprobs") or ()
        )
        return replace(
            completion,
            tokens=tokens,
            logprobs=by_position(0, prompt_rows) | completion.logprobs,
            drafts=_own_drafts(answer) or self._counted_drafts(before, len(tokens)),
        )

    def _counted_drafts(self, before: Counter[str], tokens: int) -> Drafts | None:
        """The counters are the whole server's, so they serve only if they grew by this request's tokens alone."""
        grown = self._counters() - before if before else Counter()
        if not tokens or grown["generation_tokens"] != tokens:
            return None
        passes = grown["spec_decode_num_drafts"] or tokens - 1
        return Drafts(grown["spec_decode_num_draft_tokens"], grown["spec_decode_num_accepted_tokens"], passes)

    def _counters(self) -> Counter[str]:
        counters: Counter[str] = Counter()
        try:
            for name, value in _COUNTER.findall(self.connection.text("/metrics")):
                counters[name] += round(float(value))
        except WrongAnswer:
            pass  # started with --disable-log-stats, or behind a proxy
        return counters


def _own_drafts(answer: dict[str, Any]) -> Drafts | None:
    counts = (answer.get("metrics") or {}).get("speculative_decoding")
    if not counts:
        return None
    passes = sum(whole(count) for count in counts["acceptance_histogram"])
    return Drafts(whole(counts["num_draft_tokens"]), whole(counts["num_accepted_draft_tokens"]), passes)
