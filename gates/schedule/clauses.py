"""Holds played schedules to the plain run, to the same passes alone, and to the straight walk. All bit for bit."""

from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tapgate.gates.schedule import coverage as cases
from tapgate.gates.schedule.run import Run, Turn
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
    bits = torch.int16 if got.dtype == torch.float16 else torch.int32
    wrong = ((got.view(bits) != wanted.view(bits)) | ~got.isfinite()).any(1).nonzero()
    if not len(wrong):
        return None
    row = int(wrong[0])
    if not got[row].isfinite().all():
        return f"{what} at position {first + row} are not finite"
    error = (got[row].double() - wanted[row].double()).abs().max()
    return f"{what} at position {first + row} differ from {other} by {error:.2g}"


def _against_plain(run: Run, turn: Turn, owed: cases.Due) -> str | None:
    truth = run.track.truth
    if not turn.tokens:
        return "the logits are not finite"
    if turn.script is not None and turn.proposals != turn.script:
        return f"verified the proposals {turn.proposals}, and the script has {turn.script}"
    rows = min(len(turn.tokens), len(owed.tokens))
    wanted = truth.logits[turn.done : turn.done + rows]
    if found := _differ(turn.logits[:rows], wanted, "the logits", "the plain run", len(truth.prompt) + turn.done - 1):
        return found
    if (turn.tokens, turn.finish) != (owed.tokens, owed.finish):
        got, wanted_text = (f"{each.tokens} (finish: {each.finish or 'none'})" for each in (turn, owed))
        return f"gave {got}, and the plain run gives {wanted_text}"
    return None


def _against_alone(turn: Turn, alone: Turn, position: int) -> str | None:
    if (turn.proposals, len(turn.tokens)) != (alone.proposals, len(alone.tokens)):
        return (
            f"proposed {turn.proposals} and kept {len(turn.tokens)}; "
            f"alone it proposed {alone.proposals} and kept {len(alone.tokens)}"
        )
    return _differ(turn.draft_logits, alone.draft_logits, "the draft's logits", "the run alone", position) or _differ(
        turn.draft_cache, alone.draft_cache, "the draft's keys and values", "the run alone"
    )


@dataclass
class Judge:
    """Takes runs as they are played, and keeps each clause's count and first failure."""

    setup: EngineConfig
    compared: Counter[str] = field(default_factory=Counter)
    reached: Counter[str] = field(default_factory=Counter)
    failures: dict[str, Failure] = field(default_factory=dict)  # by clause, and by case
    _alone: dict[int, Run] = field(default_factory=dict)

    def take(self, run: Run) -> None:
        """Judge a run up to the turn at which its text goes wrong. A track's run alone must come first."""
        alone = None if run.schedule.alone else self._alone.get(id(run.track))
        if run.schedule.alone:
            self._alone[id(run.track)] = run
        truth = run.track.truth
        for index, turn in enumerate(run.turns):
            owed = cases.due(run, turn, self.setup.ctx)
            turn.cases = cases.reached(run, index, owed, self.setup.ctx)
            self.reached.update(turn.cases)
            if fault := _against_plain(run, turn, owed):
                fault += _history(run, index)
            self._note([PLAIN_RUN, *turn.cases], run, turn, fault)
            if fault:
                return
            position = len(truth.prompt) + turn.done - 1
            if truth.draft_cache is not None and truth.draft_logits is not None:
                wanted = truth.draft_cache[: len(turn.draft_cache)]
                fault = _differ(turn.draft_cache, wanted, "the draft's keys and values", "a straight walk")
                self._note([CACHE], run, turn, fault)
                if turn.proposals:
                    wanted = truth.draft_logits[turn.done - 1 : turn.done]
                    fault = _differ(turn.draft_logits[:1], wanted, "the draft's logits", "a straight walk", position)
                    self._note([PROPOSALS], run, turn, fault and fault + _history(run, index))
            if alone and index < len(alone.turns) and alone.turns[index].tokens:
                self._note([ALONE], run, turn, _against_alone(turn, alone.turns[index], position))

    def clauses(self, draft_off: str | None = None) -> list[Clause]:
        counted = {
            PLAIN_RUN: "prefills and passes, a slot at a time",
            ALONE: "turns of mixed schedules: proposals, kept counts, the draft's logits and its cache",
            CACHE: "commits, each over the whole cache",
            PROPOSALS: "drafted passes: the first link's logits equal a straight walk's",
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
        for name, its_cases in cases.by_clause(self.setup).items():
            if its_cases:
                found.append(self._case_clause(name, its_cases))
            elif name == "slots_share_passes":
                found.append(Clause.not_run(name, "--parallel 1 was given"))
            else:
                found.append(Clause.not_run(name, f"the draft is off, because {draft_off}"))
        return found

    def _case_clause(self, name: str, its_cases: list[str]) -> Clause:
        failure = next((failure for case, failure in self.failures.items() if case in its_cases), None)
        missing = [case for case in its_cases if not self.reached[case] and case not in cases.OPTIONAL]
        if missing and not failure:
            if PLAIN_RUN in self.failures:
                return Clause.not_run(name, "an earlier failure cut the schedules short")
            failure = Failure(f"{name}: no schedule reached the required case: {missing[0]}")
        detail = "; ".join(f"{case}: {self.reached[case]}" for case in its_cases)
        return Clause.judged(name, sum(self.reached[case] for case in its_cases), detail, failure)

    def _note(self, names: list[str], run: Run, turn: Turn, fault: str | None) -> None:
        self.compared.update(names)
        if fault:
            turn.failed = True
            for name in names:
                self.failures.setdefault(name, Failure(f"{run.where(turn)}: {fault}", step=turn.beat))


def _history(run: Run, index: int) -> str:
    """What the slot did just before, which is where to look."""
    before = run.turns[index - 1]
    if index == 0:
        return "; the slot had been filled with NaN" * run.schedule.dirty
    if before.move is None:
        return "; its prefill passed"
    return f"; its previous pass kept {len(before.tokens)} of {len(before.proposals) + 1} rows"
