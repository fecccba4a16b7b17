"""What a prompt must satisfy before any work starts."""

from collections.abc import Sequence

from tapgate.model.errors import BadInput


def check_tokens(tokens: Sequence[int], vocab: int) -> None:
    for token in tokens:
        if not 0 <= token < vocab:
            raise BadInput(f"token {token} is outside the vocabulary, which runs from 0 to {vocab - 1}")


def check_prompt(tokens: Sequence[int], vocab: int, ctx: int | None = None) -> None:
    if not tokens:
        raise BadInput("the prompt is empty")
    check_tokens(tokens, vocab)
    if ctx is not None and len(tokens) > ctx:
        raise BadInput(f"the prompt has {len(tokens)} tokens and is longer than the context of {ctx}")
