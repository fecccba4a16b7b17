"""Holds schedules, bit for bit, to the plain run, the same passes alone, and the reference draft run."""

from collections import Counter
from dataclasses import dataclass, field

from torch import Tensor

from tapgate.gates.bits import differing_bits
from tapgate.gates.schedule import coverage
from tapgate.gates.schedule.run import SequenceRun, SlotResult
from tapgate.gates.verdict import Clause, Failure
from tapgate.model.engine.config import EngineConfig

PLAIN_RUN = "tokens_and_logits_equal_the_plain_run"
ALONE = "passes_equal_the_same_passes_alone"
CACHE = "draft_cache_equals_a_straight_walk"
PROPOSALS = "proposals_follow_from_the_committed_text"


def _differ(got: Tensor, wanted: Tensor, what: str, other: str, first: int = 0) -> str | None:
    """Describe the first row whose bits differ or are not finite. Row 0 is at position `first`."""
    if got.shape != wanted.shape:
        return f"{what} cover {len(got)} rows, and {other} has {len(wanted)}"
    if not got.numel():
        return None
    wrong = (differing_bits(got, wanted) | ~got.isfinite()).any(1).nonzero()
    if not len(wrong):
        return None
    row = int(wrong[0])
    if not got[row].isfinite().all():
        return f"{what} at position {first + row} are not finite"
    error = (got[row].double() - wanted[row].double()).abs().max()
    return f"{what} at position {first + row} differ from {other} by {error:.2g}"


def _against_plain(run: SequenceRun, result: SlotResult, expected: coverage.Expected) -> str | None:
    baseline = run.sequence.baseline
    if not result.tokens:
        return "the logits are not finite"
    if result.refused:
        return "the decoder would not draft, though the pass fits the context"
    if result.script is not None and result.proposals != result.script:
        return f"verified the proposals {result.proposals}, and the script has {result.script}"
    rows = min(len(result.tokens), len(expected.tokens))
    wanted = baseline.logits[result.done : result.done + rows]
    if found := _differ(result.logits[:rows], wanted, "the logits", "the plain run", run.position(result)):
        return found
    if (result.tokens, result.finish) != (expected.tokens, expected.finish):
        got, wanted_text = (f"{each.tokens} (finish: {each.finish or 'none'})" for each in (result, expected))
        return f"gave {got}, and the plain run gives {wanted_text}"
    return None


def _against_alone(result: SlotResult, alone: SlotResult, position: int) -> str | None:
    if (result.proposals, len(result.tokens)) != (alone.proposals, len(alone.tokens)):
        return (
            f"proposed {result.proposals} and kept {len(result.tokens)}; "
            f"alone it proposed {alone.proposals} and kept {len(alone.tokens)}"
        )
    return _differ(result.draft_logits, alone.draft_logits, "the draft's logits", "the run alone", position) or _differ(
        result.draft_cache, alone.draft_cache, "the draft's keys and values", "the run alone"
    )


@dataclass
class Checker:
    """Takes runs as they are played, and keeps each clause's count and first failure."""

    config: EngineConfig
    compared: Counter[str] = field(default_factory=Counter)
    reached: Counter[str] = field(default_factory=Counter)
    failures: dict[str, Failure] = field(default_factory=dict)  # by clause, and by case
    _alone: dict[int, SequenceRun] = field(default_factory=dict)

    def take(self, run: SequenceRun) -> None:
        """Check a run up to the pass at which its text goes wrong. A sequence's run alone must come first."""
        alone = None if run.schedule.alone else self._alone.get(id(run.sequence))
        if run.schedule.alone:
            self._alone[id(run.sequence)] = run
        for index, result in enumerate(run.results):
            expected = coverage.expected_of(run, result, self.config.ctx)
            result.cases = coverage.reached(run, index, expected, self.config.ctx)
            self.reached.update(result.cases)
            if fault := _against_plain(run, result, expected):
                fault += _history(run, index)
            self._note([PLAIN_RUN, *result.cases], run, result, fault)
            if fault:
                return
            self._check_draft(run, index)
            if alone and index < len(alone.results) and alone.results[index].tokens:
                self._note([ALONE], run, result, _against_alone(result, alone.results[index], run.position(result)))

    def _check_draft(self, run: SequenceRun, index: int) -> None:
        baseline, result, other = run.sequence.baseline, run.results[index], "the reference draft run"
        if baseline.draft_cache is None or baseline.draft_logits is None:
            return
        wanted = baseline.draft_cache[: len(result.draft_cache)]
        self._note([CACHE], run, result, _differ(result.draft_cache, wanted, "the draft's keys and values", other))
        if result.proposals:
            wanted = baseline.draft_logits[result.done - 1 : result.done]
            fault = _differ(result.draft_logits[:1], wanted, "the draft's logits", other, run.position(result))
            self._note([PROPOSALS], run, result, fault and fault + _history(run, index))

    def clauses(self, draft_off: str | None = None) -> list[Clause]:
        counted = {
            PLAIN_RUN: "prefills and passes, a slot at a time",
            ALONE: "passes of mixed schedules: proposals, kept counts, the draft's logits and its cache",
            CACHE: "commits, each over the whole cache",
            PROPOSALS: "drafted passes: the first draft step's logits equal the reference draft run's",
        }
        found = []
        for name, what in counted.items():
            if name != PLAIN_RUN and draft_off:
                found.append(Clause.not_run(name, f"the draft is off, because {draft_off}"))
            elif self.failures and not self.compared[name]:
                found.append(Clause.not_run(name, "an earlier failure cut the schedules short"))
            else:
                count = self.compared[name]
                found.append(Clause.judged(name, count, f"{count} {what}", self.failures.get(name)))
        for name, its_cases in coverage.by_clause(self.config).items():
            if its_cases:
                found.append(self._case_clause(name, its_cases))
            elif name == "slots_share_passes":
                found.append(Clause.not_run(name, "--parallel 1 was given"))
            elif not draft_off:
                found.append(Clause.not_run(name, "--mtp 1 was given"))
            else:
                found.append(Clause.not_run(name, f"the draft is off, because {draft_off}"))
        return found

    def clauses_so_far(self) -> list[Clause]:
        """After only some of the schedules: the clauses that they bear on, whether or not every case was reached."""
        answers_for = {name: [name] for name in (PLAIN_RUN, ALONE, CACHE, PROPOSALS)} | coverage.by_clause(self.config)
        found = []
        for name, cases in answers_for.items():
            if count := sum(self.compared[case] for case in cases):
                found.append(Clause.judged(name, count, f"{count} passes", self._first_failure(cases)))
        return found

    def _first_failure(self, cases: list[str]) -> Failure | None:
        return next((failure for case, failure in self.failures.items() if case in cases), None)

    def _case_clause(self, name: str, its_cases: list[str]) -> Clause:
        failure = self._first_failure(its_cases)
        missing = [case for case in its_cases if not self.reached[case] and case not in coverage.OPTIONAL]
        if missing and not failure:
            if PLAIN_RUN in self.failures:
                return Clause.not_run(name, "an earlier failure cut the schedules short")
            failure = Failure(f"{name}: no schedule reached the required case: {missing[0]}")
        detail = "; ".join(f"{case}: {self.reached[case]}" for case in its_cases)
        return Clause.judged(name, sum(self.reached[case] for case in its_cases), detail, failure)

    def _note(self, names: list[str], run: SequenceRun, result: SlotResult, fault: str | None) -> None:
        self.compared.update(names)
        if fault:
            result.failed = True
            for name in names:
                self.failures.setdefault(name, Failure(f"{run.where(result)}: {fault}", step=result.step))


def _history(run: SequenceRun, index: int) -> str:
    """What the slot did just before, which is where to look."""
    before = run.results[index - 1]
    if index == 0:
        return "; the slot had been filled with NaN" * run.schedule.dirty
    if before.action is None:
        return "; its prefill passed"
    return f"; its previous pass kept {len(before.tokens)} of {len(before.proposals) + 1} rows"
