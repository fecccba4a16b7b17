"""llama-server's own API."""

import itertools
from typing import Any

from tapgate.gates.server.apis.base import Api, best, by_position, whole, whole_or_none
from tapgate.gates.server.queries import TOP, Drafts, Query, ServerCompletion

# Naming the chain switches off the samplers that the server may have been started with, such as DRY and XTC.
_PLAIN_CHAIN = {"samplers": ["penalties", "top_k", "top_p", "min_p", "temperature"], "mirostat": 0, "dynatemp_range": 0}
_SETTINGS = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "frequency_penalty", "presence_penalty")


def drafts_in(timings: dict[str, Any], tokens: int) -> Drafts:
    """The keys are absent when nothing was drafted. /props cannot be asked: it says "none" even while drafting."""
    accepted = whole(timings.get("draft_n_accepted", 0))
    return Drafts(whole(timings.get("draft_n", 0)), accepted, max(tokens - 1 - accepted, 0))


class LlamaServer(Api):
    name = "llama-server"
    how_to_draft = "start it with --spec-type draft-mtp"
    how_to_cache = "start it without --no-cache-prompt"
    how_to_lengthen = "start it with a larger -c"

    def read_props(self, props: dict[str, Any]) -> None:
        with self.reading("its properties"):
            self.context = whole_or_none(props.get("default_generation_settings", {}).get("n_ctx")) or None
            self.slots = whole_or_none(props.get("total_slots")) or None

    def _tokenize_body(self, text: str) -> dict[str, Any]:
        return {"content": text, "add_special": True, "parse_special": True}

    def _complete(self, query: Query) -> ServerCompletion:
        answer = self.connection.json("/completion", self._model_field | _body(query))
        tokens = tuple(whole(token) for token in answer["tokens"])
        kinds = answer.get("generation_settings", {}).get("speculative.types", "none")
        if set(kinds.split(",")) - {"none", "draft-mtp"}:
            self.other_draft = self.connection.quote(kinds)
        # A token that ends within a character gets no entry, which puts the later ones out of step.
        pairs = zip(tokens, answer.get("completion_probabilities", ()), strict=False)
        entries = (entry for _, entry in itertools.takewhile(lambda pair: pair[0] == pair[1]["id"], pairs))
        # Some builds give a drafted token logprob 0 and no alternatives, so only the alternatives are read.
        rows = (best((top["id"], top["logprob"]) for top in entry["top_logprobs"]) for entry in entries)
        return ServerCompletion(
            query.prompt,
            tokens,
            by_position(len(query.prompt), rows),
            drafts_in(answer["timings"], len(tokens)),
            whole_or_none(answer["timings"].get("cache_n")),
        )


def _body(query: Query) -> dict[str, Any]:
    """`ignore_eos` is not set: here it bans the end tokens, and so changes the distribution."""
    body: dict[str, Any] = {
        "prompt": query.prompt,
        "n_predict": query.length,
        "return_tokens": True,
        "cache_prompt": query.resume,
    }
    if query.sampling:
        body |= _PLAIN_CHAIN | {name: getattr(query.sampling, name) for name in _SETTINGS}
        if query.seeded:
            body["seed"] = query.sampling.seed
    if query.logprobs:
        body |= {"n_probs": TOP, "post_sampling_probs": False}
    if query.slot is not None:
        body["id_slot"] = query.slot
    return body
