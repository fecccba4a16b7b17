"""`tapgate gate server`: ask the server first, run the oracle once on all that it said, and then judge."""

from collections.abc import Iterator

from tapgate.gates.oracle.error.precision import Precision, usual_kv
from tapgate.gates.request import Request
from tapgate.gates.server.apis import connect
from tapgate.gates.server.apis.base import Api
from tapgate.gates.server.clauses import consistency, draft_on, draft_right, model, sampling, tokenizer
from tapgate.gates.server.clauses.rows import RowJudge, rows_of
from tapgate.gates.server.noise import Noise
from tapgate.gates.server.predictions import Predictor
from tapgate.gates.server.prompts import Prompts
from tapgate.gates.server.queries import Query, ServerCompletion
from tapgate.gates.server.target import ServerTarget
from tapgate.gates.server.transcript import Transcript, record, without_the_draft
from tapgate.gates.verdict import Clause, GateResult
from tapgate.model.errors import BadInput

CONCURRENT = 4  # requests, unless -np says otherwise
DEEPEST = 16  # chain that the oracle follows
SPEED_PROMPT, SPEED_TOKENS, SPEED_TEXTS = 8, 64, 2
RESTS_ON_THE_MODEL = "it can be judged only if the server's model is right"


def run(request: Request) -> GateResult:
    target = request.server
    if target is None:
        raise BadInput("the server gate needs a server: give --url")
    request.model.following(target.conventions)  # a wrong name is refused before any request
    prompts = Prompts(request.model, request.seed)
    probe = prompts.take(4)
    api = connect(target.url, target, request.model, probe)
    plain = connect(target.plain_url, target, request.model, probe) if target.plain_url else None
    precision = _precision(target, api, request)
    conventions = (*api.conventions, *target.conventions)
    predictor = Predictor(request.model.following(conventions), request.device.name, api.pairing, request.progress)
    result = GateResult("server", [])
    assumed = f"{precision} and prefill chunks of {target.prefill_chunk}"
    result.notices.append(f"{api.name} at {api.connection.url}, taken to have {assumed}")

    request.progress(f"server: asking {api.name}")
    parallel = request.parallel or CONCURRENT
    transcript = record(
        api, prompts, rounds=target.rounds, chunk=target.prefill_chunk, parallel=parallel, seed=request.seed
    )
    if plain:
        transcript.plain = without_the_draft(plain, transcript.texts)
        _compare_speeds(api, plain, prompts, result)
    if not any(text.tokens for text in transcript.texts):
        raise BadInput(f"{api.connection.url} gave no tokens that could be identified: let it return logprobs")
    ids = tokenizer.tokenizer_gives_the_files_ids(api)
    result.clauses += draft_on.draft_is_on(api, prompts, request.depth)
    result.clauses.append(draft_on.draft_has_the_stated_depth(_counted(transcript), request.depth))

    request.progress("server: running the oracle on its tokens")
    _judge(request, api, transcript, predictor, precision, result)
    result.clauses.append(ids)
    result.notices += _caveats(api, transcript)
    requests = sum(len(each.connection.sent) for each in (api, plain) if each)
    result.data |= {"url": api.connection.url, "api": api.name, "precision": str(precision), "requests": requests}
    return result


def _precision(target: ServerTarget, api: Api, request: Request) -> Precision:
    activations = target.precision or ("ggml" if api.runs_gguf and not request.model.is_checkpoint else "bf16")
    kv = target.kv_precision or usual_kv(activations)
    return Precision(activations, target.state_precision or "f32", kv)


def _caveats(api: Api, transcript: Transcript) -> Iterator[str]:
    if any(each.cached is None for each in transcript.cached.completions):
        yield "the server does not report cache hits, so its cached prefixes may have been cold"
    if api.guesses_tokens:
        yield "the server gives neither ids nor logprobs, so its tokens were found by tokenizing its text"
    if api.lost:
        yield f"{len(api.lost)} texts were not judged: the server fails on output that is not UTF-8"
    if draft_on.least_depth(transcript.texts) and not draft_on.least_depth(transcript.sampled):
        yield "the server reports no drafts for the sampled texts, so its sampling was judged without the draft"


def _counted(transcript: Transcript) -> list[ServerCompletion]:
    """The greedy texts that have counts. One that ends early may do so within a chain, which spoils them."""
    longest = max(len(text.tokens) for text in transcript.texts)
    return [text for text in transcript.texts if text.drafts and len(text.tokens) == longest]


def _compare_speeds(drafting: Api, plain: Api, prompts: Prompts, result: GateResult) -> None:
    queries = [Query(prompts.take(SPEED_PROMPT), SPEED_TOKENS, logprobs=False) for _ in range(SPEED_TEXTS)]

    def speed(api: Api) -> float:
        texts = [api.complete(query) for query in queries]
        return sum(len(text.tokens) for text in texts) / sum(text.seconds for text in texts)

    on, off = speed(drafting), speed(plain)
    result.notices.append(
        f"greedy decode: {on:.1f} tokens/s with the draft and {off:.1f} without, by the client's clock"
    )
    result.data["tokens_per_second"] = {"draft_on": on, "draft_off": off}


def _judge(
    request: Request, api: Api, transcript: Transcript, predictor: Predictor, precision: Precision, result: GateResult
) -> None:
    """Add the clauses that need the oracle."""
    texts = _counted(transcript)
    no_draft = _why_no_draft(request, api, texts)
    depth = min(draft_on.depth_in_use(texts, request.depth), DEEPEST)
    drafted = [] if no_draft else [(text, depth) for text in texts] + [(text, 1) for text in transcript.sampled]
    predictions = predictor.predict(transcript.completions, drafted, precision)
    noise = Noise(predictions, has_choices=predictor.has_choices, guessed_tokens=api.guesses_tokens)
    judge = RowJudge(noise)

    clauses = model.model_is_right(rows_of(transcript.baseline), predictions, judge)
    right = GateResult("model", clauses).passed
    if any(clause.failure for clause in clauses):
        request.progress("server: trying known faults")
        clauses = model.with_known_faults(clauses, rows_of(transcript.baseline), predictions, noise, predictor)
    elif not right:
        result.error = "the server's answers were too few, or its precision too coarse, to judge its model"

    if no_draft or not right:
        clauses.append(Clause.not_run(draft_right.ACCEPTED, no_draft or RESTS_ON_THE_MODEL))
    else:
        clause, result.data["drafts"] = draft_right.accepted_drafts_match_the_oracle(texts, predictions, depth)
        clauses.append(draft_right.with_fitting_conventions(clause, texts, depth, predictor, precision))
    if no_draft:
        clauses.append(Clause.not_run(consistency.REJECTED, no_draft))
    else:
        rejected = draft_right.replay(texts, predictions.proposals, depth).rejected
        clauses.append(consistency.tokens_after_a_rejection_are_right(transcript, rejected, predictions, judge))
    clauses += consistency.repeats_agree(transcript, predictions, judge, right)
    if right:
        rows = rows_of(transcript.sampled)
        clause, result.data["sampling"] = sampling.sampled_tokens_follow_the_distribution(rows, predictions, noise)
        clauses.append(clause)
    else:
        clauses.append(Clause.not_run(sampling.SAMPLING, RESTS_ON_THE_MODEL))
    result.clauses += clauses
    result.data |= {"imitated_median_error": noise.logprobs.typical, "rows": judge.figures}


def _why_no_draft(request: Request, api: Api, texts: list[ServerCompletion]) -> str | None:
    """Why the oracle cannot follow the server's draft through these texts."""
    if request.depth == 0:
        return "--mtp 0 asks for no draft"
    if not texts:
        return f"the server gave no draft counts: {api.how_to_count_drafts}"
    if not draft_on.least_depth(texts):
        return "the server made no drafts for greedy requests with logprobs"
    if api.other_draft:
        return f"the server drafts with {api.other_draft}, and the oracle knows only the MTP layer"
    if not request.model.spec.has_draft:
        return f"the model has no draft, because {request.model.no_draft_reason}: give the draft's file with -md"
    return None
