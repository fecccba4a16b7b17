"""The draft is on. These clauses need only the server's counts."""

import math
from collections.abc import Sequence
from dataclasses import replace

from tapgate.gates.server.apis.base import Api
from tapgate.gates.server.prompts import Prompts
from tapgate.gates.server.queries import Drafts, Query, ServerCompletion
from tapgate.gates.verdict import Clause, Failure
from tapgate.model.generate.sampling_params import GREEDY, MODEL_CARD, Sampling

UNNAMED = "draft_is_on_when_no_sampling_is_named"
FOR_GREEDY = "draft_is_on_for_greedy_requests"
FOR_MODEL_CARD = "draft_is_on_under_the_model_cards_settings"
DEPTH = "draft_has_the_stated_depth"

PROMPT, TOKENS = 12, 10
ATTEMPTS = 4  # a text may end at once, and a server may propose nothing where its draft is unsure

_REQUESTS = {
    UNNAMED: (None, "a request that names no sampling"),
    FOR_GREEDY: (GREEDY, "a greedy request"),
    FOR_MODEL_CARD: (MODEL_CARD, "a request with the model card's settings"),
}
# Each is tried alone. A filter means nothing to a greedy request, so it comes with a temperature.
_ON_GREEDY = {"temperature": 1.0, "presence_penalty": 1.5, "frequency_penalty": 0.5, "repeat_penalty": 1.1}
_ON_SAMPLED = {"top_k": 20, "top_p": 0.95, "min_p": 0.05}


def total(counts: Sequence[Drafts]) -> Drafts:
    return Drafts(
        sum(each.proposed for each in counts),
        sum(each.accepted for each in counts),
        sum(each.passes for each in counts),
    )


def draft_is_on(api: Api, prompts: Prompts, depth: int | None) -> list[Clause]:
    """With no stated depth, a server that drafts for some requests must draft for all."""
    if depth == 0:
        return _not_run("--mtp 0 asks for no draft")
    counts = {name: _count(api, prompts, sampling) for name, (sampling, _) in _REQUESTS.items()}
    if not any(counts.values()):
        return _not_run(f"the server gave no draft counts: {api.how_to_count_drafts}")
    drafting = {name for name, drafts in counts.items() if drafts and drafts.proposed}
    if not drafting and depth is None:
        return _not_run("the server drafts for no request: give --mtp D if it should")
    failing = {name for name, drafts in counts.items() if drafts and not drafts.proposed}
    cause = _cause(api, prompts, drafting) if failing else ""

    def clause(name: str, drafts: Drafts | None) -> Clause:
        if drafts is None:
            return Clause.not_run(name, "the server gave no counts, or ended every text at once")
        detail = f"{drafts.accepted} of {drafts.proposed} drafts accepted in {drafts.passes} passes"
        failure = Failure(f"{_REQUESTS[name][1]} had {detail}; {cause}") if name in failing else None
        return Clause.judged(name, drafts.passes, detail, failure)

    return [clause(name, drafts) for name, drafts in counts.items()]


def _not_run(reason: str) -> list[Clause]:
    return [Clause.not_run(name, reason) for name in _REQUESTS]


def _count(api: Api, prompts: Prompts, sampling: Sampling | None) -> Drafts | None:
    """No logprobs and no seed are asked for, since either could be what turns the draft off."""
    counts = []
    for _ in range(ATTEMPTS):
        completion = api.complete(Query(prompts.take(PROMPT), TOKENS, sampling, logprobs=False))
        if len(completion.tokens) > 2:
            if completion.drafts is None:
                break
            counts.append(completion.drafts)
            if completion.drafts.proposed:
                break
    return total(counts) if counts else None


def _cause(api: Api, prompts: Prompts, drafting: set[str]) -> str:
    if not drafting:
        return f"it drafts for no request: {api.how_to_draft}"
    if FOR_GREEDY not in drafting:
        return "temperature 0 turns the draft off"

    def culprits(base: Sampling, settings: dict) -> list[str]:
        counts = {name: _count(api, prompts, replace(base, **{name: value})) for name, value in settings.items()}
        return [name for name, drafts in counts.items() if drafts and not drafts.proposed]

    names = culprits(GREEDY, _ON_GREEDY)
    if "temperature" not in names:
        names += culprits(Sampling(temperature=1.0), _ON_SAMPLED)
    found = " or ".join(f"{name} {(_ON_GREEDY | _ON_SAMPLED)[name]:g}" for name in names)
    cause = f"{found} turns the draft off" if found else "no single setting turns the draft off"
    return cause if UNNAMED in drafting else f"{cause}, and the server fills in settings of its own"


def _counts(texts: Sequence[ServerCompletion]) -> list[Drafts]:
    return [text.drafts for text in texts if text.drafts and text.drafts.passes]


def least_depth(texts: Sequence[ServerCompletion]) -> int:
    return max((math.ceil(each.proposed / each.passes) for each in _counts(texts)), default=0)


def depth_in_use(texts: Sequence[ServerCompletion], stated: int | None) -> int:
    """The stated depth, if the counts allow it. A server may stop a chain where its draft is unsure."""
    least = least_depth(texts)
    if stated is None or least > stated or (_keeps_to(texts, least) and not _keeps_to(texts, stated)):
        return least
    return stated


def _keeps_to(texts: Sequence[ServerCompletion], depth: int) -> bool:
    """Only the last passes of a request may propose less, because the text has no room for more."""
    return all(0 <= each.passes * depth - each.proposed <= depth * (depth + 1) // 2 for each in _counts(texts))


def draft_has_the_stated_depth(texts: Sequence[ServerCompletion], stated: int | None) -> Clause:
    if stated is None:
        return Clause.not_run(DEPTH, "give --mtp D")
    drafts, depth = total(_counts(texts)), depth_in_use(texts, stated)
    if not drafts.passes or (stated and not drafts.proposed):
        return Clause.not_run(DEPTH, "the server reports no drafts")
    detail = f"{drafts.proposed} drafts in {drafts.passes} passes"
    failure = Failure(f"the server drafts to depth {depth} ({detail}), and --mtp says {stated}")
    return Clause.judged(DEPTH, drafts.passes, detail, None if depth == stated else failure)
