"""The judge: runs comparisons a layer at a time, and explains what fails."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from tapgate.gates import pins
from tapgate.gates.judge import coverage
from tapgate.gates.judge.align import Aligned
from tapgate.gates.judge.checks import Check, OracleCheck, ReferenceCheck
from tapgate.gates.judge.dependencies import OraclePlan
from tapgate.gates.judge.diagnose.findings import Diagnosis, KnownFindings
from tapgate.gates.judge.diagnose.hypotheses import Hypotheses
from tapgate.gates.judge.evaluate import Evaluator
from tapgate.gates.judge.outcome import Judgement, Score
from tapgate.gates.judge.pooled.probes import Probes
from tapgate.gates.judge.runs import Run, VersusReference
from tapgate.gates.judge.shared_matmuls import side_by_side
from tapgate.gates.judge.tap_reader import Taps
from tapgate.gates.oracle.graph.order import rows_at_once
from tapgate.gates.oracle.graph.timeline import Timeline
from tapgate.gates.oracle.taps import nodes_by_name, stages
from tapgate.gates.oracle.weights import Weights
from tapgate.model.errors import BadInput
from tapgate.model.file import ModelFile

BATCHES_SIDE_BY_SIDE = 2  # of rows: as many as one comparison with a reference takes


class Judge:
    """Holds taps to one model's oracle. It can be used again, and keeps a small model's decoded weights."""

    GPU_BYTES = 7 << 29  # to leave free for it on a GPU; docs/method.md has its peak

    def __init__(self, model: ModelFile, device: str = "cpu", progress: Callable[[str], None] | None = None) -> None:
        self._spec, self._weights = model.spec, Weights(model, device)
        self._progress = progress or (lambda line: None)
        self._stages, self._nodes = stages(model.spec), nodes_by_name(model.spec)
        self._order = {name: index for index, name in enumerate(self._nodes)}

    def judge(self, *jobs: Run | VersusReference) -> list[Judgement]:
        """One outcome for each job. Jobs that are given together share the decoding of each layer's weights."""
        checks = [self._versus(job) if isinstance(job, VersusReference) else self._own(job) for job in jobs]
        self._run(checks, "judging")
        known = KnownFindings()
        return [self._outcome(check, known) for check in checks]

    def scores(self, run: Run) -> dict[str, Score]:
        """Each tap's error, with no probes and no search for causes."""
        check = self._own(run, probed=False)
        self._run([check], "judging")
        return check.totals

    def _run(self, checks: Sequence[Check], doing: str = "looking for the cause in") -> None:
        device = self._weights.device.type
        with torch.inference_mode():
            for index, stage in enumerate(self._stages):
                if busy := [check for check in checks if index in check.stages]:
                    self._progress(f"{doing} {stage.title}")
                    for group in _groups(busy, index, BATCHES_SIDE_BY_SIDE * rows_at_once(stage, device)):
                        side_by_side([check.judge_stage(index, device) for check in group])
                    self._weights.next_layer()

    def _taps(self, run: Run) -> Taps:
        if not self._spec.has_draft and any(step.graph == "draft" for step in run.source.steps):
            raise BadInput(
                f"the taps have draft steps, but the model has no draft: {self._weights.model.no_draft_reason}"
            )
        return Taps(run.source, self._spec, self._weights.device)

    def _own(self, run: Run, probed: bool = True) -> Check:
        chunks = Timeline(run.source.steps, run.pairing, self._spec.vocab).chunks
        plan = OraclePlan(self._stages, chunks, self._taps(run), run.spans)
        plan.aim(plan.judgeable())
        tokens = {token for chunk in {chunk for _, chunk in plan.targets} for token in chunk.tokens}
        probes = None
        if probed and (run.coverage or len(tokens) >= pins.POOLED_LEAST_CLUSTERS):
            probes = Probes(plan, chunks, self._weights)
            plan.aim(plan.targets, also=probes.needed)
        return OracleCheck(chunks, Evaluator(run, plan, self._weights), probes)

    def _versus(self, job: VersusReference) -> Check:
        run = job.run
        reference = replace(job.reference, source=Aligned(job.reference, run, self._spec))
        chunks = Timeline(run.source.steps, run.pairing, self._spec.vocab).chunks
        ours, theirs = self._taps(run), self._taps(reference)
        plans = (
            OraclePlan(self._stages, chunks, ours, run.spans, starts=theirs if job.forced else ours),
            OraclePlan(self._stages, chunks, theirs, reference.spans, starts=theirs),
        )
        shared = set(plans[0].judgeable()).intersection(plans[1].judgeable())
        shared = {key for key in shared if not any(plan.unordered(*key) for plan in plans)}
        for plan in plans:
            plan.aim(shared)
        return ReferenceCheck(
            chunks, Evaluator(run, plans[0], self._weights), Evaluator(reference, plans[1], self._weights)
        )

    def _outcome(self, check: Check, known: KnownFindings) -> Judgement:
        outcome = Judgement(
            scores={name: check.totals[name] for name in self._nodes if name in check.totals},
            measures={name: pooled.measures for name, pooled in check.pooled.items()},
            tied=check.tied,
            unjudged=sorted({name for name, _ in check.plan.unjudged}, key=self._order.__getitem__),
        )
        for name, chunk in sorted(check.scores, key=lambda key: (self._order[key[0]], key[1].index)):
            score = check.scores[name, chunk]
            at = score.step, name
            outcome.by_step[at] = outcome.by_step[at].joined(score) if at in outcome.by_step else score
        hypotheses = None
        if isinstance(check, OracleCheck):
            hypotheses = Hypotheses(check, self._weights, self._run)
            outcome.faults_shown = coverage.faults_shown(check, self._weights.model)
            outcome.gains_shown, outcome.blunt = coverage.gains_shown(check), coverage.blunt_taps(check)
        Diagnosis(check, self._nodes, hypotheses).report(outcome, known)
        return outcome


def _groups(checks: Sequence[Check], index: int, most_rows: int) -> list[list[Check]]:
    """Checks that together have at most `most_rows` in a stage. One with more than that runs alone."""
    rows = {check: check.rows_of(index) for check in checks}
    groups: list[list[Check]] = []
    for check in checks:
        for group in groups:
            if sum(rows[member] for member in group) + rows[check] <= most_rows:
                group.append(check)
                break
        else:
            groups.append([check])
    return groups
