"""The OpenAI completions API, in the forms that servers give it."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from tapgate.gates.server.apis.base import Api, best, by_position, whole, whole_or_none
from tapgate.gates.server.apis.llama_cpp import drafts_in
from tapgate.gates.server.queries import TOP, Logprobs, Query, ServerCompletion, Tokens
from tapgate.model.generate.sampling_params import Sampling

ROUTE = "/v1/completions"

Generated = tuple[int | None, Logprobs]  # a token, or None if it cannot be identified, and the logprobs at its place


def settings(sampling: Sampling | None) -> dict[str, Any]:
    """Every setting is named, or the server would fill it in from the model card."""
    if sampling is None:
        return {}
    names = ("temperature", "top_k", "top_p", "min_p", "frequency_penalty", "presence_penalty")
    return {name: getattr(sampling, name) for name in names} | {"repetition_penalty": sampling.repeat_penalty}


class OpenAi(Api):
    name = "an OpenAI server"
    takes_ids = True

    def _extensions(self, query: Query) -> dict[str, Any]:
        """Even a sampled text is asked for logprobs, because only they say where its tokens end."""
        return {"logprobs": TOP, "cache_prompt": query.resume}

    def _complete(self, query: Query) -> ServerCompletion:
        return self._ask(query)[0]

    def _ask(self, query: Query) -> tuple[ServerCompletion, dict[str, Any]]:
        text = None if self.takes_ids and not query.as_text else self.tokenizer.decode(query.prompt)
        prompt = query.prompt if text is None else tuple(self.tokenizer.encode(text))
        body = {"prompt": text or prompt, "max_tokens": query.length} | settings(query.sampling)
        if query.sampling and query.seeded:
            body["seed"] = query.sampling.seed
        answer = self.connection.json(ROUTE, self._model_field | body | self._extensions(query))
        usage = answer.get("usage") or {}
        generated = self._generated(query, answer["choices"][0], usage)
        known = list(itertools.takewhile(lambda pair: pair[0] is not None, generated))
        tokens = tuple(whole(token) for token, _ in known)
        counted = "timings" in answer and len(tokens) == usage.get("completion_tokens")
        completion = ServerCompletion(
            prompt,
            tokens,
            by_position(len(prompt), (row for _, row in known)) if query.logprobs else {},
            drafts_in(answer["timings"], len(tokens)) if counted else None,
            whole_or_none((usage.get("prompt_tokens_details") or {}).get("cached_tokens")),
            whole_or_none(usage.get("prompt_tokens")),
        )
        return completion, answer

    def _generated(self, query: Query, choice: dict[str, Any], usage: dict[str, Any]) -> Iterable[Generated]:
        logprobs, count = choice.get("logprobs") or {}, usage.get("completion_tokens")
        if "content" in logprobs:
            entries = logprobs["content"]
            # llama-server leaves out a token that ends within a character.
            return map(self._from_entry, entries) if count in (None, len(entries)) else ()
        if "tokens" in logprobs:
            return self._from_lists(logprobs)
        if "token_ids" in choice or query.seeded:
            return ((token, {}) for token in choice.get("token_ids", ()))
        return ((token, {}) for token in self._from_text(choice["text"], count))

    def _from_entry(self, entry: dict[str, Any]) -> Generated:
        tops = ((self._token_of(top), top["logprob"]) for top in entry.get("top_logprobs") or ())
        return self._token_of(entry), best(pair for pair in tops if pair[0] is not None)

    def _from_lists(self, logprobs: dict[str, Any]) -> Iterator[Generated]:
        for name, tops in itertools.zip_longest(logprobs["tokens"], logprobs.get("top_logprobs") or ()):
            pairs = ((self._token_named(top), logprob) for top, logprob in (tops or {}).items())
            yield self._token_named(name), best(pair for pair in pairs if pair[0] is not None)

    def _from_text(self, text: str, count: int | None) -> Tokens:
        """A model may spell a text with other tokens than the tokenizer does. Then the count differs, as a rule.

        Sampled texts are not read this way, because those that pass would be a biased sample.
        """
        self.guesses_tokens = True
        tokens = tuple(self.tokenizer.encode(text))
        return tokens if len(tokens) == count and "\ufffd" not in text else ()

    def _token_of(self, entry: dict[str, Any]) -> int | None:
        if "id" in entry:
            return whole(entry["id"])
        return self._by_piece.get(bytes(map(whole, entry["bytes"]))) if entry.get("bytes") else None

    def _token_named(self, name: str) -> int | None:
        if name.startswith("token_id:"):
            return int(name.removeprefix("token_id:"))
        return None if "\ufffd" in name else self._by_piece.get(name.encode())

    @cached_property
    def _by_piece(self) -> dict[bytes, int]:
        return {piece: token for token in range(self._vocab) if (piece := self.tokenizer.piece(token))}


class TextPrompts(OpenAi):
    """A server that takes no ids. A prompt is sent as text, and stands for the ids that the file gives that text."""

    takes_ids = False


class NoLogprobs(TextPrompts):
    def _extensions(self, query: Query) -> dict[str, Any]:
        return {}


class MlxLm(TextPrompts):
    """With `top_logprobs`, mlx-lm gives an arbitrary one of them as the token. So only a greedy query asks for them."""

    name = "mlx-lm's server"
    how_to_count_drafts = "mlx-lm's server reports none"
    how_to_cache = "start it with a --prompt-cache-size above 1"

    @cached_property
    def _served(self) -> set[Tokens]:
        return set()

    def _complete(self, query: Query) -> ServerCompletion:
        """A prompt that is wholly in its cache kills its generation thread, so such a one is made a token longer."""
        while tuple(self.tokenizer.encode(self.tokenizer.decode(query.prompt))) in self._served:
            query = replace(query, prompt=query.prompt + query.prompt[:1])
        completion = super()._complete(query)
        if completion.tokens:
            self._served.add(completion.text)
        return completion

    def _extensions(self, query: Query) -> dict[str, Any]:
        return {"logprobs": True} | ({"top_logprobs": TOP} if query.logprobs else {})

    def _from_entry(self, entry: dict[str, Any]) -> Generated:
        token, logprobs = super()._from_entry(entry)
        return next(iter(logprobs), token), logprobs
