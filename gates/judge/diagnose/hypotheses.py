"""Judging failing taps again under another hypothesis, to find what explains them."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from tapgate.gates import pins
from tapgate.gates.judge.checks import Check, OracleCheck
from tapgate.gates.judge.dependencies import OraclePlan
from tapgate.gates.judge.diagnose.signatures import FAULTS
from tapgate.gates.judge.diagnose.signatures.draft import WRONG_TOKEN
from tapgate.gates.judge.diagnose.signatures.fault import Fault
from tapgate.gates.judge.diagnose.symptoms import Symptom, known_faults_held
from tapgate.gates.judge.evaluate import Evaluator
from tapgate.gates.judge.runs import Run
from tapgate.gates.judge.tap_reader import Taps
from tapgate.gates.oracle.graph.nodes import Key, OpKind, Stage
from tapgate.gates.oracle.graph.timeline import Timeline
from tapgate.gates.oracle.weights import Weights

RIVAL = 2.0  # a second match is named if it leaves at most this multiple of the best one's error


@dataclass
class Explanation:
    """Why a tap fails."""

    taps: set[str] = field(default_factory=set)  # the failing taps that it accounts for, in all their rows
    faults: tuple[str, ...] = ()  # the ids of known faults that give the first failing rows
    shows_at: tuple[str, ...] = ()  # ops to name if they fail too
    hint: str = ""  # joins the failure's own line
    advice: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()  # that declare a precision in which the tap passes
    beside: "tuple[Symptom, Explanation] | None" = None  # a second known fault at the same tap


@dataclass(frozen=True)
class Hypotheses:
    right: OracleCheck  # of the run as it is, against the right graph
    weights: Weights
    runner: Callable[[Sequence[Check]], None]

    def check(
        self, wanted: Callable[[Key], bool], run: Run | None = None, stages: Sequence[Stage] | None = None
    ) -> OracleCheck:
        """A check of some taps, of another run or against another graph. It is yet to be run."""
        right, spec = self.right, self.weights.model.spec
        run, chunks, taps = run or right.run, right.chunks, right.plan.taps
        if run.pairing != right.run.pairing:
            chunks = Timeline(run.source.steps, run.pairing, spec.vocab).chunks
        if run.source is not right.run.source:
            taps = Taps(run.source, spec, self.weights.device)
        plan = OraclePlan(stages or right.plan.stages, chunks, taps, run.spans)
        plan.aim(filter(wanted, plan.judgeable()))
        return OracleCheck(chunks, Evaluator(run, plan, self.weights))

    def retry(self, names: Collection[str], run: Run, stages: Sequence[Stage] | None = None) -> OracleCheck:
        check = self.check(lambda key: key[0] in names, run, stages)
        self.runner([check])
        return check

    def mended(self, names: Collection[str], run: Run, stages: Sequence[Stage] | None = None) -> set[str]:
        """Those of these failing taps that pass in another run or graph, with most of their error gone."""
        check = self.retry(names, run, stages)
        return {name for name in names if check.passes(name) and not self._share_left(check, name) > 0.5}

    def known_faults(self, key: Key, failing: Collection[str]) -> Explanation | None:
        """The known faults that give this failing tap from the same inputs, and the other taps that they give."""
        if not math.isfinite(self.right.scores[key].error):
            return None
        by_row = self.right.scores[key].ratio > 1
        forms = self._matching(key) if by_row else self._projecting(key[0])
        checks = {form: self._faulty(form, lambda key: key[0] in failing) for form in forms}
        self.runner(list(checks.values()))
        explained = {form: self._given(form, check) for form, check in checks.items()}
        falls_short = forms and not any(key[0] in taps for taps in explained.values())
        if falls_short and (pair := self._two_faults(key[0], forms[0], checks[forms[0]], failing)):
            return pair
        forms = [form for form in forms if by_row or key[0] in explained[form]]
        faults = tuple(dict.fromkeys(form.id for form in forms))
        taps = set().union(*(explained[form] for form in forms))
        if self._wrong_last_token(key):
            faults, taps = (*faults, WRONG_TOKEN), taps | {key[0]}
        return Explanation(taps, faults, tuple(filter(None, (form.shows_at for form in forms)))) if faults else None

    def _two_faults(self, name: str, first: Fault, with_first: Check, failing: Collection[str]) -> Explanation | None:
        """A second known fault that accounts for what the first leaves of this tap's error."""
        keys = [key for key in with_first.rows if key[0] == name]
        left = next((key for key in keys if not self._within_bands(with_first, [key])), None)
        others = [form for form in (self._candidates(left) if left else self._projecting(name)) if form.id != first.id]
        pairs = {form: first.together_with(form, self.weights.model) for form in others}
        checks = {form: self._faulty(pair, lambda key: key[0] == name) for form, pair in pairs.items()}
        self.runner(list(checks.values()))
        if not (second := next((form for form in others if self._gives(pairs[form], checks[form], name)), None)):
            return None
        self.runner([check := self._faulty(pairs[second], lambda key: key[0] in failing)])
        measure = None if left else known_faults_held(self.right.pooled[name])[second.id]
        left = left or next(key for key in keys if measure and key[1].step == measure.step)
        symptom = Symptom(name, self.right.scores[left].step, left, measure=measure)
        beside = symptom, Explanation({name}, (second.id,))
        return Explanation(self._given(pairs[second], check), (first.id,), beside=beside)

    def _faulty(self, fault: Fault, wanted: Callable[[Key], bool]) -> OracleCheck:
        stages, changed = fault.inject(self.weights.model)
        reached = self.right.plan.depending_on(changed)
        names = {name for name, _ in reached}
        return self.check(lambda key: key[0] in names and key in self.right.scores and wanted(key), stages=stages)

    def _matching(self, key: Key) -> list[Fault]:
        """The forms that bring these rows within their bands, the best first."""
        checks = {fault: self._faulty(fault, key.__eq__) for fault in self._candidates(key)}
        self.runner(list(checks.values()))
        residue = pins.KNOWN_FAULT_RESIDUE**2 * self.right.scores[key].error_squares
        left = {
            fault: math.sqrt(check.scores[key].error_squares)
            for fault, check in checks.items()
            if key in check.scores and (self._within_bands(check, [key]) or check.scores[key].error_squares < residue)
        }
        return sorted((fault for fault in left if left[fault] <= RIVAL * min(left.values())), key=left.__getitem__)

    def _candidates(self, key: Key) -> Iterator[Fault]:
        """The forms that could change these rows. An op that only the history runs through has had its own verdict."""
        plan = self.right.plan
        spanned, own = plan.needed_for([key]), {name for name, _ in plan.own_span(key)}
        for fault in FAULTS:
            changed = own.intersection(fault.changed_nodes(self.weights.model))
            if any(name in changed and fault.applies(chunk) for name, chunk in spanned):
                yield fault

    def _projecting(self, name: str) -> list[Fault]:
        held = known_faults_held(self.right.pooled[name])
        return [fault for fault in FAULTS if fault.id in held]

    def _given(self, fault: Fault, check: Check) -> set[str]:
        return {name for name in check.totals if self._gives(fault, check, name)}

    def _gives(self, fault: Fault, check: Check, name: str) -> bool:
        left = self._share_left(check, name)
        if fault.rounds and left < pins.KNOWN_FAULT_RESIDUE:
            return True
        keys = [key for key in check.rows if key[0] == name]
        return left < 1 and self._within_bands(check, keys) and not check.pooled[name].failed

    def _within_bands(self, faulty: Check, keys: Iterable[Key]) -> bool:
        """A faulty oracle is measured against the right one's bands: its own can grow until anything fits."""
        return all((faulty.rows[key][0] <= self.right.rows[key][1]).all() for key in keys)

    def _share_left(self, check: Check, name: str) -> float:
        """Of the tap's error. NaN if that was not a number."""
        before = self.right.totals[name].error_squares
        return math.sqrt(check.totals[name].error_squares / before) if before else math.inf

    def _wrong_last_token(self, key: Key) -> bool:
        """The engine's token is not known, so this fault is told by where the failure lies."""
        (name, chunk), score, plan = key, self.right.scores[key], self.right.plan
        at_end = chunk.graph == "draft" and chunk.last and chunk.rows > 1 and score.row == chunk.offset + chunk.rows - 1
        embeds = any(plan.nodes[op].kind is OpKind.EMBEDDING for op in (name, *plan.nodes[name].inputs))
        return at_end and embeds and score.failing == 1
