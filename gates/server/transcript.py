"""The requests whose answers the oracle judges. Whatever the server says, their number and lengths are bounded."""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

from tapgate.gates.server.apis.base import Api
from tapgate.gates.server.connection import Refused
from tapgate.gates.server.prompts import Prompts
from tapgate.gates.server.queries import Query, ServerCompletion
from tapgate.model.errors import BadInput
from tapgate.model.generate.sampling_params import Sampling

# For one round. The prompts are short so that an inherited state still shows; the last crosses a delta chunk of 64.
PROMPT_LENGTHS = (8, 10, 13, 16, 20, 25, 34, 66)
TEXT_TOKENS = 24
FIRST_TOKEN_LENGTHS = (5, 13, 21)  # prefixes of each text, whose one token no draft or rollback can have touched
UNDRAFTED_TOKENS, UNDRAFTED_EVERY = 2, 4  # a request this short has no place for a draft
REPEAT_TOKENS = 5
CONCURRENT_TOKENS = (14, 7, 11)  # they differ, so that requests join and leave a running batch
SAMPLED_PROMPT, SAMPLED_TOKENS = 8, 48
SAMPLED = Sampling(temperature=1.5, top_k=8)  # no server's default, and hot enough for many rejections

PAST_CHUNK = 2  # prompt tokens after the chunk's end: few, because many delta heads soon forget
SHORT_OF_CHUNK = 4
LONG_TOKENS = 20
LEAST_CONTEXT = 128


@dataclass(frozen=True)
class Repeats:
    """Greedy texts asked for again under another condition, or the reason why that could not be done."""

    completions: Sequence[ServerCompletion] = ()
    skipped: str | None = None


@dataclass
class Transcript:
    texts: list[ServerCompletion]  # greedy, cold and one at a time
    first_tokens: list[ServerCompletion]
    undrafted: list[ServerCompletion]  # parts of `texts` that came without logprobs
    sampled: list[ServerCompletion]
    long: list[ServerCompletion] = field(default_factory=list)  # as `texts`; none if the context is too short
    cached: Repeats = Repeats()
    concurrent: Repeats = Repeats()
    reused: Repeats = Repeats()
    chunked: Repeats = Repeats()
    plain: Repeats = Repeats(skipped="give --plain-url, a second server with the draft off")

    @property
    def baseline(self) -> list[ServerCompletion]:
        return [*self.texts, *self.first_tokens, *self.undrafted, *self.long]

    @property
    def completions(self) -> list[ServerCompletion]:
        repeats = (self.cached, self.concurrent, self.reused, self.chunked, self.plain)
        return [*self.baseline, *self.sampled, *(each for kind in repeats for each in kind.completions)]


def record(api: Api, prompts: Prompts, *, rounds: int, chunk: int, parallel: int, seed: int) -> Transcript:
    if api.context and api.context < LEAST_CONTEXT:
        raise BadInput(
            f"the server has {api.context} positions and the gate needs {LEAST_CONTEXT}: {api.how_to_lengthen}"
        )
    lengths = PROMPT_LENGTHS * rounds
    texts = [api.complete(Query(prompts.take(length), TEXT_TOKENS, prompt_logprobs=True)) for length in lengths]
    prefixes = dict.fromkeys(text.text[:length] for length in FIRST_TOKEN_LENGTHS for text in texts)
    transcript = Transcript(
        texts,
        [api.complete(Query(prefix, 1)) for prefix in prefixes],
        [api.complete(query) for text in texts for query in _for_missing_logprobs(text)],
        [_sampled(api, prompts, (seed * len(lengths) + index) % 2**31) for index in range(len(lengths))],
    )
    resumed = _add_long_prompts(api, prompts, chunk, transcript)
    transcript.reused = _in_a_reused_slot(api, texts)
    transcript.cached = _from_the_cache(api, texts, resumed)
    transcript.concurrent = _at_once(api, texts, parallel)
    return transcript


def without_the_draft(plain: Api, texts: Sequence[ServerCompletion]) -> Repeats:
    completions = [plain.complete(Query(text.prompt, TEXT_TOKENS)) for text in texts]
    if any(each.drafts and each.drafts.proposed for each in completions):
        raise BadInput(f"--plain-url must have the draft off, but {plain.connection.url} drafts")
    return Repeats(completions)


def _for_missing_logprobs(text: ServerCompletion) -> list[Query]:
    """Some llama-servers give logprobs only for the tokens of a pass that had no draft."""
    starts = range(len(text.prompt) + 1, len(text.text), UNDRAFTED_EVERY) if text.logprobs else ()
    return [Query(text.text[:start], UNDRAFTED_TOKENS) for start in starts if start not in text.logprobs]


def _sampled(api: Api, prompts: Prompts, seed: int) -> ServerCompletion:
    sampling = replace(SAMPLED, seed=seed)
    return api.complete(Query(prompts.take(SAMPLED_PROMPT), SAMPLED_TOKENS, sampling, seeded=True, logprobs=False))


def _add_long_prompts(api: Api, prompts: Prompts, chunk: int, transcript: Transcript) -> list[ServerCompletion]:
    """Cross the end of a prefill chunk by decoding, and then within a prompt. Returns the first text's continuation.

    That comes from the cache even in a server that caches only in large blocks.
    """
    needed = chunk + PAST_CHUNK + LONG_TOKENS + 2 * REPEAT_TOKENS
    advice = f"{api.how_to_lengthen}, or give a smaller --prefill-chunk"
    if api.context and api.context < needed:
        transcript.chunked = Repeats(skipped=f"it needs {needed} positions and the server has {api.context}: {advice}")
        return []
    query = Query(prompts.take(chunk - SHORT_OF_CHUNK), SHORT_OF_CHUNK + PAST_CHUNK + LONG_TOKENS, slot=0)
    try:
        decoded = api.complete(query)
        resumed = api.complete(replace(query, prompt=decoded.text, length=REPEAT_TOKENS, resume=True))
        prompt = (decoded.text + prompts.take(SHORT_OF_CHUNK + PAST_CHUNK))[: chunk + PAST_CHUNK]  # if it ended early
        prefilled = api.complete(Query(prompt, LONG_TOKENS, slot=0))
    except Refused as refusal:
        transcript.chunked = Repeats(skipped=f"{refusal}: {advice}")
        return []
    transcript.long, transcript.chunked = [decoded], Repeats([prefilled])
    return [resumed]


def _in_a_reused_slot(api: Api, texts: Sequence[ServerCompletion]) -> Repeats:
    """Longest first, so that each finds more rows in the slot than it writes, and other ones than the first time."""
    prompts = sorted((text.prompt for text in texts), key=len, reverse=True)
    return Repeats([api.complete(Query(prompt, REPEAT_TOKENS, slot=0)) for prompt in prompts])


def _from_the_cache(api: Api, texts: Sequence[ServerCompletion], resumed: list[ServerCompletion]) -> Repeats:
    """A recurrent state can only be extended, so each prompt holds all of the request before it, as in a chat."""
    completions = list(resumed)
    for text in texts:
        first = Query(text.prompt, REPEAT_TOKENS - 1, slot=0)
        if len(text.tokens) > REPEAT_TOKENS:
            api.complete(first)
            prompt = text.prompt + text.tokens[: REPEAT_TOKENS + 1]
            completions.append(api.complete(replace(first, prompt=prompt, length=REPEAT_TOKENS, resume=True)))
    hits = [each for each in completions if each.cached != 0]
    return Repeats(hits) if hits else Repeats(skipped=f"no request hit the prefix cache: {api.how_to_cache}")


def _at_once(api: Api, texts: Sequence[ServerCompletion], parallel: int) -> Repeats:
    if api.slots == 1:
        return Repeats(skipped="the server has one slot: start it with -np 2 or more")
    if parallel == 1:
        return Repeats(skipped="-np 1 allows one request at a time")
    lengths = itertools.cycle(CONCURRENT_TOKENS)
    with ThreadPoolExecutor(parallel) as pool:
        return Repeats(list(pool.map(api.complete, [Query(text.prompt, next(lengths)) for text in texts])))
