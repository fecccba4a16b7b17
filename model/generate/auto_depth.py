"""`--mtp auto`: each pass takes the depth that promises the most tokens a second."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from statistics import median_low

from tapgate.model.generate.sequence import Completion

MEMORY = 0.99  # the weight that a proposal's fate keeps from one pass to the next
LIKENESS = 8  # a place in the chain starts from the rate of the one before it, with the weight of this many proposals
LEAST_TIMINGS, KEPT_TIMINGS = 2, 4  # of each depth; the quickest stands for it, since a pass is only ever held up
KEPT_CHANGES = 16  # the jitter is the median of this many changes in time, from a pass to the next of its depth
DOUBT = 3  # jitters by which an unused depth is taken to speed up, while the count of passes grows by a factor of e
TIMINGS_LAST = 256  # passes, after which all are timed anew


class _PassTimes:
    """The time of a pass at each depth, for one number of slots.

    While an expert cache warms, passes jitter and grow quicker, so a depth that was timed early seems too slow.
    An unused depth is therefore taken to speed up in step with the jitter, until it is worth timing again.
    """

    def __init__(self) -> None:
        self._recent: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=KEPT_TIMINGS))
        self._changes: deque[float] = deque(maxlen=KEPT_CHANGES)
        self._passes, self._jitter = KEPT_TIMINGS, 0.0  # not from 0, so that the first timings last a few passes
        self._last_timed: dict[int, tuple[int, float]] = {}  # the count of passes and the jitter at that time

    def seconds(self, depth: int) -> float | None:
        if len(self._recent[depth]) < LEAST_TIMINGS:
            return None
        passes, jitter = self._last_timed[depth]
        return min(self._recent[depth]) / (1 + DOUBT * max(jitter, self._jitter) * math.log(self._passes / passes))

    def add(self, depth: int, seconds: float) -> None:
        if recent := self._recent[depth]:
            self._changes.append(abs(math.log(seconds / recent[-1])))
            self._jitter = median_low(self._changes)
        recent.append(seconds)
        self._passes += 1
        self._last_timed[depth] = self._passes, self._jitter


class AutoDepth:
    """Learns the draft's acceptance and the time of a pass as texts are decoded. It cannot change their tokens.

    Old evidence fades towards full acceptance, so a draft that stopped paying is tried again every so often.
    """

    def __init__(self, deepest: int) -> None:
        self.deepest = deepest
        self.passes_by_depth = [0] * (deepest + 1)
        self._reached = [0.0] * deepest  # proposals at each place in the chain, after only accepted ones
        self._accepted = [0.0] * deepest
        self._times: dict[int, _PassTimes] = defaultdict(_PassTimes)

    def choose(self, slots: int) -> int:
        """For a pass of that many slots. An untimed depth is tried if it would pay at the cost of the one below."""
        times = self._times[slots]
        if times.seconds(0) is None:
            return 0
        rates = [
            tokens / (times.seconds(depth) or times.seconds(depth - 1) or math.inf)
            for depth, tokens in enumerate(self._expected_tokens())
        ]
        return rates.index(max(rates))

    def observe(self, completions: Sequence[Completion], seconds: float) -> None:
        """Take in one pass."""
        depth = max(len(completion.proposals) for completion in completions)
        self.passes_by_depth[depth] += 1
        self._times[len(completions)].add(depth, seconds)
        if sum(self.passes_by_depth) % TIMINGS_LAST == 0:
            self._times.clear()
        self._reached = [MEMORY * count for count in self._reached]
        self._accepted = [MEMORY * count for count in self._accepted]
        for _, tokens, proposals in completions:
            for place in range(min(len(tokens), len(proposals))):
                self._reached[place] += 1
                self._accepted[place] += place + 1 < len(tokens)

    def _expected_tokens(self) -> list[float]:
        """From one slot's pass, by depth. The first place starts from one accepted proposal."""
        expected, rate, weight, all_accepted = [1.0], 1.0, 1, 1.0
        for reached, accepted in zip(self._reached, self._accepted, strict=True):
            rate, weight = (accepted + weight * rate) / (reached + weight), LIKENESS
            all_accepted *= rate
            expected.append(expected[-1] + all_accepted)
        return expected
