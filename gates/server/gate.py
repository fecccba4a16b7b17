"""`tapgate gate server`: ask the server first, run the oracle once on all that it said, and then judge."""

from tapgate.gates.oracle.error.precision import Precision
from tapgate.gates.request import Request
from tapgate.gates.server.apis import connect
from tapgate.gates.server.apis.base import Api
from tapgate.gates.server.clauses import consistency, draft_on, draft_right, model, sampling, tokenizer
from tapgate.gates.server.clauses.rows import RowJudge, rows_of
from tapgate.gates.server.completion import Completion, Query
from tapgate.gates.server.noise import Noise
from tapgate.gates.server.prompts import Prompts
from tapgate.gates.server.reference import Referee, Reference
from tapgate.gates.server.target import Target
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
    prompts = Prompts(request.model, request.seed)
    probe = prompts.take(4)
    api = connect(target.url, target, request.model, probe)
    plain = connect(target.plain_url, target, request.model, probe) if target.plain_url else None
    precision = _precision(target, api, request)
    result = GateResult("server", [], [f"{api.name} at {api.connection.url}, taken to have {precision}"])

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
    _judge(request, api, transcript, precision, result)
    result.clauses.append(ids)
    if any(each.cached is None for each in transcript.cached.completions):
        result.notices.append("the server does not report cache hits, so its cached prefixes may have been cold")
    if api.lost:
        result.notices.append(f"{len(api.lost)} texts were not judged: the server fails on output that is not UTF-8")
    requests = sum(len(each.connection.sent) for each in (api, plain) if each)
    result.data |= {"url": api.connection.url, "api": api.name, "precision": str(precision), "requests": requests}
    return result


def _precision(target: Target, api: Api, request: Request) -> Precision:
    activations = target.precision or ("ggml" if api.runs_gguf and not request.model.is_checkpoint else "bf16")
    kv = target.kv_precision or ("bf16" if activations == "bf16" else "f16")
    return Precision(activations, target.state_precision or "f32", kv)


def _counted(transcript: Transcript) -> list[Completion]:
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


def _judge(request: Request, api: Api, transcript: Transcript, precision: Precision, result: GateResult) -> None:
    """Add the clauses that need the oracle."""
    texts = _counted(transcript)
    no_draft = _why_no_draft(request, api, texts)
    depth = min(draft_on.depth_in_use(texts, request.depth), DEEPEST)
    drafted = [] if no_draft else [(text, depth) for text in texts] + [(text, 1) for text in transcript.sampled]
    referee, reference = _run_oracle(request, api, transcript, drafted, precision)
    noise = Noise(reference, has_experts=bool(request.model.spec.experts))
    judge = RowJudge(noise)

    clauses = model.model_is_right(rows_of(transcript.baseline), reference, judge)
    right = GateResult("model", clauses).passed
    if any(clause.failure for clause in clauses):
        request.progress("server: trying known faults")
        clauses = model.with_known_faults(clauses, rows_of(transcript.baseline), reference, noise, referee)
    elif not right:
        result.error = "the server's answers were too few, or its precision too coarse, to judge its model"

    if no_draft or not right:
        clauses.append(Clause.not_run(draft_right.ACCEPTED, no_draft or RESTS_ON_THE_MODEL))
    else:
        clause, result.data["drafts"] = draft_right.accepted_drafts_match_the_oracle(texts, reference, depth)
        clauses.append(clause)
    if no_draft:
        clauses.append(Clause.not_run(consistency.REJECTED, no_draft))
    else:
        rejected = draft_right.replay(texts, reference.proposals, depth).rejected
        clauses.append(consistency.tokens_after_a_rejection_are_right(transcript, rejected, reference, judge))
    clauses += consistency.repeats_agree(transcript, reference, judge, right)
    if right:
        rows = rows_of(transcript.sampled)
        clause, result.data["sampling"] = sampling.sampled_tokens_follow_the_distribution(rows, reference, noise)
        clauses.append(clause)
    else:
        clauses.append(Clause.not_run(sampling.SAMPLING, RESTS_ON_THE_MODEL))
    result.clauses += clauses
    result.data |= {"imitated_median_error": noise.logprobs.typical, "rows": judge.figures}


def _why_no_draft(request: Request, api: Api, texts: list[Completion]) -> str | None:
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


def _run_oracle(
    request: Request, api: Api, transcript: Transcript, drafted: list[tuple[Completion, int]], precision: Precision
) -> tuple[Referee, Reference]:
    def on(device: str) -> tuple[Referee, Reference]:
        referee = Referee(request.model, device, api.pairing)
        return referee, referee.reference(transcript.completions, drafted, precision)

    try:
        return on(request.device.name)
    except RuntimeError as error:
        if not request.device.is_gpu or "out of memory" not in str(error):
            raise
    request.progress("server: the GPU is too full, perhaps of the server, so the oracle runs on the CPU")
    return on("cpu")
