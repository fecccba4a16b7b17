"""Fitting a residual to a direction, and the limit that a right engine's fit stays within.

With r the residual, d a direction and s each element's deviation, the fit is sum(r d / s²) / sum(d² / s²). Its terms
are summed by cluster, such as all rows of one token, and the scatter between clusters gives its standard error.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from tapgate.gates import pins


def significance(taps: int) -> float:
    """The normal quantile at which all tests of this many taps together stay within the false-alarm budget."""
    return -NormalDist().inv_cdf(pins.POOLED_FALSE_ALARM / (2 * pins.POOLED_TESTS_PER_TAP * max(taps, 1)))


def among(quantile: float, tests: int) -> float:
    """That quantile, raised for a tap that has more tests than most, as it does with two for each channel."""
    return math.sqrt(quantile**2 + 2 * math.log(max(1, tests / pins.POOLED_TESTS_PER_TAP)))


class Terms(NamedTuple):
    """What a tap is tested on."""

    quantile: float  # from `significance`
    sums_in_f16: bool = False  # it is computed through an attention that may
    gain: float = 0.0  # the fixed gain error that its inputs may have


class Fit(NamedTuple):
    """Each field has one entry for each group that was fitted."""

    size: np.ndarray
    noise: np.ndarray  # how far chance can move the size; infinite with too few clusters
    deviation: np.ndarray  # the size at which the direction is as large as the rounding error
    explained: np.ndarray  # the squared error, in variances, that the fit accounts for
    clusters: np.ndarray  # the effective number: a few heavy ones count as few
    least: float = 0.0  # deviations of fixed error that these rows may have, whatever the allowance
    gain: float = 0.0  # the same, as a share of the direction


def fit(products: np.ndarray, squares: np.ndarray, elements: np.ndarray | float, quantile: float) -> Fit:
    """From each cluster's sums [clusters, groups] of r d / s² and of d² / s², and each group's count of elements."""
    with np.errstate(all="ignore"):
        total = squares.sum(0)
        size, shares = products.sum(0) / total, squares / total
        clusters = 1 / np.square(shares).sum(0)
        error = np.sqrt(np.square(products / total - size * shares).sum(0) * clusters / (clusters - 1))
        noise = np.where(clusters >= pins.POOLED_LEAST_CLUSTERS, _student(quantile, clusters - 1) * error, np.inf)
        size, deviation = np.nan_to_num(size), np.where(total > 0, np.sqrt(elements / total), np.inf)
        return Fit(size, noise, deviation, np.square(size) * total, clusters)


def _student(quantile: float, freedom: np.ndarray) -> np.ndarray:
    """An upper bound on Student's t at a normal quantile, after Wallace."""
    return np.sqrt(freedom * np.expm1(quantile**2 / (freedom - 0.5)))


@dataclass(frozen=True)
class Allowance:
    """The fixed error that a right engine may have along a direction. No number of rows averages it out."""

    relative: float  # as a share of the direction
    least: float  # and its bounds, in deviations
    most: float

    def limit(self, fitted: Fit) -> np.ndarray:
        """A fit must pass the fixed error significantly, and by a factor. Noise in d adds a deviation squared."""
        deviation, relative = fitted.deviation, max(self.relative, fitted.gain)
        fixed = np.clip(relative, max(self.least, fitted.least) * deviation, self.most * deviation)
        fixed = fixed + np.square(deviation)
        return np.maximum(pins.POOLED_MARGIN * fixed, fixed + fitted.noise)

    def linear_limit(self, fitted: Fit, unit: np.ndarray) -> np.ndarray:
        """For a direction that owes nothing to the inputs' noise. `unit` is the tap's deviation, relative to itself."""
        relative = max(self.relative, fitted.gain)
        with np.errstate(all="ignore"):
            fixed = np.clip(relative / unit, max(self.least, fitted.least), self.most) * fitted.deviation
        return np.maximum(pins.POOLED_MARGIN * fixed, fixed + fitted.noise)


WHOLE = Allowance(pins.FIXED_GAIN, pins.FIXED_LEAST_SIGMAS, pins.FIXED_MOST_SIGMAS)
PART = Allowance(pins.FIXED_PART_GAIN, pins.FIXED_PART_LEAST_SIGMAS, pins.FIXED_PART_MOST_SIGMAS)
NARROW = Allowance(pins.FIXED_NARROW_GAIN, pins.FIXED_LEAST_SIGMAS, pins.FIXED_MOST_SIGMAS)


def scaled_error_limit(elements: float) -> float:
    """For the RMS of r / s. Each element is clipped, so that no single one can reach this."""
    return pins.SCALED_ERROR + pins.SCALED_ERROR_CLIP / elements**0.5


@dataclass(frozen=True)
class Measure:
    """One pooled test's result."""

    test: str  # "scaled error", "gain", "bias", "share" or "known fault"
    size: float  # in deviations for a scaled error or a bias; otherwise a share of the direction
    limit: float
    step: int  # the first that was pooled, or the row's own
    rows: int
    where: str = ""  # such as "head 3"; empty for the whole tap
    subject: str = ""  # the op whose share it is, or the known fault's id
    explained: float = 0.0  # of a row's squared error, in variances. It only picks the test that a finding names

    @property
    def ratio(self) -> float:
        """Above 1 fails. A known fault shows only as a positive size."""
        return (max(self.size, 0) if self.test == "known fault" else abs(self.size)) / self.limit

    @property
    def reach(self) -> float:
        """The smallest fault of either sign that would have failed, on top of what was measured."""
        return self.limit + abs(self.size)
