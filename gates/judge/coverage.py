"""What a pass proved: the smallest faults that would have failed, and what would sharpen the run."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from tapgate.gates.judge.checks import OracleCheck
from tapgate.gates.judge.diagnose.messages import percent
from tapgate.gates.judge.diagnose.signatures import FAULTS, KNOWN_FAULTS
from tapgate.gates.judge.diagnose.signatures.draft import WRONG_TOKEN
from tapgate.gates.judge.outcome import Judgement, count
from tapgate.gates.judge.pooled.probes import SAMPLE_ROWS, has_gain
from tapgate.gates.judge.runs import Run
from tapgate.gates.oracle.graph.nodes import Key, OpKind
from tapgate.gates.oracle.taps import nodes_by_name
from tapgate.model.file import ModelFile
from tapgate.model.messages import listed
from tapgate.model.spec import Spec

LONG_PROMPT = 1024  # positions at which RoPE frequencies that were rounded to bf16 leave a bf16 band
TERMS_OF_A_LAYER = 2  # a mixer and an FFN
SHARP_ENOUGH = 0.01  # no tap is suggested for an op whose gain is known this well

_MEASURED_IF_TAPPED = (OpKind.CONV, OpKind.L2_NORM, OpKind.DELTA_RULE, OpKind.ROPE)


def gaps(outcome: Judgement, run: Run, spec: Spec) -> list[str]:
    """Why a run in which nothing failed is no pass."""
    nodes = nodes_by_name(spec)
    never = [name for name in outcome.unjudged if name not in outcome.scores]
    reasons = []
    if not any(nodes[name][0].kind is not OpKind.EMBEDDING and s.value_squares for name, s in outcome.scores.items()):
        if outcome.scores:
            reasons.append(f"nothing was checked beyond {listed(list(outcome.scores))}: tap l_out of each layer")
        elif not never:
            reasons.append("nothing was checked: no step that is judged has a tap that the model's graph has")
    if never:
        reasons.append(f"the inputs of {listed(never)} are neither tapped nor computable")
    if outcome.obscured:
        reasons.append(
            f"a waived fault keeps {listed(outcome.obscured)} from being judged: "
            "they read its NaN, or history that it spoilt and that has no taps"
        )
    if far := [name for name, crosses_layers in outcome.blunt.items() if crosses_layers]:
        reasons.append(
            f"{listed(far)} could not have shown a gross fault, for want of earlier taps: with {run.precision}, "
            "the band grows with each untapped op. Tap l_out of each layer, and ffn_moe_topk"
        )
    if near := [name for name in outcome.blunt if name not in far]:
        reasons.append(
            f"{listed(near)} could not have shown a gross fault: with {run.precision}, rounding alone could hide it. "
            f"Record {SAMPLE_ROWS} rows of varied text, and tap the op's inputs"
        )
    return reasons


def blunt_taps(check: OracleCheck) -> dict[str, bool]:
    """The taps that could hide a gross fault, and whether each is computed across layers.

    A gross fault is half of the tap or, across layers, a whole mixer or FFN lost.
    """
    last = {name: (name, chunk) for name, chunk in check.scores}
    blunt = {}
    for name in check.plan.nodes:
        if name in check.totals and not check.fails(name):
            term = _smallest_term(check, last[name])
            if term < check.totals[name].reach or not check.passes(name):
                blunt[name] = term < math.inf
    return blunt


def _smallest_term(check: OracleCheck, key: Key) -> float:
    """Of what the untapped layers before a tap add to the residual stream. Infinite within a single layer."""
    plan, spanned, pending = check.plan, {key[0]}, [key[0]]
    while pending:
        inputs = {name for name, chunk, taps in plan.inputs[pending.pop(), key[1]] if not taps and chunk is key[1]}
        pending += inputs - spanned
        spanned |= inputs
    sums = [plan.nodes[name] for name in spanned if plan.nodes[name].kind is OpKind.SUM and not plan.nodes[name].part]
    terms = [name for node in sums for name in node.inputs if name in spanned and name in check.tests.term_sizes]
    across_layers = sum(plan.nodes[name].part != "ngram" for name in terms) > TERMS_OF_A_LAYER
    return min(float(check.tests.term_sizes[name]) for name in terms) if across_layers else math.inf


def faults_shown(check: OracleCheck, model: ModelFile) -> set[str]:
    """The ids of the known faults that would have failed in every form that this model can have."""
    shown = {form.id for form in check.tests.forms_shown}
    others = (form for form in FAULTS if form.id in shown and form not in check.tests.forms_shown)
    shown -= {form.id for form in others if form.changed_nodes(model)}
    plan = check.plan
    last_tokens = any(
        chunk.graph == "draft" and chunk.rows > 1 and chunk.last and plan.nodes[name].kind is OpKind.EMBEDDING
        for name, chunk in plan.computed
    )
    return shown | ({WRONG_TOKEN} if last_tokens else set())


def gains_shown(check: OracleCheck) -> dict[str, float]:
    """For each node, the smallest gain error that would have failed at its tap, or at one that is computed from it."""
    return check.tests.gains_shown | {name: check.reach(name) for name in check.pooled}


def blind_spots(outcome: Judgement, model: ModelFile) -> list[str]:
    """The ids of the known faults that this model can have, and that the run does not rule out."""
    possible = [fault.id for fault in FAULTS if fault.changed_nodes(model)] + [WRONG_TOKEN] * model.spec.has_draft
    return [fault for fault in dict.fromkeys(possible) if fault not in outcome.faults_shown]


@dataclass(frozen=True)
class Sensitivity:
    """The smallest gain error that a run would have caught in one op of the trunk, if every layer had it."""

    kind: str
    op: str
    gain: float  # infinite if the run does not show any
    tapped: bool


def sensitivity(outcome: Judgement, spec: Spec) -> list[Sensitivity]:
    names = defaultdict(list)
    for node, stage in nodes_by_name(spec).values():
        is_tapped_op = node.name in outcome.scores and node.kind is not OpKind.COPY and not node.role.is_choice
        if stage.graph == "trunk" and (has_gain(node) or is_tapped_op):
            names[node.kind, node.op].append(node.name)
    return [
        Sensitivity(
            str(kind),
            op,
            min(outcome.gains_shown.get(name, math.inf) for name in own),
            any(name in outcome.scores for name in own),
        )
        for (kind, op), own in names.items()
    ]


def sensitivity_lines(ops: list[Sensitivity]) -> Iterator[str]:
    yield "the smallest gain error that would have failed, if an op had it in every layer:"
    for kind in dict.fromkeys(op.kind for op in ops):
        own = sorted((op for op in ops if op.kind == kind), key=lambda op: op.gain)
        seen, unseen = [op for op in own if op.gain < 1], [op.op for op in own if op.gain >= 1]
        ends = dict.fromkeys(f"{percent(op.gain)} in {op.op}" for op in seen[:1] + seen[-1:])
        parts = [" to ".join(ends), f"not even 100% in {listed(unseen, 3)}" * bool(unseen)]
        yield f"  {kind}: {'; '.join(filter(None, parts))}"
    if unmeasured := [str(kind) for kind in _MEASURED_IF_TAPPED if kind not in {op.kind for op in ops}]:
        yield f"  {', '.join(unmeasured)}: measured only at their own taps"


def blind_spot_lines(blind: list[str], run: Run) -> Iterator[str]:
    yield f"with {run.precision}, these taps could not have shown {count(len(blind), 'known fault')}:"
    yield from (f"  {KNOWN_FAULTS[fault].title}; it needs {KNOWN_FAULTS[fault].shown_by}" for fault in blind)


def sharpening(outcome: Judgement, ops: list[Sensitivity], run: Run, spec: Spec) -> list[str]:
    """What to record next."""
    steps = [run.source.steps[index] for index in {step for step, _ in outcome.by_step}]
    tokens = len({token for step in steps for token in step.tokens})
    reached = max((step.positions[-1] + 1 for step in steps), default=0)
    blunt = [op.op for op in sorted(ops, key=lambda op: -op.gain) if not op.tapped and op.gain > SHARP_ENOUGH]
    choices = {name: node.op for name, (node, _) in nodes_by_name(spec).items() if node.role.is_choice}
    untapped = set(choices.values()) - {choices.get(name) for name in outcome.scores}
    advice = []
    if taps := sorted(untapped) + blunt:
        advice.append(f"tap {listed(taps)}")
    if sum(step.rows for step in steps) < SAMPLE_ROWS or tokens < SAMPLE_ROWS / 4:
        advice.append(f"record {SAMPLE_ROWS} rows of varied text, where this run has {count(tokens, 'distinct token')}")
    if reached < LONG_PROMPT:
        advice.append(
            f"run a prompt of {LONG_PROMPT:,} tokens or more, since errors in RoPE and attention grow with it"
        )
    return advice
