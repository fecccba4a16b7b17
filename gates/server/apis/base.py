"""What every server's API must give the gate."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from tapgate.gates import pins
from tapgate.gates.server.connection import Connection, WrongAnswer
from tapgate.gates.server.queries import TOP, Logprobs, Query, ServerCompletion
from tapgate.model.errors import BadInput
from tapgate.model.file import ModelFile
from tapgate.model.text.tokenizer import Tokenizer

NOT_UTF8 = "Failed to parse input"  # how older llama-servers fail a request whose tokens spell no valid text
UNKNOWN_TOKEN = "Prompt contains invalid tokens"  # how llama-server refuses an id beyond its vocabulary
OTHER_MODEL = "it serves another model, so give that one with -m"


class Api(ABC):
    name: str
    pairing = "zero-row"
    conventions: tuple[str, ...] = ()  # where it differs from llama.cpp
    runs_gguf = True  # given a GGUF file, it is taken to round as ggml does
    context: int | None = None  # positions for one request
    slots: int | None = None
    guesses_tokens = False  # it gives only text, so its tokens are taken to be those that the tokenizer gives
    other_draft: str | None = None  # what it drafts with, if that is known not to be the MTP layer

    # What would enable a clause that the server gives no data for.
    how_to_count_drafts = "the OpenAI API has no field for them; llama-server, vLLM and SGLang add one"
    how_to_draft = "look at how it was started"
    how_to_cache = "turn its prefix cache on"
    how_to_lengthen = "give it a longer context"

    def __init__(self, connection: Connection, model: ModelFile, served_model: str | None) -> None:
        self.connection, self.tokenizer = connection, Tokenizer(model.metadata)
        self.lost: list[Query] = []  # the server ran them, and could not send the text
        self._vocab = model.spec.vocab
        self._model_field = {"model": served_model} if served_model else {}

    @abstractmethod
    def _complete(self, query: Query) -> ServerCompletion: ...

    def _tokenize_body(self, text: str) -> dict[str, Any]:
        return {"prompt": text, "content": text}  # llama-server may be behind another API

    def complete(self, query: Query) -> ServerCompletion:
        started = time.perf_counter()
        try:
            with self.reading("a completion"):
                completion = self._complete(query)
        except WrongAnswer as error:
            if UNKNOWN_TOKEN in str(error):
                raise BadInput(f"{self.connection.url} has fewer tokens than the model: {OTHER_MODEL}") from None
            if NOT_UTF8 not in str(error):
                raise
            self.lost.append(query)
            completion = ServerCompletion(query.prompt, (), {})
        self._check(completion)
        return replace(completion, tokens=completion.tokens[: query.length], seconds=time.perf_counter() - started)

    def tokenize(self, text: str) -> list[int] | None:
        """The server's ids, or None if it has no route for them."""
        try:
            with self.reading("tokens"):
                answer = self.connection.json("/tokenize", self._model_field | self._tokenize_body(text))
                return [whole(token) for token in answer["tokens"]]
        except WrongAnswer:
            return None

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """Code that picks an answer apart takes its shape on trust. This turns a surprise into a message."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            cause = self.connection.quote(f"no field {error}" if isinstance(error, KeyError) else error)
            raise WrongAnswer(f"{self.connection.url} did not give {what} as {self.name} does: {cause}") from None

    def _check(self, completion: ServerCompletion) -> None:
        rows = completion.logprobs.values()
        largest = max([0, *completion.tokens, *(token for row in rows for token in row)])
        if largest >= self._vocab:
            raise BadInput(
                f"{self.connection.url} gave token {largest}, and the model has {self._vocab}: {OTHER_MODEL}"
            )
        if any(logprob > 1 for row in rows for logprob in row.values()):
            raise BadInput(f"{self.connection.url} gave logits for logprobs: in vLLM, use --logprobs-mode raw_logprobs")


def whole(value: Any) -> int:
    """A token or a count."""
    if type(value) is not int or not 0 <= value < 1 << 53:
        raise ValueError(f"{value!r} is no whole number")
    return value


def whole_or_none(value: Any) -> int | None:
    return None if value is None else whole(value)


def best(pairs: Iterable[tuple[Any, Any]]) -> Logprobs:
    """The likeliest of these (token, logprob) pairs. JSON has no NaN, so servers send null for it."""
    row = {whole(token): math.nan if logprob is None else float(logprob) for token, logprob in pairs}
    kept = [token for token in row if not row[token] < pins.SERVER_UNDERFLOW]
    kept.sort(key=lambda token: (-row[token], token))
    return {token: row[token] for token in kept[:TOP]}


def by_position(first: int, rows: Iterable[Logprobs]) -> dict[int, Logprobs]:
    return {position: row for position, row in enumerate(rows, first) if row}
