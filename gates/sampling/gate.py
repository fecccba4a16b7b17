"""`tapgate gate sampling`."""

from collections.abc import Sequence

from tapgate.gates.instrumented import corpus, load
from tapgate.gates.request import Request
from tapgate.gates.sampling import decode_runs, reference, sampler_clauses
from tapgate.gates.sampling.decode_runs import Case, DrawnRows
from tapgate.gates.sampling.reference import Draw
from tapgate.gates.verdict import Clause, Failure, GateResult
from tapgate.model.engine.config import DEFAULT_DEPTH, EngineConfig, choose_depth
from tapgate.model.generate.sampling_params import Sampling, resolve
from tapgate.model.generate.sequence import Generation
from tapgate.model.generate.speculative import NotFinite

DRAFTS = "drafts_are_made_under_the_model_cards_settings"
SAME_TOKENS = "seed_gives_the_same_tokens_with_the_draft"
VERIFIED = "verified_rows_match_the_reference"
PROPOSED = "proposals_share_the_trunks_settings_and_noise"

# As a user of the released files has them: three from the file, filled in without a flag, and one from the model card.
MODEL_CARD_FILE = {"general.sampling.temp": 1.0, "general.sampling.top_k": 20, "general.sampling.top_p": 0.95}
MODEL_CARD_FLAGS = {"presence_penalty": 1.5}
# Hot enough that a draw is rarely the best token, with a window so short that tokens leave it within a pass.
HOT = Sampling(30.0, top_k=50, repeat_penalty=1.3, frequency_penalty=0.4, presence_penalty=0.6, repeat_last_n=3)
NO_TOP_K = Sampling(0.8, top_p=0.97, min_p=0.001, frequency_penalty=0.5, repeat_last_n=-1)
PENALISED_GREEDY = Sampling(repeat_penalty=1.5, presence_penalty=0.5, repeat_last_n=8)


def cases_for(request: Request) -> list[Case]:
    """The model card's case comes first."""
    text = corpus(request.model, 40)
    cases = [
        Case("model card", text[:6], resolve(MODEL_CARD_FLAGS, MODEL_CARD_FILE).sampling),
        Case("hot", text[2:7], HOT),
    ]
    if request.device.is_gpu:
        cases += [Case("no top-k", text, NO_TOP_K), Case("penalised greedy", text[:20], PENALISED_GREEDY)]
    return [case.reseeded(request.seed + i) for i, case in enumerate(cases)]


def run(request: Request) -> GateResult:
    request.progress("sampling: the sampler alone")
    clauses = [
        sampler_clauses.filters_match_the_reference(request.device, request.model.spec.vocab, request.seed),
        sampler_clauses.draws_follow_the_distribution(request.device, request.seed),
    ]
    request.progress("sampling: texts with the draft off and on")
    result = decode_cases(request, cases_for(request))
    if draft_off := choose_depth(request.model, request.depth)[1]:
        skipped = (DRAFTS, SAME_TOKENS, PROPOSED)
        reason = f"the draft is off, because {draft_off}"
        result.clauses = [Clause.not_run(c.name, reason) if c.name in skipped else c for c in result.clauses]
    result.clauses = clauses + result.clauses
    return result


def decode_cases(request: Request, cases: Sequence[Case]) -> GateResult:
    """Each case gives its tokens three times: plain, with scripted passes, and drafted as `generate` does it.

    In the interpreter only the first case gets the third run.
    """
    depth = choose_depth(request.model, request.depth, DEFAULT_DEPTH if request.device.is_gpu else 1)[0]
    count = 24 if request.device.is_gpu else depth + 4
    ctx = max(len(case.prompt) for case in cases) + count + depth
    config = EngineConfig(ctx=ctx, slots=request.parallel or 2, depth=depth)
    natural, slots, rows = cases if request.device.is_gpu else cases[:1], config.slots, DrawnRows()
    plain: list[Generation] = []
    scripted: list[Generation] = []
    drafted: list[Generation] = []
    with load(request, config) as decoder:
        try:
            for group in _grouped(cases, slots):
                plain += decode_runs.as_generate_runs(decoder, group, count, rows, 0)
                scripted += decode_runs.inspected(decoder, group, plain[-len(group) :], rows)
            for group in _grouped(natural, slots):
                drafted += decode_runs.as_generate_runs(decoder, group, count, rows, depth)
        except NotFinite as error:
            failure = Failure(f"{error}; look at the taps and schedule gates")
            return GateResult("sampling", [Clause.judged(VERIFIED, 1, "no rows to compare", failure)])
    clauses = [
        _drafts_are_made(natural, drafted),
        _same_tokens([*cases, *natural], plain + plain[: len(natural)], scripted + drafted),
        _rows_match(VERIFIED, rows.trunk, "rows of the trunk, rejected ones too"),
        _rows_match(PROPOSED, rows.draft, "rows of the draft"),
    ]
    drafts = [
        {"settings": case.name, "drafted": text.drafted, "accepted": text.accepted}
        for case, text in zip(natural, drafted, strict=True)
    ]
    return GateResult("sampling", clauses, data={"drafts": drafts})


def _grouped(cases: Sequence[Case], size: int) -> list[Sequence[Case]]:
    return [cases[first : first + size] for first in range(0, len(cases), size)]


def _drafts_are_made(cases: Sequence[Case], texts: Sequence[Generation]) -> Clause:
    """Every pass that could use a proposal must make one. Acceptance is the file's affair, and is only reported."""
    failure = None
    for case, text in zip(cases, texts, strict=True):
        drafted_passes = sum(text.drafted_by_depth[:1])
        if drafted_passes < max(text.passes - 1, 1):
            message = (
                f"{case.name}: {drafted_passes} of {text.passes} passes were drafted; look at what turns the draft off"
            )
            failure = failure or Failure(message)
    detail = "; ".join(f"{c.name}: {t.accepted} of {t.drafted} accepted" for c, t in zip(cases, texts, strict=True))
    return Clause.judged(DRAFTS, len(texts), detail, failure)


def _same_tokens(cases: Sequence[Case], plain: Sequence[Generation], drafted: Sequence[Generation]) -> Clause:
    """Equal tokens for a seed make the distributions equal, with no test's error."""
    failure = None
    for case, off, on in zip(cases, plain, drafted, strict=True):
        if on.tokens != off.tokens:
            at = next(i for i in range(len(off.tokens) + 1) if on.tokens[i : i + 1] != off.tokens[i : i + 1])
            failure = failure or Failure(
                f"{case.name}, seed {case.sampling.seed}: from token {at} the draft gives {on.tokens[at : at + 4]}, "
                f"and plain decode {off.tokens[at : at + 4]}"
            )
    tokens = sum(len(text.tokens) for text in drafted)
    return Clause.judged(SAME_TOKENS, tokens, f"{tokens} tokens, with the draft's own and scripted proposals", failure)


def _rows_match(name: str, rows: Sequence[tuple[str, Draw]], what: str) -> Clause:
    failure = next(filter(None, (reference.check(draw, where) for where, draw in rows)), None)
    return Clause.judged(name, len(rows), f"{len(rows)} {what}: penalties, tokens kept and token drawn", failure)
