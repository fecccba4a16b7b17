"""The sampler written plainly in float64. It shares no code with the kernels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tapgate.gates import pins
from tapgate.gates.verdict import Failure
from tapgate.model.generate.sampling_params import Sampling

Reals = NDArray[np.float64]
Tokens = NDArray[np.int64]
ROUNDOFF = 2.0**-24


@dataclass(frozen=True)
class Draw:
    """One row as the sampler saw it, and what it made of it."""

    sampling: Sampling
    history: Sequence[int]  # every token up to this row's own
    logits: NDArray[np.float32]
    scores: NDArray[np.float32]  # after the penalties
    kept: int
    token: int


def penalise(logits: Reals, history: Sequence[int], sampling: Sampling) -> tuple[Reals, Reals]:
    """The logits after the penalties, and the size of the terms that went into each; 0 where nothing changes."""
    last_n = sampling.repeat_last_n
    window = history if last_n < 0 else history[max(len(history) - last_n, 0) :]
    tokens, counts = np.unique(np.array(window, dtype=np.int64), return_counts=True)
    seen = logits[tokens]
    scaled = np.where(seen > 0, seen / sampling.repeat_penalty, seen * sampling.repeat_penalty)
    scores, sizes = logits.copy(), np.zeros_like(logits)
    scores[tokens] = scaled - counts * sampling.frequency_penalty - sampling.presence_penalty
    sizes[tokens] = np.abs(scaled) + counts * abs(sampling.frequency_penalty) + abs(sampling.presence_penalty)
    return scores, sizes


def top_k(scores: Reals, sampling: Sampling) -> Tokens:
    """The k best tokens, best first. A tie goes to the lower token."""
    k = 1 if sampling.greedy else min(sampling.top_k, len(scores)) if sampling.top_k > 0 else len(scores)
    contenders = np.flatnonzero(scores >= np.partition(scores, -k)[-k])
    return contenders[np.argsort(-scores[contenders], kind="stable")][:k]


def surviving(best_first: Reals, sampling: Sampling, slack: float = 0.0) -> int:
    """How many of these scores pass top-p and min-p, each widened by `slack`."""
    odds = np.exp(best_first - best_first[0])
    passed = odds >= sampling.min_p * (1 - slack)
    if sampling.top_p < 1:
        passed &= np.cumsum(odds) - odds < (sampling.top_p + slack) * odds.sum()
    return max(int(passed.sum()), 1)


def distribution(scores: Reals, sampling: Sampling) -> Reals:
    """The probability of each token."""
    tokens = top_k(scores, sampling)
    tokens = tokens[: surviving(scores[tokens], sampling)]
    odds = np.zeros_like(scores)
    odds[tokens] = np.exp((scores[tokens] - scores[tokens[0]]) / (sampling.temperature or 1))
    return odds / odds.sum()


def noise(seed: int, position: int, tokens: Tokens) -> Reals:
    """Gumbel noise from three levels of SplitMix64: the seed's, the position's and the token's."""
    state = np.array([seed], dtype=np.uint64)
    for index in (np.array([0]), np.array([position]), tokens):
        z = state + (index + 1).astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state = z ^ (z >> np.uint64(31))
    uniform = ((state >> np.uint64(32)) + 0.5) / 2**32
    return -np.log(-np.log1p(-uniform))


def check_penalties(draw: Draw, where: str) -> Failure | None:
    expected, sizes = penalise(draw.logits.astype(np.float64), draw.history, draw.sampling)
    errors, bands = np.abs(draw.scores - expected), pins.PENALTY_ROUNDINGS * ROUNDOFF * sizes
    wrong = np.flatnonzero(~(errors <= bands))
    if not len(wrong):
        return None
    token = wrong[np.argmax(errors[wrong])]
    return Failure(
        f"{where}: token {token}'s penalised logit is {draw.scores[token]:.7g}, and the reference gives "
        f"{expected[token]:.7g}; look at the penalty history",
        error=float(errors[token]),
        band=float(bands[token]) or None,
    )


def check_filters(draw: Draw, best_first: Reals, where: str) -> Failure | None:
    """Given the sampler's own scores, the order of tokens is exact, so the count names the set that was kept."""
    least, most = (surviving(best_first, draw.sampling, sign * pins.FILTER_SLACK) for sign in (-1, 1))
    if least <= draw.kept <= most:
        return None
    expected = least if least == most else f"{least} to {most}"
    return Failure(f"{where}: the filters kept {draw.kept} tokens, and the reference keeps {expected}")


def check_token(draw: Draw, tokens: Tokens, where: str) -> Failure | None:
    """The token must win the race of tempered score plus noise among those kept, or tie within rounding."""
    scores, sampling = draw.scores[tokens].astype(np.float64), draw.sampling
    if draw.token not in tokens:
        return Failure(f"{where}: drew token {draw.token}, which the reference's filters remove")
    tempered = (scores - scores[0]) / (sampling.temperature or 1)
    race = tempered + noise(sampling.seed, len(draw.history) - 1, tokens)
    behind = float(race.max() - race[tokens == draw.token][0])
    if behind <= pins.DRAW_SLACK:
        return None
    return Failure(
        f"{where}: drew token {draw.token}, {behind:.2g} behind the reference's {tokens[race.argmax()]}; "
        "look at the temperature and the noise",
        error=behind,
        band=pins.DRAW_SLACK,
    )


def check(draw: Draw, where: str) -> Failure | None:
    if failure := check_penalties(draw, where):
        return failure
    scores = draw.scores.astype(np.float64)
    order = top_k(scores, draw.sampling)
    return check_filters(draw, scores[order], where) or check_token(draw, order[: draw.kept], where)
