"""The draft is right: given the server's greedy texts, the oracle's draft is accepted as often as the server's."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tapgate.gates import pins
from tapgate.gates.oracle.error.precision import Precision
from tapgate.gates.server.clauses.draft_on import total
from tapgate.gates.server.predictions import DraftKey, Predictions, Predictor
from tapgate.gates.server.queries import Drafts, ServerCompletion, Tokens
from tapgate.gates.verdict import Clause, Failure

ACCEPTED = "accepted_drafts_match_the_oracle"

LOOK_AT = "the draft's weights and norm gains, the hidden row that it is fed, and its cache"


@dataclass
class Replay:
    """Speculative decoding of known texts."""

    proposed: int = 0
    accepted: int = 0
    passes: int = 0
    rejected: set[Tokens] = field(default_factory=set)  # a text, up to a token that replaced a proposal


def replay(texts: Sequence[ServerCompletion], proposals: Mapping[DraftKey, int], depth: int) -> Replay:
    """A text's last token is never proposed."""
    found = Replay()
    for completion in texts:
        text, first = completion.text, len(completion.prompt) + 1
        while first < len(text):
            chain = range(first, min(first + depth, len(text) - 1))
            miss = next((at for at in chain if proposals[text[:at], at - first + 1] != text[at]), chain.stop)
            if miss in chain:
                found.rejected.add(text[: miss + 1])
            found.proposed += len(chain)
            found.accepted += miss - first
            found.passes += 1
            first = miss + 1
    return found


def _within_the_text(completion: ServerCompletion) -> Drafts:
    """Some servers count drafts that they accepted past the last token."""
    drafts = completion.drafts
    assert drafts is not None
    most = max(len(completion.tokens) - 1 - drafts.passes, 0)
    return Drafts(drafts.proposed, min(drafts.accepted, most), drafts.passes)


def _near_ties(texts: Sequence[ServerCompletion], predictions: Predictions, depth: int) -> int:
    """Tokens at which the imitated rounding changes whether some proposal is accepted."""
    count = 0
    for row in (row for text in texts for row in text.rows()):
        keys = [key for step in range(1, depth + 1) if (key := (row.context, step)) in predictions.proposals]
        count += any(
            (predictions.proposals[k] == row.token) != (predictions.imitated_proposals[k] == row.token) for k in keys
        )
    return count


def accepted_drafts_match_the_oracle(
    texts: Sequence[ServerCompletion], predictions: Predictions, depth: int
) -> tuple[Clause, dict[str, float]]:
    reported = total([_within_the_text(text) for text in texts])
    predicted = replay(texts, predictions.proposals, depth)
    variance = _near_ties(texts, predictions, depth) + 1.0
    least = float(predicted.accepted)
    detail = f"{reported.accepted} of {reported.proposed} accepted at depth {depth}; "
    detail += f"the oracle predicts {predicted.accepted} of {predicted.proposed}"
    if reported.proposed * predicted.passes < pins.SERVER_FULL_CHAINS * predicted.proposed * reported.passes:
        # Proposals that survive a cut for confidence are accepted at least as often as all are.
        rate = predicted.accepted / predicted.proposed
        least = max(min(rate * reported.proposed, least), pins.SERVER_LEAST_DRAFT_SHARE * predicted.accepted)
        variance += reported.proposed * rate * (1 - rate)
        detail += " with full chains, which the server cuts short"
    band = pins.SERVER_SIGMAS * math.sqrt(variance)
    low, high = math.ceil(least - band), math.floor(predicted.accepted + band)
    figures: dict[str, float] = {
        "reported": reported.accepted,
        "predicted": predicted.accepted,
        "least": low,
        "most": high,
    }
    figures["share_of_band"] = max(least - reported.accepted, reported.accepted - predicted.accepted, 0) / band
    if not low <= reported.accepted <= high:
        look_at = LOOK_AT if reported.accepted < low else "whether it accepts drafts that it should reject"
        message = f"drafts: {detail}, and near-ties allow {low} to {high}; look at {look_at}"
        failure = Failure(message, error=abs(reported.accepted - predicted.accepted), band=band)
        return Clause.judged(ACCEPTED, predicted.passes, detail, failure), figures
    if low <= 0:
        return Clause.not_run(ACCEPTED, f"{detail}: too few to show a broken draft; raise --rounds"), figures
    return Clause.judged(ACCEPTED, predicted.passes, f"{detail}; would catch under {low} or over {high}"), figures


def with_fitting_conventions(
    clause: Clause, texts: Sequence[ServerCompletion], depth: int, predictor: Predictor, precision: Precision
) -> Clause:
    """Where a model's references disagree about its draft, a server that fails may follow the other one."""
    spec = predictor.model.spec
    if not clause.failure or not spec.has_conventions:
        return clause

    def fits(convention: str) -> bool:
        predictions = predictor.following(convention).predict(texts, [(text, depth) for text in texts], precision)
        return accepted_drafts_match_the_oracle(texts, predictions, depth)[0].verdict == "pass"

    matches = tuple(f"--convention {other}" for other in spec.conventions.others() if fits(other))
    return replace(clause, failure=replace(clause.failure, matches=matches))
