"""One slot's text, and the count of what its draft achieved."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tapgate.model.generate.sampling_params import Sampling

Finish = Literal["stop", "limit", "context"]


class Completion(NamedTuple):
    """What one pass gave one slot. It kept as many rows as it gave tokens."""

    slot: int
    tokens: list[int]
    proposals: list[int]


@dataclass
class Generation:
    """A prompt and the tokens that follow it. A stop token, if one came, is the last of them."""

    prompt: list[int]
    sampling: Sampling
    limit: int | None
    stop: frozenset[int]
    ctx: int
    drafted_by_depth: list[int]
    accepted_by_depth: list[int]
    tokens: list[int] = field(default_factory=list)
    finish: Finish | None = None
    passes: int = 0

    @property
    def position(self) -> int:
        """Of the last token, which the next pass takes in. It equals the rows committed."""
        return len(self.prompt) + len(self.tokens) - 1

    @property
    def end(self) -> int:
        """The last position that may get a token. That token is never fed back, so it needs no row in the caches."""
        return self.ctx if self.limit is None else min(self.ctx, len(self.prompt) + self.limit - 1)

    @property
    def drafted(self) -> int:
        return sum(self.drafted_by_depth)

    @property
    def accepted(self) -> int:
        return sum(self.accepted_by_depth)

    def record(self, completion: Completion) -> None:
        """Take in a pass. A proposal that the token limit would have cut off anyway does not count as drafted."""
        for depth in range(min(len(completion.proposals), self.end - self.position - 1)):
            self.drafted_by_depth[depth] += 1
            self.accepted_by_depth[depth] += depth + 1 < len(completion.tokens)
        self.passes += 1
        self.extend(completion.tokens)

    def extend(self, tokens: list[int]) -> None:
        self.tokens += tokens
        if tokens[-1] in self.stop:
            self.finish = "stop"
        elif self.position >= self.end:
            self.finish = "limit" if len(self.tokens) == self.limit else "context"
