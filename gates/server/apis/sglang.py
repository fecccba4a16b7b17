"""SGLang's /generate, which unlike its OpenAI route gives ids and draft counts."""

from collections.abc import Iterator
from typing import Any

from tapgate.gates.server.apis.base import Api, best, by_position, whole, whole_or_none
from tapgate.gates.server.apis.openai import settings
from tapgate.gates.server.queries import TOP, Drafts, Logprobs, Query, ServerCompletion


class Sglang(Api):
    name = "SGLang"
    pairing = "shifted"
    conventions = ("draft-norm=joint",)
    runs_gguf = False
    how_to_draft = "start it with a --speculative-algorithm"
    how_to_cache = "start it without --disable-radix-cache"
    how_to_lengthen = "start it with a larger --context-length"

    def _complete(self, query: Query) -> ServerCompletion:
        answer = self.connection.json("/generate", _body(query))
        info = answer["meta_info"]
        if query.logprobs:
            tokens = tuple(whole(token) for _, token, _ in info["output_token_logprobs"])
        else:
            tokens = tuple(whole(token) for token in answer["output_ids"])
        logprobs = by_position(len(query.prompt), _rows(info.get("output_top_logprobs")))
        if query.prompt_logprobs:
            logprobs |= by_position(0, _rows(info.get("input_top_logprobs")))
        return ServerCompletion(
            query.prompt, tokens, logprobs, _drafts(info, len(tokens)), whole_or_none(info.get("cached_tokens"))
        )


def _body(query: Query) -> dict[str, Any]:
    """Sampled logprobs include the temperature here. The gate asks for logprobs only with greedy queries."""
    sampling = settings(query.sampling) | {"max_new_tokens": query.length}
    if query.sampling:
        sampling["top_k"] = query.sampling.top_k or -1
        if query.seeded:
            sampling["sampling_seed"] = query.sampling.seed
    body: dict[str, Any] = {"input_ids": query.prompt, "sampling_params": sampling, "extra_key": query.salt}
    if query.logprobs:
        body |= {"return_logprob": True, "top_logprobs_num": TOP}
        body["logprob_start_len"] = 0 if query.prompt_logprobs else -1
    return body


def _rows(rows: list[Any] | None) -> Iterator[Logprobs]:
    return (best((token, logprob) for logprob, token, _ in row or ()) for row in rows or ())


def _drafts(info: dict[str, Any], tokens: int) -> Drafts:
    """The keys are absent when nothing was drafted."""
    if not info.get("spec_verify_ct"):
        return Drafts(0, 0, max(tokens - 1, 0))
    counts = (info[f"spec_{key}"] for key in ("num_proposed_drafts", "num_correct_drafts", "verify_ct"))
    return Drafts(*map(whole, counts))
