"""From failing taps to independent faults: taps that fail for one reason make one finding."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tapgate.gates.judge.checks import Check
from tapgate.gates.judge.diagnose import messages, noise, slips, widespread
from tapgate.gates.judge.diagnose.hypotheses import Explanation, Hypotheses
from tapgate.gates.judge.diagnose.messages import Span
from tapgate.gates.judge.diagnose.signatures import KNOWN_FAULTS
from tapgate.gates.judge.diagnose.symptoms import Symptom, find_symptoms, look_alike, main_fit
from tapgate.gates.judge.diagnose.waivers import waiver_of
from tapgate.gates.judge.outcome import Judgement
from tapgate.gates.oracle.graph.nodes import Key, Node, OpKind, Role, Stage
from tapgate.gates.verdict import Failure, Finding
from tapgate.model.messages import listed
from tapgate.refsets.source import Edited

MOST_EXPLAINED = 8  # findings whose cause is looked for: each costs a few more runs of the oracle

_OF_Q_AND_K = (OpKind.ROPE, OpKind.L2_NORM)  # kinds with two ops, which one kernel computes

_INHERITED = "it also spoils the state or cache that untapped rows left: record those steps to judge what reads them"

# Tried in this order, after the known faults.
_OTHER_CAUSES = (slips.slip, widespread.truncation, noise.coarser_precision, widespread.wrong_weights)


@dataclass
class _Group:
    taps: list[Symptom]
    explanation: Explanation
    followers: list[Symptom] = field(default_factory=list)  # taps that fail only because these do
    obscured: list[str] = field(default_factory=list)  # those of them in which a further fault could hide
    advice: list[str] = field(default_factory=list)


@dataclass
class KnownFindings:
    """What the oracle found, by stage. Such a stage also differs from the reference, which is no new finding."""

    failing: dict[str, Finding] = field(default_factory=dict)
    waived: dict[str, Finding] = field(default_factory=dict)

    def add(self, finding: Finding, stages: Sequence[str]) -> None:
        for stage in stages:
            self._of_its_kind(finding).setdefault(stage, finding)

    def cause_of(self, difference: Finding, stages: Sequence[str]) -> Finding:
        known = self._of_its_kind(difference)
        return known[stages[0]] if known.keys() >= set(stages) else difference

    def _of_its_kind(self, finding: Finding) -> dict[str, Finding]:
        return self.failing if finding.waived_by is None else self.waived


class Diagnosis:
    """Without `hypotheses`, errors are taken to carry through each layer, as they do against a reference."""

    def __init__(self, check: Check, nodes: Mapping[str, tuple[Node, Stage]], hypotheses: Hypotheses | None) -> None:
        self._check, self._nodes, self._hypotheses = check, nodes, hypotheses
        self._order = {name: index for index, name in enumerate(nodes)}
        self._symptoms = {symptom.tap: symptom for symptom in sorted(find_symptoms(check), key=self._rank)}
        self._spans: dict[Key, Span] = {}

    def report(self, outcome: Judgement, known: KnownFindings) -> None:
        """Give the outcome its findings and its first failure."""
        parts = [part for group in self._groups() for part in self._by_waiver(group, known.waived)]
        for group, waiver in sorted(parts, key=lambda part: (part[1] is not None, self._rank(part[0].taps[0]))):
            first = self._named(group)
            failure = self._failure(first, group.explanation)
            finding = self._finding(first, group, failure, waiver)
            stages = [self._stage(symptom).title for symptom in group.taps]
            if self._hypotheses:
                known.add(finding, stages)
            else:
                finding = known.cause_of(finding, stages)
            if finding not in outcome.findings:
                outcome.findings.append(finding)
            if waiver is None and outcome.failure is None:
                outcome.failure, outcome.fits = failure, list(group.explanation.flags)
                outcome.suspects = self._span(first).suspects
            elif waiver is not None:
                outcome.obscured += [tap for tap in group.obscured if not waiver_of(self._check.run.waivers, tap)]

    def _rank(self, symptom: Symptom) -> tuple[int, int]:
        return symptom.step, self._order.get(symptom.tap, -1)

    def _stage(self, symptom: Symptom) -> Stage:
        return self._nodes[symptom.tap][1]

    def _span(self, symptom: Symptom) -> Span:
        return self._span_of(symptom.key) if symptom.key else Span([], [], set())

    def _span_of(self, key: Key) -> Span:
        if key not in self._spans:
            self._spans[key] = messages.span(self._check.plan, key)
        return self._spans[key]

    def _groups(self) -> list[_Group]:
        remaining, groups = dict(self._symptoms), list[_Group]()
        attempts = itertools.count()
        while remaining:
            first, explains = next(iter(remaining.values())), next(attempts) < MOST_EXPLAINED
            explanation = (self._explain(first, remaining) if explains else None) or Explanation()
            names = explanation.taps if first.tap in explanation.taps else self._alike(first, remaining)
            group = _Group([remaining.pop(name) for name in list(remaining) if name in names], explanation)
            self._take_followers(group, remaining, explains and not explanation.taps)
            if same := next((other for other in groups if self._same_kind(other, group)), None):
                same.taps += group.taps
                same.followers += group.followers
                same.obscured += group.obscured
            else:
                groups.append(group)
            if explanation.beside:
                groups.append(_Group([explanation.beside[0]], explanation.beside[1]))
        return groups

    def _explain(self, first: Symptom, remaining: Mapping[str, Symptom]) -> Explanation | None:
        if not self._hypotheses or not first.key:
            return None
        failing = [name for name, symptom in remaining.items() if symptom.key]
        found = slips.other_convention(self._hypotheses, first.key, failing)
        found = found or self._hypotheses.known_faults(first.key, failing)
        for explain in _OTHER_CAUSES if self._check.run.foreign else ():
            found = found or explain(self._hypotheses, first.key, failing)
        return found

    def _alike(self, first: Symptom, remaining: Mapping[str, Symptom]) -> set[str]:
        """The same op in layers of the same kind. Also, where all of them fail, the taps that share an untapped
        input with it, and those of its kind of op, which share a kernel."""
        firsts = [first.tap]
        if self._hypotheses and first.key:
            own = [(node.name, first.key[1]) for node in self._stage(first).nodes]
            spans = {key[0]: self._span_of(key).suspects for key in own if key in self._check.scores}
            spans |= {name: self._span(remaining[name]).suspects for name, _ in own if name in remaining}
            for suspect in spans[first.tap]:
                readers = [name for name, suspects in spans.items() if suspect in suspects]
                firsts += readers if all(name in remaining for name in readers) else []
        of_kind = [name for name in self._check.totals if self._nodes[name][0].kind is self._nodes[first.tap][0].kind]
        if all(name in remaining for name in of_kind):
            if len({self._nodes[name][0].op for name in of_kind}) > 2:
                firsts += of_kind
            elif self._nodes[first.tap][0].kind in _OF_Q_AND_K:
                firsts += [name for name in of_kind if self._look_alike(first.tap, name)]
        leaders = {self._likeness(name): name for name in reversed(firsts)}
        return {
            name for name in remaining if (one := leaders.get(self._likeness(name))) and self._look_alike(one, name)
        }

    def _look_alike(self, first: str, later: str) -> bool:
        return first == later or not self._hypotheses or look_alike(self._check, first, later)

    def _likeness(self, name: str) -> tuple[str, frozenset[str]]:
        node, stage = self._nodes[name]
        return node.op, frozenset(other.part for other in stage.nodes)

    def _same_kind(self, one: _Group, other: _Group) -> bool:
        """One op, in layers of different kinds, with nothing to tell the failures apart."""
        first, second = (self._nodes[group.taps[0].tap][0] for group in (one, other))
        same = (first.op, first.kind, one.explanation) == (second.op, second.kind, other.explanation)
        return same and self._look_alike(first.name, second.name)

    def _take_followers(self, group: _Group, remaining: dict[str, Symptom], retries: bool) -> None:
        causes = {symptom.tap for symptom in group.taps}
        stages = {self._stage(symptom).title for symptom in group.taps}
        readers = []
        for symptom in list(remaining.values()):
            span = self._span(symptom)
            reads = any(name in causes for name, _ in span.sources)
            carried = not self._hypotheses and self._stage(symptom).title in stages
            reads_nan = reads and not symptom.problem and not math.isfinite(self._check.totals[symptom.tap].error)
            inherits = bool(self._hypotheses and not symptom.problem and span.history & causes)
            if carried or reads_nan or inherits:
                group.followers.append(remaining.pop(symptom.tap))
                group.obscured += [symptom.tap] * (not carried)
                group.advice += [_INHERITED] * (inherits and _INHERITED not in group.advice)
                causes.add(symptom.tap)
            elif reads:
                readers.append(symptom.tap)
        if readers and retries and self._hypotheses:
            run = self._check.run
            without = replace(run, source=Edited(run.source, dict.fromkeys(causes)))
            if mended := self._hypotheses.mended(readers, without):
                group.followers += [remaining.pop(name) for name in readers if name in mended]
                group.advice.append(
                    "later ops fit the oracle's value, not this tap: it may be saved from the wrong place"
                )

    def _by_waiver(self, group: _Group, waived: Mapping[str, Finding]) -> Iterator[tuple[_Group, str | None]]:
        """A known fault is waived only at the taps that it accounts for in full."""
        parts: dict[str | None, list[Symptom]] = defaultdict(list)
        for symptom in group.taps:
            faults = group.explanation.faults if symptom.tap in group.explanation.taps else ()
            cause = None if self._hypotheses else waived.get(self._stage(symptom).title)
            inherited = cause.waived_by if cause else None
            parts[waiver_of(self._check.run.waivers, symptom.tap, faults) or inherited].append(symptom)
        for waiver, taps in parts.items():
            leads = waiver is None or None not in parts
            yield replace(group if leads else replace(group, followers=[], obscured=[]), taps=taps), waiver

    def _named(self, group: _Group) -> Symptom:
        """The first tap, unless the matching fault is better known by another that fails in the same rows."""
        first = group.taps[0]
        for node in self._stage(first).nodes if first.key else ():
            score = self._check.scores.get((node.name, first.key[1])) if first.key else None
            if first.key and score and score.ratio > 1 and node.op in group.explanation.shows_at:
                return Symptom(node.name, first.step, (node.name, first.key[1]))
        return first

    def _failure(self, symptom: Symptom, explanation: Explanation) -> Failure:
        name, step, node = symptom.tap, symptom.step, self._nodes[symptom.tap][0]
        place = f"{'in the reference, ' * self._check.run.is_reference}{name} step {step}"
        if symptom.problem or not symptom.key:
            return Failure(f"{place}: {symptom.problem}", name, step)
        status = "it is the first tap to leave the reference's"
        if self._hypotheses:
            status = messages.inputs_status(self._span(symptom).sources, self._check.scores, self._symptoms)
        status = "; ".join(filter(None, (status, explanation.hint)))
        matches = tuple(KNOWN_FAULTS[fault].title for fault in explanation.faults)
        if measure := symptom.measure:
            message = f"{place}: {messages.pooled(measure)}; {status}"
            return Failure(message, name, step, None, abs(measure.size), measure.limit, matches)
        score = self._check.scores[symptom.key]
        row = None if node.state and node.role is Role.CARRIED else score.row
        message = f"{place}{'' if node.state else f' row {row}'}: {messages.measured(node, score)}; {status}"
        return Failure(message, name, step, row, score.error, score.band, matches)

    def _finding(self, first: Symptom, group: _Group, failure: Failure, waiver: str | None) -> Finding:
        explanation = group.explanation
        advice = [*explanation.advice, *group.advice]
        if explanation.faults and group.taps[0].tap not in explanation.taps:
            advice.append("the match gives these rows, but not all of this tap's error")
        if (
            self._hypotheses
            and not first.problem
            and (explanation.flags or not (explanation.advice or explanation.hint))
        ):
            advice += self._where_to_look(first, matched=bool(explanation.faults))
        ops = {self._nodes[symptom.tap][0].op: symptom.tap for symptom in reversed([*group.taps, *group.followers])}
        if others := sorted(
            (tap for op, tap in ops.items() if op != self._nodes[first.tap][0].op), key=self._order.__getitem__
        ):
            advice.append(f"it also fails {listed(others)}")
        layers = tuple(sorted({layer for symptom in group.taps if (layer := self._stage(symptom).layer) >= 0}))
        size = first.measure.size if first.measure else failure.error
        return Finding(failure.message, first.tap, first.test, size, layers, failure.matches, tuple(advice), waiver)

    def _where_to_look(self, symptom: Symptom, matched: bool) -> Iterator[str]:
        check, span = self._check, self._span(symptom)
        if not matched and not symptom.measure and (fit := main_fit(check.pooled[symptom.tap])):
            yield f"most of the error is a {messages.fitted(fit)}"
        yield messages.advice(symptom.tap, span.suspects, self._nodes)
        if span.history and not matched:
            yield "or it is in the state or cache that earlier rows left: they have no taps, so record those steps too"
