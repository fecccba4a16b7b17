"""One tap's residuals, summed so that they can be tested as a whole, and by head, channel, expert and position.

Shapes: R rows, G a row's heads or chosen experts (or 1), D the elements of each.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tapgate.gates import pins
from tapgate.gates.judge.diagnose.signatures.fault import Fault
from tapgate.gates.judge.pooled.statistics import (
    NARROW,
    PART,
    WHOLE,
    Allowance,
    Fit,
    Measure,
    Terms,
    among,
    fit,
    scaled_error_limit,
)
from tapgate.gates.oracle.graph.nodes import Node, Role
from tapgate.gates.oracle.graph.timeline import RowChunk

_MEDIAN_OF = 32  # elements of a head that give its typical variance


def by_head(node: Node, x: Tensor) -> Tensor:
    """Rows of a tap as [R, G, D]."""
    if (node.role is Role.PER_EXPERT and len(node.shape) > 1) or len(node.shape) > 2:
        return x.flatten(2)
    if node.head_dim and node.head_dim > 1 and not node.state:
        return x.unflatten(-1, (-1, node.head_dim))
    return x.flatten(1)[:, None]


@dataclass(frozen=True)
class Residual:
    """Some rows of a tap, less the oracle's."""

    scaled: Tensor  # [R, G, D], in deviations
    weight: Tensor  # one over each deviation; zero where an element is left out

    @staticmethod
    def of(node: Node, difference: Tensor, variance: Tensor, compared: Tensor) -> "Residual":
        """An element's variance is least sure where it is smallest, so each gets a share of its head's median."""
        variance = by_head(node, variance)
        typical = variance[..., :: max(1, variance.shape[-1] // _MEDIAN_OF) | 1].median(-1, keepdim=True).values
        weight = torch.add(variance, typical, alpha=pins.TYPICAL_VARIANCE_SHARE).rsqrt_()
        weight = weight.mul_(compared[:, None, None]).nan_to_num_(0, 0)
        return Residual((by_head(node, difference) * weight).nan_to_num_(0, 0, 0), weight)

    def __getitem__(self, rows: slice | Tensor) -> "Residual":
        return Residual(self.scaled[rows], self.weight[rows])


@dataclass(frozen=True)
class Pattern:
    """What a tap's error looks like. It decides no verdict, only the advice."""

    deviation: float  # the expected rounding error, relative to the tap
    scaled_error: float  # RMS, in deviations: about 1 or less for an engine that rounds as declared
    row_error: float  # a row's squared error, in variances
    typical_error: float  # the RMS in the median row
    least_error: float  # and in the row that errs least
    gain: float
    gain_share: float  # of the squared error, what a gain for each head accounts for
    repeats: float  # how much of it every row shares: about 1 for rounded activations, and more for other weights


class Sizes(NamedTuple):
    """As in a `Fit`, for a test whose limit needs no standard error."""

    size: np.ndarray
    explained: np.ndarray


class Sums:
    """Several quantities [Q, R, G, D], summed for each row and head, and for each channel."""

    def __init__(self, terms: Terms, channels_span_heads: bool) -> None:
        self.terms = terms
        self._dims = (1,) if channels_span_heads else (1, 2)
        self._rows: list[Tensor] = []
        self._channels: Tensor | None = None
        self._where: list[tuple[int, int, int]] = []
        self._experts: list[Tensor] = []

    def add(self, rows: Sequence[tuple[int, int, int]], experts: Tensor | None, *quantities: Tensor) -> None:
        """`rows` are from `places`."""
        self._where += rows
        self._experts += [] if experts is None else [experts]
        stacked = torch.stack(quantities)
        self._rows.append(stacked.sum(3))
        channels = stacked.sum(self._dims).flatten(1)
        self._channels = channels if self._channels is None else self._channels + channels
        self.head_width = quantities[0].shape[2]

    @cached_property
    def rows(self) -> np.ndarray:
        """[Q, R, G]."""
        return torch.cat(self._rows, 1).cpu().numpy()

    @cached_property
    def channels(self) -> np.ndarray:
        assert self._channels is not None
        return self._channels.cpu().numpy()

    def squared_over_channels(self, quantity: int) -> Tensor:
        """Summed on the device: a state has half a million channels, and mostly needs no more of them than this."""
        assert self._channels is not None
        return self._channels[quantity].square().sum()

    @cached_property
    def experts(self) -> np.ndarray | None:
        """[R, G], if the heads are chosen experts."""
        complete = self._experts and len(self._experts) == len(self._rows)
        return torch.cat(self._experts).cpu().numpy() if complete else None

    @cached_property
    def places(self) -> np.ndarray:
        """Each row's step, position and token: [3, R]."""
        return np.array(self._where).T

    @cached_property
    def clusters(self) -> np.ndarray:
        """Rows of one token may repeat their errors, so they count as one."""
        return np.unique(self.places[2], return_inverse=True)[1]

    @cached_property
    def distinct_rows(self) -> float:
        return len(self.clusters) ** 2 / np.square(np.bincount(self.clusters)).sum()

    def fit(self, products: np.ndarray, squares: np.ndarray, groups: np.ndarray | int) -> Fit:
        """Fit sums [R, G] within each group, whose numbers broadcast to that shape."""
        count = int(np.max(groups)) + 1
        cells = np.broadcast_to(self.clusters[:, None] * count + groups, squares.shape).ravel()
        size = (int(self.clusters.max()) + 1) * count
        summed = [np.bincount(cells, x.ravel(), size).reshape(-1, count) for x in (products, squares, squares > 0)]
        fitted = fit(summed[0], summed[1], summed[2].sum(0) * self.head_width, self.terms.quantile)
        grown = min(1, self.places[1].max() / pins.FIXED_HALF_SUM_POSITIONS)
        return fitted._replace(least=self.terms.sums_in_f16 * grown * pins.FIXED_MOST_SIGMAS, gain=self.terms.gain)

    def fit_whole(self, products: int, squares: int) -> Fit:
        """Rounded weights give each channel a fixed error, so the scatter between channels counts too."""
        quantile = self.terms.quantile
        by_row = self.fit(self.rows[products], self.rows[squares], 0)
        by_channel = fit(self.channels[products][:, None], self.channels[squares][:, None], 1, quantile)
        at_most = quantile * by_row.deviation / np.sqrt(by_channel.clusters)
        return by_row._replace(noise=np.maximum(by_row.noise, np.fmin(by_channel.noise, at_most)))

    def worst(
        self, test: str, found: Fit | Sizes, limits: np.ndarray | float, where: Callable[[int], str], subject: str = ""
    ) -> Measure:
        """The group that is furthest towards its limit."""
        limits = np.fmin(limits, np.full(found.size.shape, math.inf))  # NaN is no limit
        at = int((np.abs(found.size) / limits).argmax())
        step, rows = int(self.places[0, 0]), len(self._where)
        explained = float(found.explained[at]) / rows
        return Measure(test, float(found.size[at]), float(limits[at]), step, rows, where(at), subject, explained)


def places(chunk: RowChunk, rows: int) -> list[tuple[int, int, int]]:
    """The step, position and token of a chunk's last rows."""
    assert chunk.step is not None
    return [(chunk.step, chunk.start + row, chunk.tokens[row]) for row in range(chunk.rows - rows, chunk.rows)]


def _whole(index: int) -> str:
    return ""


def _positions(octave: int) -> str:
    return f"positions {(1 << octave) >> 1:,} to {(1 << octave) - 1:,}"


_ERRORS, _PRODUCTS, _SQUARES, _MEANS = range(4)


class Pool:
    """A tap's rows that took the same kernels: one precision, and either prefill or decode."""

    def __init__(self, node: Node, terms: Terms) -> None:
        self._node = node
        self._sums = Sums(terms, channels_span_heads=node.role is not Role.PER_EXPERT)
        self._errors = torch.zeros((), dtype=torch.float64)

    def add(
        self, rows: Sequence[tuple[int, int, int]], residual: Residual, value: Tensor, experts: Tensor | None
    ) -> None:
        z, y = residual.scaled, (by_head(self._node, value) * residual.weight).nan_to_num_(0, 0, 0)
        errors = z.square()
        self._errors = self._errors + errors.sum()
        errors.clamp_(max=pins.SCALED_ERROR_CLIP**2)
        self._sums.add(rows, experts if len(self._node.shape) > 1 else None, errors, z * y, y.square(), z)

    def pattern(self) -> Pattern:
        sums = self._sums
        total, shared = torch.stack([self._errors.clamp(min=1e-300), sums.squared_over_channels(_MEANS)]).tolist()
        _, products, squares, _ = sums.rows.sum(1)
        elements = (sums.rows[_SQUARES] > 0).sum() * sums.head_width
        by_row = np.sqrt(sums.rows[_ERRORS].mean(1) / sums.head_width)
        return Pattern(
            deviation=math.sqrt(elements / squares.sum()) if elements else math.inf,
            scaled_error=math.sqrt(total / (sums.rows[0].size * sums.head_width)),
            row_error=total / len(sums.clusters),
            typical_error=float(np.median(by_row)),
            least_error=float(by_row.min()),
            gain=float(products.sum() / squares.sum()) if elements else 0.0,
            gain_share=float((np.square(products) / squares.clip(1e-300)).sum()) / total,
            repeats=shared / total * sums.distinct_rows / len(sums.clusters),
        )

    def measures(self) -> list[Measure]:
        found = list(self._scaled_errors())
        if self._sums.clusters.max() + 1 >= pins.POOLED_LEAST_CLUSTERS:
            found += self._fits()
        return found

    def _scaled_errors(self) -> Iterator[Measure]:
        sums = self._sums
        errors = sums.rows[_ERRORS] / sums.head_width
        heads, width, distinct = errors.shape[1], errors.shape[1] * sums.head_width, sums.distinct_rows

        def tested(means: np.ndarray, elements: float, where: Callable[[int], str]) -> Measure:
            return sums.worst("scaled error", Sizes(np.sqrt(means), 0 * means), scaled_error_limit(elements), where)

        yield tested(errors.mean()[None], width * distinct, _whole)
        by_row = tested(errors.mean(1), width, lambda row: f"position {sums.places[1, row]:,}")
        yield replace(by_row, step=int(sums.places[0, errors.mean(1).argmax()]), rows=1)
        if heads > 1 and self._node.role is not Role.PER_EXPERT:
            yield tested(errors.mean(0), sums.head_width * distinct, "head {}".format)
        if not self._node.state:
            yield tested(sums.channels[_ERRORS] / self._rows_of_a_channel, distinct, "channel {}".format)

    @property
    def _rows_of_a_channel(self) -> float:
        return self._sums.rows[0].size * self._sums.head_width / self._sums.channels.shape[1]

    def _fits(self) -> Iterator[Measure]:
        sums = self._sums
        whole = sums.fit_whole(_PRODUCTS, _SQUARES)
        yield sums.worst("gain", whole, WHOLE.limit(whole), _whole)
        if math.prod(self._node.shape) >= pins.NARROW_BELOW:
            counts = (sums.rows[_SQUARES] > 0) * float(sums.head_width)
            for index, (groups, where) in enumerate(self._groupings()):
                bias = sums.fit(sums.rows[_MEANS], counts, groups)
                yield sums.worst("bias", bias, PART.linear_limit(bias, whole.deviation), where)
                if index:
                    gain = sums.fit(sums.rows[_PRODUCTS], sums.rows[_SQUARES], groups)
                    yield sums.worst("gain", gain, PART.limit(gain), where)
        if not self._node.state:
            yield from self._by_channel()

    def _groupings(self) -> Iterator[tuple[np.ndarray | int, Callable[[int], str]]]:
        sums = self._sums
        yield 0, _whole
        yield np.frexp(sums.places[1])[1][:, None], _positions
        if sums.experts is not None:
            yield sums.experts, "expert {}".format
        elif (heads := sums.rows.shape[2]) > 1:
            yield np.arange(heads), "head {}".format

    def _by_channel(self) -> Iterator[Measure]:
        """A channel's fixed error can be a whole draw of its rounding error, so the limit is a band."""
        sums, rows = self._sums, self._rows_of_a_channel
        _, products, squares, means = sums.channels
        quantile = among(sums.terms.quantile, 2 * len(means))
        sigmas = max(pins.SIGMAS, quantile) + quantile / math.sqrt(sums.distinct_rows)
        with np.errstate(all="ignore"):
            gains, limits = np.nan_to_num(products / squares), sigmas * np.sqrt(rows / squares)
        yield sums.worst("gain", Sizes(gains, gains * products), limits, "channel {}".format)
        yield sums.worst("bias", Sizes(means / rows, np.square(means) / rows), sigmas, "channel {}".format)


class Projection:
    """A tap's residual along one direction: an untapped op's share of the tap, or what a known fault would add."""

    def __init__(self, node: Node, terms: Terms) -> None:
        self._node = node
        self._sums = Sums(terms, channels_span_heads=node.role is not Role.PER_EXPERT)

    def add(self, rows: Sequence[tuple[int, int, int]], residual: Residual, direction: Tensor) -> None:
        d = (by_head(self._node, direction) * residual.weight).nan_to_num_(0, 0, 0)
        self._sums.add(rows, None, residual.scaled * d, d.square())

    def share(self, op: str, allowance: Allowance) -> Measure:
        fitted = self._sums.fit_whole(0, 1)
        return self._sums.worst("share", fitted, allowance.limit(fitted), _whole, op)

    def known_fault(self, fault: Fault, unit: float) -> Measure:
        """The fit is 0 without the fault and 1 with it. `unit` is the tap's deviation, relative to itself."""
        fitted = self._sums.fit_whole(0, 1)
        limit = np.maximum(WHOLE.linear_limit(fitted, np.array(unit)), pins.KNOWN_FAULT_SHARE)
        if fault.silences:  # then all of a right engine's rounding error may lie along it
            limit = np.maximum(limit, pins.POOLED_MARGIN * fitted.deviation)
        return self._sums.worst("known fault", fitted, limit, _whole, fault.id)


class ExpertShares:
    """A tap's residual along each chosen expert's weighted output."""

    def __init__(self, terms: Terms) -> None:
        self._sums = Sums(terms, channels_span_heads=False)

    def add(self, rows: Sequence[tuple[int, int, int]], residual: Residual, outputs: Tensor, experts: Tensor) -> None:
        d = (outputs * residual.weight).nan_to_num_(0, 0, 0)
        self._sums.add(rows, experts, residual.scaled * d, d.square())

    def measures(self, op: str) -> Iterator[Measure]:
        sums = self._sums
        assert sums.experts is not None
        ranks = np.arange(sums.experts.shape[1])
        for groups, where in (
            (sums.experts, "expert {}".format),
            (ranks, lambda rank: f"each row's choice {rank + 1}"),
        ):
            fitted = sums.fit(sums.rows[0], sums.rows[1], groups)
            yield sums.worst("share", fitted, NARROW.limit(fitted), where, op)
