"""What the gate asks of a server, and what it gets, in the same terms for every API."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field

from tapgate.model.generate.sampling_params import GREEDY, Sampling

TOP = 5  # logprobs asked for at each position: the most that OpenAI's API allows

Tokens = tuple[int, ...]
Logprobs = dict[int, float]  # by token


@dataclass(frozen=True)
class Query:
    prompt: Tokens
    length: int  # the most tokens to generate
    sampling: Sampling | None = GREEDY  # None names no setting, and leaves all of them to the server
    seeded: bool = False
    logprobs: bool = True
    prompt_logprobs: bool = False
    salt: str = field(default_factory=lambda: uuid.uuid4().hex)  # only queries with the same salt share a cache
    resume: bool = False  # start from a cached prefix
    slot: int | None = None
    as_text: bool = False  # have the server tokenize the prompt, where the API can


@dataclass(frozen=True)
class Drafts:
    """A server's counts for one request."""

    proposed: int
    accepted: int
    passes: int  # of the trunk, after the one that gave the first token


@dataclass(frozen=True)
class Row:
    """What a server said about the token that follows `context`."""

    context: Tokens
    token: int | None  # None within the prompt, where it chose none
    logprobs: Logprobs  # empty if it gave none


@dataclass(frozen=True)
class ServerCompletion:
    """`None` stands for what the server does not report."""

    prompt: Tokens
    tokens: Tokens
    logprobs: dict[int, Logprobs]  # by the position, in `text`, of the token that they predict
    drafts: Drafts | None = None
    cached: int | None = None  # prompt tokens that came from the cache
    prompt_count: int | None = None  # prompt tokens, as the server counted them
    seconds: float = 0.0

    @property
    def text(self) -> Tokens:
        return self.prompt + self.tokens

    def rows(self) -> Iterator[Row]:
        text = self.text
        for position in range(1, len(text)):
            generated = position >= len(self.prompt)
            if generated or position in self.logprobs:
                yield Row(text[:position], text[position] if generated else None, self.logprobs.get(position, {}))
