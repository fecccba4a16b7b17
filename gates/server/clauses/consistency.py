"""The server agrees with itself."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tapgate.gates.server.clauses.rows import RowJudge, rows_of
from tapgate.gates.server.noise import Errors, Noise, rms, sizes
from tapgate.gates.server.predictions import Predictions
from tapgate.gates.server.queries import Logprobs, Row, Tokens
from tapgate.gates.server.transcript import Repeats, Transcript
from tapgate.gates.verdict import Clause

CACHED = "cached_prefix_agrees_with_cold"
CONCURRENT = "concurrent_requests_agree_with_alone"
REUSED = "reused_slot_agrees_with_its_first_use"
CHUNKED = "chunked_prefill_agrees_with_decode"
PLAIN = "draft_on_agrees_with_draft_off"
REJECTED = "tokens_after_a_rejection_are_right"


def repeats_agree(
    transcript: Transcript, predictions: Predictions, judge: RowJudge, model_is_right: bool
) -> list[Clause]:
    """A repeated row is held to the first answer at the same context.

    Where there is none, as after the texts part at a near-tie, it is held to the oracle, if the first answers were.
    """
    first = {row.context: row.logprobs for row in rows_of(transcript.baseline) if row.logprobs}

    def clause(name: str, repeats: Repeats, subject: str, look_at: str) -> Clause:
        if repeats.skipped:
            return Clause.not_run(name, repeats.skipped)
        errors = _disagreement(rows_of(repeats.completions), first, predictions.exact if model_is_right else None)
        return judge.clause(name, errors, subject, look_at)

    return [
        clause(CACHED, transcript.cached, "a cached prefix changes the answer", "the state kept with the prefix"),
        clause(CONCURRENT, transcript.concurrent, "concurrent requests change the answer", "how a batch finds states"),
        clause(REUSED, transcript.reused, "a slot's last request changes the answer", "how a slot's state is cleared"),
        clause(CHUNKED, transcript.chunked, "a long prompt differs from decode", "the state carried between chunks"),
        clause(PLAIN, transcript.plain, "the two servers differ", "the verifying pass, and what else differs"),
    ]


def _disagreement(
    rows: Sequence[Row], first: Mapping[Tokens, Logprobs], exact: Mapping[Tokens, Logprobs] | None
) -> Errors:
    paired = [row for row in rows if row.logprobs and row.context in first]
    errors = Errors([(row.context, _difference(first[row.context], row.logprobs)) for row in paired])
    if exact is not None:
        errors.logprobs += Errors.of((row for row in rows if row.context not in first), exact).logprobs
        errors.margins = Errors.of(rows, exact).margins
    return errors


def _difference(first: Logprobs, second: Logprobs) -> float:
    """A token that the second list lacks is at most as likely as its last."""
    last = min(second.values())
    return rms(logprob - second.get(token, min(last, logprob)) for token, logprob in first.items())


def tokens_after_a_rejection_are_right(
    transcript: Transcript, rejected: Collection[Tokens], predictions: Predictions, judge: RowJudge
) -> Clause:
    """`rejected` holds each text up to a token that replaced a proposal. The next row starts from a rolled-back state.

    The first tokens of requests are the control: no rollback comes before them.
    """
    if not rejected:
        return Clause.not_run(REJECTED, "the oracle predicts no rejection in these texts: raise --rounds")
    errors = Errors.of((row for row in rows_of(transcript.texts) if row.context in rejected), predictions.exact)
    subject = "first tokens are right, but those after a rejected draft are not"
    clause = judge.clause(REJECTED, errors, subject, "how the recurrent state and the conv window are rolled back")
    if clause.failure and _is_off(Errors.of(rows_of(transcript.first_tokens), predictions.exact), judge.noise):
        return Clause.not_run(REJECTED, "the server is wrong before any rejection too")
    return clause


def _is_off(control: Errors, noise: Noise) -> bool:
    """The control has few rows, so a median beyond the narrowest band counts too."""
    worst = noise.worst(control)
    typical = float(np.median(sizes(control.logprobs))) if control.logprobs else 0
    return bool(worst and worst.fails) or typical > noise.logprobs.narrowest
