"""Judging a run again under another hypothesis: a known fault, or a coarser precision."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from tapgate.gates.judge.checks import Check, OracleCheck
from tapgate.gates.judge.dependencies import Plan
from tapgate.gates.judge.diagnose.signatures import FAULTS
from tapgate.gates.judge.diagnose.signatures.draft import WRONG_TOKEN
from tapgate.gates.judge.evaluate import Evaluator
from tapgate.gates.judge.outcome import Score
from tapgate.gates.judge.runs import Run
from tapgate.gates.oracle.error.precision import Precision
from tapgate.gates.oracle.graph.nodes import Key, Stage
from tapgate.gates.oracle.graph.timeline import RowChunk
from tapgate.gates.oracle.weights import Weights

# A fault that rounds cannot be imitated to the bit, so one also matches if it leaves this share of the error.
RESIDUE = 0.1
RIVAL = 2.0  # a second match is named if it leaves at most this multiple of the best one's error

_COARSER = {
    "kv": ("f32", "f16", "bf16", "q8_0"),
    "state": ("f32", "f16", "bf16"),
    "activations": ("f32", "f16", "bf16"),
}

Runner = Callable[[Sequence[Check], str | None, Callable[[Check], bool] | None], None]


@dataclass(frozen=True)
class Hypotheses:
    """A faulty oracle is always measured against the right one's bands: its own can grow until anything fits."""

    run: Run
    right: Check  # of the run against the right graph
    weights: Weights
    runner: Runner

    @property
    def plan(self) -> Plan:
        return self.right.plan

    @property
    def pieces(self) -> Sequence[RowChunk]:
        return self.right.pieces

    def matches(self, key: Key) -> list[tuple[str, str | None]]:
        """The known faults that give this failing tap from the same inputs: each one's title and `shows_at`."""
        score = self.right.scores[key]
        if not math.isfinite(score.error):
            return []
        spanned = {name for name, _ in self.plan.needed_for([key])}
        trials = {}
        for fault in FAULTS:
            stages, changed = fault.inject(self.weights.model)
            if changed & spanned:
                plan = self._plan(stages, self.pieces[: key[1].index + 1])
                if key in plan.inputs:
                    trials[fault] = self._check(self.run, plan, [key])
        self.runner(list(trials.values()), None, None)
        left = {
            fault: math.sqrt(check.scores[key].error_squares)
            for fault, check in trials.items()
            if not _leaves_band(check, self.right) or check.scores[key].error_squares < RESIDUE**2 * score.error_squares
        }
        best = [fault for fault in left if left[fault] <= RIVAL * min(left.values())]
        found = [(fault.title, fault.shows_at) for fault in sorted(best, key=left.__getitem__)]
        return found + [(WRONG_TOKEN, None)] * self._wrong_last_token(key, score)

    def blind_spots(self) -> list[str]:
        """A fault would have shown if these taps, which are right, fail against an oracle that has it."""
        titles: dict[Check, str] = {}
        for fault in FAULTS:
            stages, changed = fault.inject(self.weights.model)
            if changed:
                plan = self._plan(stages, self.pieces)
                reached = plan.depending_on(changed).intersection(self.plan.targets)
                titles[self._check(self.run, plan, reached)] = fault.title
        needed = set().union(*(check.plan.targets for check in titles))
        right = self._check(self.run, self._plan(self.plan.stages, self.pieces), needed)
        shown: set[str] = set()

        def settled(check: Check) -> bool:
            if check in titles and titles[check] not in shown and _leaves_band(check, right):
                shown.add(titles[check])
            return titles.get(check) in shown

        self.runner([right, *titles], "trying known faults in", settled)
        hidden = [check for check in titles if not settled(check)]
        blind = list(dict.fromkeys(titles[check] for check in hidden if titles[check] not in shown))
        return blind + [WRONG_TOKEN] * (self.weights.model.spec.has_draft and not self._sees_last_tokens())

    def coarser_fits(self, name: str) -> list[Precision]:
        declared, targets = self.run.precision, [key for key in self.plan.targets if key[0] == name]
        ladders = [
            [replace(declared, **{field: value}) for value in ladder[ladder.index(now) + 1 :]]  # type: ignore[arg-type]
            for field, ladder in _COARSER.items()
            if (now := getattr(declared, field)) in ladder
        ]
        if declared.activations != "ggml":
            ladders.append([replace(declared, activations="ggml")])
        else:
            ladders.append([replace(declared, activations=value) for value in ("f16", "bf16")])
        checks = {
            precision: self._check(
                replace(self.run, precision=precision), self._plan(self.plan.stages, self.pieces), targets
            )
            for ladder in ladders
            for precision in ladder
        }
        self.runner(list(checks.values()), None, None)
        fitting = ([precision for precision in ladder if checks[precision].passed] for ladder in ladders)
        return [precisions[0] for precisions in fitting if precisions]

    def _plan(self, stages: Sequence[Stage], pieces: Sequence[RowChunk]) -> Plan:
        return Plan(stages, pieces, self.plan.taps, self.run.spans)

    def _check(self, run: Run, plan: Plan, targets: Collection[Key]) -> Check:
        plan.aim(targets)
        return OracleCheck(self.pieces, Evaluator(run, plan, self.weights))

    def _wrong_last_token(self, key: Key, score: Score) -> bool:
        """The engine's token is not known, so this one is told by where the failure lies."""
        name, piece = key
        at_end = piece.last and piece.rows > 1 and score.row == piece.offset + piece.rows - 1
        return at_end and score.failing == 1 and self.plan.nodes[name].op in ("mtp_tok_embd", "mtp_enorm")

    def _sees_last_tokens(self) -> bool:
        embeddings = {name for name, node in self.plan.nodes.items() if node.op == "mtp_tok_embd"}
        return any(piece.rows > 1 and piece.last for name, piece in self.plan.computed if name in embeddings)


def _leaves_band(faulty: Check, right: Check) -> bool:
    return any(not (errors <= right.rows[key][1]).all() for key, (errors, _) in faulty.rows.items())
