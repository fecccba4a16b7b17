"""How far a right engine may be from the oracle, and how small a fault that leaves visible.

The oracle's imitation of the declared rounding is scored as a server is. A server fails if, at some quantile of those
scores, it has too many rows above a fixed multiple of it. Counting rows is what makes the heavy tail harmless: one
flipped expert can move a logprob by fifty times the median.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from tapgate.gates import pins
from tapgate.gates.server.predictions import CANDIDATES, Predictions
from tapgate.gates.server.queries import TOP, Logprobs, Row, Tokens

Reals = NDArray[np.float64]

FAULT_SIZES = [float(f"{digits}e{power}") for power in range(-3, 1) for digits in (1, 1.5, 2, 3, 5, 7)]
TRIALS, POWER = 20, 0.9


def likeliest(logprobs: Logprobs, count: int) -> list[int]:
    return sorted(logprobs, key=logprobs.__getitem__, reverse=True)[:count]


def rms(differences: Iterable[float]) -> float:
    squares = [difference * difference for difference in differences]
    return math.sqrt(sum(squares) / len(squares))


def logprob_error(logprobs: Logprobs, exact: Logprobs) -> float:
    return rms(logprob - exact[token] for token, logprob in logprobs.items())


def margin(token: int, exact: Logprobs) -> float:
    """How far a greedy token trails the best one."""
    return max(exact.values()) - exact[token]


@dataclass
class Errors:
    """Of some rows, in nats, by context. A context may come more than once."""

    logprobs: list[tuple[Tokens, float]] = field(default_factory=list)
    margins: list[tuple[Tokens, float]] = field(default_factory=list)

    @staticmethod
    def of(rows: Iterable[Row], exact: Mapping[Tokens, Logprobs]) -> "Errors":
        """Greedy rows against the oracle."""
        errors = Errors()
        for row in rows:
            if row.logprobs:
                errors.logprobs.append((row.context, logprob_error(row.logprobs, exact[row.context])))
            if row.token is not None:
                errors.margins.append((row.context, margin(row.token, exact[row.context])))
        return errors


def sizes(errors: Iterable[tuple[Tokens, float]]) -> Reals:
    return np.nan_to_num(np.array([error for _, error in errors], dtype=float), nan=np.inf, posinf=np.inf)


@dataclass(frozen=True)
class Excess:
    """The band that some rows come nearest to failing, or fail by most."""

    kind: str
    error: float  # reached by as many rows as it takes to fail
    band: float
    beyond: int  # rows beyond the band
    allowed: int
    rows: int

    @property
    def fails(self) -> bool:
        return self.beyond > self.allowed

    @property
    def ratio(self) -> float:
        return self.error / self.band

    def __str__(self) -> str:
        return (
            f"{self.beyond} of {self.rows} rows have a {self.kind} above {self.band:.2g}, "
            f"where rounding explains {self.allowed}"
        )


@functools.cache
def _rows_allowed(rows: int, rank: int, samples: int) -> int:
    """How many of `rows` may pass the `rank`th largest of `samples`, if all come from one distribution."""
    chances = stats.betabinom.pmf(np.arange(rows + 1), rows, rank, samples + 1 - rank)
    at_least = np.cumsum(chances[::-1])[::-1]
    return int(np.sum(at_least > pins.SERVER_FALSE_ALARM)) - 1


class Bands:
    """For one kind of error."""

    def __init__(self, kind: str, imitated: Reals, floor: float, tail_floor: float, least_gross: float = 0) -> None:
        self.kind, self._samples = kind, len(imitated)
        ranked = np.sort(imitated)[::-1]
        self.typical = float(np.median(imitated))
        self._by_rank: dict[int, float] = {}
        for quantile, share in pins.SERVER_SHARES_ABOVE.items():
            rank = max(math.ceil(share * len(ranked)), 1)
            least = floor if quantile == "median" else max(floor, tail_floor)
            self._by_rank[rank] = max(pins.SERVER_NOISE_FACTOR * float(ranked[rank - 1]), least)
        self.narrowest = min(self._by_rank.values())
        far_beyond = pins.SERVER_GROSS_BANDS * max(self._by_rank.values())
        self.gross = max(pins.SERVER_GROSS_ERROR, far_beyond, least_gross)  # one row fails here

    def _limits(self, rows: int) -> list[tuple[float, int]]:
        """Each band that this many rows could fail, with the rows that it allows."""
        limits = [(band, _rows_allowed(rows, rank, self._samples)) for rank, band in self._by_rank.items()]
        return [(band, allowed) for band, allowed in (*limits, (self.gross, 0)) if allowed < rows and band < math.inf]

    def excesses(self, errors: Reals) -> list[Excess]:
        ranked = np.sort(errors)[::-1]
        return [
            Excess(self.kind, float(ranked[allowed]), band, int(np.sum(errors > band)), allowed, len(errors))
            for band, allowed in self._limits(len(errors))
        ]

    def fail(self, trials: Reals) -> NDArray[np.bool_]:
        """For errors [trials, rows]."""
        failed = np.zeros(len(trials), dtype=bool)
        for band, allowed in self._limits(trials.shape[1]):
            failed |= np.sum(trials > band, axis=1) > allowed
        return failed


class Noise:
    def __init__(self, predictions: Predictions, has_choices: bool, guessed_tokens: bool = False) -> None:
        """A token that is guessed from text can be the wrong one, so then no single row fails a server."""
        self._exact = predictions.exact
        imitated = Errors.of(map(_as_a_server, predictions.imitated.items()), predictions.exact)
        tail_floor = pins.SERVER_ROUTING_FLOOR if has_choices else 0.0
        self.logprobs = Bands("logprob error", sizes(imitated.logprobs), pins.SERVER_FLOOR, tail_floor)
        floor = pins.SERVER_MARGIN_BANDS * self.logprobs.narrowest  # most margins are 0, and the rest are near-ties
        # A row that rounding moves by nats may keep its best token, so the logprobs show that tail better.
        gross = math.inf if guessed_tokens else self.logprobs.gross
        self.margins = Bands("margin", sizes(imitated.margins), floor, tail_floor, gross)

    def worst(self, errors: Errors) -> Excess | None:
        """None if there are no rows."""
        found = self.logprobs.excesses(sizes(errors.logprobs)) + self.margins.excesses(sizes(errors.margins))
        return max(found, key=lambda excess: excess.ratio, default=None)

    def sensitivity(self, errors: Errors) -> float | None:
        """The least RMS of a random error in every logit that these rows would show, nine times in ten."""
        random = np.random.default_rng(0)
        unit_errors = np.sqrt(random.chisquare(TOP, (TRIALS, len(errors.logprobs))) / TOP)
        rows = [sorted(self._exact[context].values(), reverse=True)[:CANDIDATES] for context, _ in errors.margins]
        exact = np.array(rows).reshape(-1, CANDIDATES)
        unit_noise = random.standard_normal((TRIALS, *exact.shape))
        for size in FAULT_SIZES:
            chosen = (exact + size * unit_noise).argmax(-1)
            margins = exact[:, 0] - exact[np.arange(len(exact)), chosen]
            if np.mean(self.logprobs.fail(size * unit_errors) | self.margins.fail(margins)) >= POWER:
                return size
        return None


def _as_a_server(imitated: tuple[Tokens, Logprobs]) -> Row:
    context, logprobs = imitated
    top = likeliest(logprobs, TOP)
    return Row(context, top[0], {token: logprobs[token] for token in top})
