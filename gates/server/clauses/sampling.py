"""Sampled tokens follow the stated distribution.

Each test sums, over the tokens, a feature of the drawn token less its mean under the oracle's distribution. That is
the most powerful test for a fault that tilts the distribution towards the feature.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from tapgate.gates import pins
from tapgate.gates.server.noise import POWER, Errors, Noise, Reals, likeliest
from tapgate.gates.server.predictions import Predictions
from tapgate.gates.server.queries import Row
from tapgate.gates.server.transcript import SAMPLED
from tapgate.gates.verdict import Clause, Failure

SAMPLING = "sampled_tokens_follow_the_distribution"
CUT = 1000.0  # nats that leave a token no chance, and stay finite if all are cut


@dataclass
class FeatureSum:
    deviation: float = 0.0
    variance: float = 0.0
    drift: float = 0.0  # the deviation that the imitated rounding would give, on average

    def add(self, feature: Reals, drawn: int, exact: Reals, imitated: Reals) -> None:
        centred = feature - exact @ feature
        self.deviation += centred[drawn]
        self.variance += float(exact @ centred**2)
        self.drift += float(imitated @ centred)

    @property
    def band(self) -> float:
        """The 1 allows for whole counts, where the variance is small."""
        return pins.SERVER_SIGMAS * math.sqrt(self.variance) + pins.SERVER_NOISE_FACTOR * abs(self.drift) + 1

    @property
    def fails(self) -> bool:
        return abs(self.deviation) > self.band

    @property
    def tilt(self) -> float:
        """The fault that fits best, in log odds for each unit of the feature."""
        return self.deviation / self.variance if self.variance else math.inf

    @property
    def least_tilt(self) -> float:
        """The least that fails with `POWER`."""
        needed = self.band + stats.norm.ppf(POWER) * math.sqrt(self.variance)
        return needed / self.variance if self.variance else math.inf


def _scores(rows: Sequence[Row], predictions: Predictions) -> tuple[FeatureSum, FeatureSum, Errors]:
    """For the temperature and for the draft's proposal; and how far each token is below the top k."""
    temperature, proposal, below = FeatureSum(), FeatureSum(), Errors()
    for row in rows:
        assert row.token is not None
        exact, imitated = predictions.exact[row.context], predictions.imitated[row.context]
        kept = likeliest(exact, SAMPLED.top_k)
        below.margins.append((row.context, max(exact[kept[-1]] - exact[row.token], 0)))
        if row.token in kept:
            tempered = np.array([[own[token] for token in kept] for own in (exact, imitated)]) / SAMPLED.temperature
            # Rounding swaps tokens in and out of the top k, so those that stay in it are the likelier ones.
            tempered[1] -= CUT * ~np.isin(kept, likeliest(imitated, SAMPLED.top_k))
            chances = special.softmax(tempered, axis=1)
            temperature.add(tempered[0], kept.index(row.token), *chances)
            proposed = np.array(kept) == predictions.proposals.get((row.context, 1))
            proposal.add(proposed.astype(float), kept.index(row.token), *chances)
    return temperature, proposal, below


def sampled_tokens_follow_the_distribution(
    rows: Sequence[Row], predictions: Predictions, noise: Noise
) -> tuple[Clause, dict[str, float]]:
    temperature, proposal, below = _scores(rows, predictions)
    outside = noise.worst(below)
    if outside is None:
        return Clause.not_run(SAMPLING, "the server gave no sampled tokens that could be identified"), {}
    detail = f"{len(rows)} tokens at temperature {SAMPLED.temperature:g} and top-k {SAMPLED.top_k}"
    figures = {
        "tokens": len(rows),
        "share_of_band": max(outside.ratio, *(abs(s.deviation) / s.band for s in (temperature, proposal))),
        "temperature_tilt": temperature.tilt,
        "least_temperature_tilt": temperature.least_tilt,
        "least_proposal_tilt": proposal.least_tilt,
    }
    failure = None
    if outside.fails:
        message = f"{outside.beyond} of {detail} are outside the top k by more than rounding; look at the top-k filter"
        failure = Failure(message, error=outside.error, band=outside.band)
    elif temperature.fails or proposal.fails:
        failure = _tilted(detail, temperature, proposal)
    elif temperature.least_tilt > 1:
        return Clause.not_run(SAMPLING, f"{detail}: too few to show a doubled temperature; raise --rounds"), figures
    power = f"with {POWER:.0%} power it would catch an error of {temperature.least_tilt:.0%} in 1 / temperature"
    if proposal.least_tilt < 5:
        power += f", or {math.exp(proposal.least_tilt):.1f} times the odds on the draft's proposal"
    return Clause.judged(SAMPLING, len(rows), f"{detail}; {power}", failure), figures


def _tilted(detail: str, temperature: FeatureSum, proposal: FeatureSum) -> Failure:
    """The proposal is often the likeliest token, so one fault moves both scores. The further one names it."""
    score = max(temperature, proposal, key=lambda score: abs(score.deviation) / score.band)
    if score is proposal:
        how = f"{abs(score.deviation):.0f} {'more' if score.deviation > 0 else 'fewer'} are the draft's proposal"
        look_at = "how drafts are accepted, and how a token is drawn after a rejection"
    else:
        how = f"they are {'likelier' if score.deviation > 0 else 'less likely'} tokens"
        look_at = "whether the request's temperature and filters are applied, to drafted rows too"
    sigmas = abs(score.deviation) / math.sqrt(score.variance) if score.variance else math.inf
    message = f"of {detail}, {how} than they should be, by {sigmas:.1f} deviations; look at {look_at}"
    return Failure(message, error=abs(score.deviation), band=score.band)
