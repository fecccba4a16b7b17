"""`--mtp auto`: each pass takes the depth that promises the most tokens a second."""

from collections import defaultdict, deque
from collections.abc import Sequence

from tapgate.model.generate.sequence import Completion

MEMORY = 0.99  # the weight that a proposal's fate keeps from one pass to the next
LEAST_TIMINGS, KEPT_TIMINGS = 2, 4  # of each depth; the quickest stands for it, since a pass is only ever held up


class AutoDepth:
    """Learns the draft's acceptance and the time of a pass as texts are decoded. It cannot change their tokens.

    Old evidence fades towards full acceptance, so a draft that stopped paying is tried again every so often.
    """

    def __init__(self, deepest: int) -> None:
        self.deepest = deepest
        self.passes_by_depth = [0] * (deepest + 1)
        self._reached = [0.0] * deepest  # proposals at each place in the chain, after only accepted ones
        self._accepted = [0.0] * deepest
        self._seconds: dict[tuple[int, int], deque[float]] = defaultdict(lambda: deque(maxlen=KEPT_TIMINGS))

    def choose(self, slots: int) -> int:
        """For a pass of that many slots. Each depth is timed first, from the deepest down."""
        timings = [self._seconds[slots, depth] for depth in range(self.deepest + 1)]
        if untimed := [depth for depth, seconds in enumerate(timings) if len(seconds) < LEAST_TIMINGS]:
            return untimed[-1]
        rates = [tokens / min(seconds) for tokens, seconds in zip(self._expected_tokens(), timings, strict=True)]
        return rates.index(max(rates))

    def observe(self, completions: Sequence[Completion], seconds: float) -> None:
        """Take in one pass."""
        depth = max(len(completion.proposals) for completion in completions)
        self.passes_by_depth[depth] += 1
        self._seconds[len(completions), depth].append(seconds)
        self._reached = [MEMORY * count for count in self._reached]
        self._accepted = [MEMORY * count for count in self._accepted]
        for _, tokens, proposals in completions:
            for place in range(min(len(tokens), len(proposals))):
                self._reached[place] += 1
                self._accepted[place] += place + 1 < len(tokens)

    def _expected_tokens(self) -> list[float]:
        """From one slot's pass, by depth. Each place starts from one proposal's worth of the rate before it."""
        expected, rate, all_accepted = [1.0], 1.0, 1.0
        for reached, accepted in zip(self._reached, self._accepted, strict=True):
            rate = (accepted + rate) / (reached + 1)
            all_accepted *= rate
            expected.append(expected[-1] + all_accepted)
        return expected
