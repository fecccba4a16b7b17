"""How each failing tap first fails, and which of its tests says most about the cause."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tapgate.gates.judge.checks import Check
from tapgate.gates.judge.pooled.statistics import Measure
from tapgate.gates.judge.pooled.suite import Pooled
from tapgate.gates.oracle.graph.nodes import Key
from tapgate.model.messages import listed

# These decide only what a finding says.
AS_GOOD = 0.95  # of what the best fit explains
MOST = 0.5  # of a tap's squared error
ALIKE = 10.0  # a tap that errs this many times more than the first has a cause of its own


@dataclass(frozen=True)
class Symptom:
    tap: str
    step: int
    key: Key | None = None  # the rows to judge again; none for a tap that is missing
    problem: str = ""  # why it could not be read
    measure: Measure | None = None  # the pooled test, where no row leaves its band

    @property
    def test(self) -> str:
        return "format" if self.problem else self.measure.test if self.measure else "row band"


def find_symptoms(check: Check) -> list[Symptom]:
    keys: dict[str, list[Key]] = defaultdict(list)
    for name, chunk in sorted(check.scores, key=lambda key: key[1].index):
        keys[name].append((name, chunk))
    found = {}
    for name in filter(check.fails, keys):
        key = next((key for key in keys[name] if check.scores[key].ratio > 1), None)
        measure = None if key else _telling(check.pooled[name])
        key = key or next(key for key in keys[name] if measure and key[1].step == measure.step)
        found[name] = Symptom(name, check.scores[key].step, key, measure=measure)
    for step, name, problem in sorted(_problems(check), reverse=True):
        if name not in found or step <= found[name].step:
            key = next((key for key in keys.get(name, ()) if key[1].step == step), None)
            found[name] = Symptom(name, step, key, problem)
    return list(found.values())


def known_faults_held(pooled: Pooled) -> dict[str, Measure]:
    """By id, the known faults of which the tap's error holds about one."""
    return {m.subject: m for m in pooled.measures if m.test == "known fault" and abs(m.size - 1) < 0.5}


def main_fit(pooled: Pooled) -> Measure | None:
    """The gain or bias that accounts for most of a tap's error."""
    best = _best_fit(pooled)
    return best if best and pooled.pattern and best.explained > MOST * pooled.pattern.row_error else None


def look_alike(check: Check, first: str, later: str) -> bool:
    """Whether one cause could fail both taps. A fault's share of a tap may well shrink with depth."""
    if first not in check.totals or later not in check.totals:
        return True
    gains = [main_fit(check.pooled[name]) if name in check.pooled else None for name in (first, later)]
    sizes = [fit.size for fit in gains if fit and fit.test != "bias" and not fit.where]
    opposed = len(sizes) == 2 and sizes[0] * sizes[1] < 0
    return not opposed and check.totals[later].relative <= ALIKE * check.totals[first].relative


def _best_fit(pooled: Pooled) -> Measure | None:
    """Of the gains and biases that fail. Its subject lists every op in which a gain would fit as well."""
    fits = [measure for measure in pooled.failed if measure.test in ("gain", "share", "bias")]
    if not fits:
        return None
    enough = AS_GOOD * max(fit.explained for fit in fits)
    named = max(fits, key=lambda fit: (fit.explained >= enough, not fit.where, fit.test == "gain", fit.explained))
    rivals = (other for other in pooled.measures if other.explained >= enough and other.where == named.where)
    ops = {other.subject: None for other in rivals if other.test == "share" and abs(other.size / named.size - 1) < 0.2}
    return replace(named, subject=listed(list(ops), 4, "or")) if named.subject else named


def _telling(pooled: Pooled) -> Measure:
    """A whole known fault, or a fit that explains the error, or else the scaled error, or else the best fit."""
    failed = sorted(pooled.failed, key=lambda measure: -measure.ratio)
    known = next((m for m in known_faults_held(pooled).values() if m.ratio > 1), None)
    scattered = next((m for m in failed if m.test == "scaled error"), None)
    return known or main_fit(pooled) or scattered or _best_fit(pooled) or failed[0]


def _problems(check: Check) -> Iterator[tuple[int, str, str]]:
    run = check.run
    problems: dict[tuple[int, str], str] = {}
    for evaluator in reversed(check.evaluators):
        whose = "" if evaluator.run is run else "in the reference, "
        problems |= {at: whose + problem for at, problem in evaluator.plan.taps.problems.items()}
    if run.required:
        for step in range(len(run.source.steps)):
            missing = set(run.required(step)).difference(run.source.names(step))
            problems |= {(step, name): "the tap is missing" for name in missing}
    return ((step, name, problem) for (step, name), problem in problems.items())
