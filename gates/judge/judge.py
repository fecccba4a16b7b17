"""The judge: runs comparisons a layer at a time, and explains the first failure."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch

from tapgate.gates.judge.align import Aligned
from tapgate.gates.judge.checks import Check, OracleCheck, ReferenceCheck
from tapgate.gates.judge.dependencies import Plan
from tapgate.gates.judge.diagnose import messages
from tapgate.gates.judge.diagnose.hypotheses import Hypotheses
from tapgate.gates.judge.evaluate import Evaluator
from tapgate.gates.judge.outcome import Judgement
from tapgate.gates.judge.runs import Run, VersusReference
from tapgate.gates.judge.tap_reader import Taps
from tapgate.gates.oracle.error.precision import Precision
from tapgate.gates.oracle.graph.nodes import Key, Role
from tapgate.gates.oracle.graph.timeline import Timeline
from tapgate.gates.oracle.taps import nodes_by_name, stages
from tapgate.gates.oracle.weights import Weights
from tapgate.gates.verdict import Failure
from tapgate.model.errors import BadInput
from tapgate.model.file import ModelFile


class Judge:
    """Holds taps to one model's oracle. It can be used again, and keeps a small model's decoded weights."""

    GPU_BYTES = 2 << 30  # to leave free for it on a GPU

    def __init__(self, model: ModelFile, device: str = "cpu", progress: Callable[[str], None] | None = None) -> None:
        self._spec, self._weights, self._progress = model.spec, Weights(model, device), progress
        self._stages, self._nodes = stages(model.spec), nodes_by_name(model.spec)
        self._order = {name: index for index, name in enumerate(self._nodes)}

    def judge(self, *jobs: Run | VersusReference) -> list[Judgement]:
        """One outcome for each job. Jobs that are given together share the reading of each layer's weights."""
        checks = [self._held(job) if isinstance(job, VersusReference) else self._explained(job) for job in jobs]
        self._run(checks, "judging")
        return [self._outcome(check) for check in checks]

    def blind_spots(self, run: Run) -> list[str]:
        """The known faults that would have left these taps within their bands."""
        return self._hypotheses(run).blind_spots()

    def coarser_fits(self, run: Run, failure: Failure) -> list[Precision]:
        """The precisions, each coarser than the run's in one respect, in which the failing tap would pass."""
        return self._hypotheses(run).coarser_fits(failure.tap) if failure.tap else []

    def other_pairing_fits(self, run: Run, failure: Failure) -> str | None:
        """The draft's other pairing convention, if a failing draft tap would pass under it."""
        if failure.tap is None or self._nodes[failure.tap][1].graph != "draft":
            return None
        other = replace(run, pairing="shifted" if run.pairing == "zero-row" else "zero-row")
        try:
            check = self._explained(other, only=failure.tap)
        except BadInput:  # the steps themselves rule it out
            return None
        self._run([check], None)
        return other.pairing if check.passed else None

    def _run(self, checks: Sequence[Check], doing: str | None, settled: Callable[[Check], bool] | None = None) -> None:
        with torch.inference_mode():
            for index, stage in enumerate(self._stages):
                if doing and self._progress:
                    self._progress(f"{doing} {stage.title}")
                for check in checks:
                    if not (settled and settled(check)):
                        check.run(index, self._weights.device.type)
                self._weights.next_layer()

    def _hypotheses(self, run: Run, check: Check | None = None) -> Hypotheses:
        return Hypotheses(run, check or self._explained(run), self._weights, self._run)

    def _taps(self, run: Run) -> Taps:
        if not self._spec.has_draft and any(step.graph == "draft" for step in run.source.steps):
            raise BadInput(
                f"the taps have draft steps, but the model has no draft: {self._weights.model.no_draft_reason}"
            )
        return Taps(run.source, self._spec, self._weights.device)

    def _explained(self, run: Run, only: str | None = None) -> Check:
        pieces = Timeline(run.source.steps, run.pairing, self._spec.vocab).chunks
        plan = Plan(self._stages, pieces, self._taps(run), run.spans)
        plan.aim(key for key in plan.judgeable() if only in (None, key[0]))
        return OracleCheck(pieces, Evaluator(run, plan, self._weights))

    def _held(self, job: VersusReference) -> Check:
        run = job.run
        reference = replace(job.reference, source=Aligned(job.reference, run, self._spec))
        pieces = Timeline(run.source.steps, run.pairing, self._spec.vocab).chunks
        ours, theirs = self._taps(run), self._taps(reference)
        plans = (
            Plan(self._stages, pieces, ours, run.spans, starts=theirs if job.forced else ours),
            Plan(self._stages, pieces, theirs, reference.spans, starts=theirs),
        )
        shared = set(plans[0].judgeable()).intersection(plans[1].judgeable())
        shared = {key for key in shared if not any(plan.unordered(*key) for plan in plans)}
        for plan in plans:
            plan.aim(shared)
        return ReferenceCheck(
            pieces, Evaluator(run, plans[0], self._weights), Evaluator(reference, plans[1], self._weights)
        )

    def _outcome(self, check: Check) -> Judgement:
        outcome = Judgement(
            tied=check.tied, given=sorted({name for name, _ in check.plan.given}, key=self._order.__getitem__)
        )
        for (name, _), score in sorted(
            check.scores.items(), key=lambda item: (self._order[item[0][0]], item[0][1].index)
        ):
            at = score.step, name
            outcome.by_step[at] = outcome.by_step[at].joined(score) if at in outcome.by_step else score
            outcome.scores[name] = outcome.scores[name].joined(score) if name in outcome.scores else score
        problems = dict(self._problems(check))
        failing = [at for at, score in outcome.by_step.items() if score.ratio > 1]
        if first := min([*problems, *failing], key=lambda at: (at[0], self._order.get(at[1], -1)), default=None):
            step, name = first
            if first in problems:
                outcome.failure = Failure(f"{name} step {step}: {problems[first]}", name, step)
            else:
                self._explain(check, _first_failing(check, step, name), outcome)
        return outcome

    def _problems(self, check: Check) -> Iterable[tuple[tuple[int, str], str]]:
        run = check.evaluators[0].run
        for evaluator in reversed(check.evaluators):
            whose = "" if evaluator.run is run else "in the reference, "
            yield from ((at, whose + problem) for at, problem in evaluator.plan.taps.problems.items())
        if run.required:
            for step in range(len(run.source.steps)):
                for name in set(run.required(step)).difference(run.source.names(step)):
                    yield (step, name), "the tap is missing"

    def _explain(self, check: Check, key: Key, outcome: Judgement) -> None:
        matches: tuple[str, ...] = ()
        if isinstance(check, OracleCheck):
            faults = self._hypotheses(check.evaluators[0].run, check).matches(key)
            matches = tuple(dict.fromkeys(title for title, _ in faults))
            stage = self._nodes[key[0]][1]
            for node in stage.nodes:
                other = check.scores.get((node.name, key[1]))
                if other and other.ratio > 1 and any(node.op == shows_at for _, shows_at in faults):
                    key = node.name, key[1]
        (name, _), score, node = key, check.scores[key], self._nodes[key[0]][0]
        outcome.suspects, sources = messages.span(check.plan, key)
        if isinstance(check, OracleCheck):
            outcome.advice = messages.advice(name, outcome.suspects, self._nodes)
            status = messages.inputs_status(sources, check.scores)
        else:
            status = "it is the first tap to leave the reference's"
        row = None if node.state and node.role is Role.CARRIED else score.row
        place = f"{name} step {score.step}" + ("" if node.state else f" row {row}")
        message = f"{place}: {messages.measured(node, score)}; {status}"
        outcome.failure = Failure(message, name, score.step, row, score.error, score.band, matches)


def _first_failing(check: Check, step: int, name: str) -> Key:
    """The earliest piece of the step at which this tap fails."""
    failing = (key for key, score in check.scores.items() if key[0] == name and score.step == step and score.ratio > 1)
    return min(failing, key=lambda key: key[1].index)
