"""Saying what failed, what it was computed from, and where to look next."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tapgate.gates.judge.dependencies import OraclePlan
from tapgate.gates.judge.outcome import Score, count
from tapgate.gates.judge.pooled.statistics import Measure
from tapgate.gates.oracle.graph.nodes import Key, Node, OpKind, Role, Stage
from tapgate.model.messages import LISTED, listed


def figure(x: float) -> str:
    return f"{x:.1e}".replace("e-0", "e-").replace("e+0", "e+")


def percent(x: float) -> str:
    return f"{float(f'{100 * x:.2g}'):,.10f}".rstrip("0").rstrip(".") + "%"


class Span(NamedTuple):
    """What a tap was computed from, in graph order."""

    suspects: list[str]  # the untapped ops, in steps that are judged
    sources: list[Key]  # the taps that they start from
    history: set[str]  # the ops that are computed for it over rows that came without taps


def span(plan: OraclePlan, key: Key) -> Span:
    between: set[Key] = set()
    sources: set[Key] = set()
    pending = [key]
    while pending:
        current = pending.pop()
        inputs = plan.inputs[current]
        for name, chunk, taps in inputs[: len(inputs) - plan.nodes[current[0]].for_band]:
            if taps:
                sources.add((name, chunk))
            elif (name, chunk) not in between:
                between.add((name, chunk))
                pending.append((name, chunk))
    names = {name for name, _ in between & plan.own_span(key)} - {key[0]}
    order = {name: index for index, name in enumerate(plan.nodes)}
    suspects = [name for name, node in plan.nodes.items() if name in names and node.role is not Role.HIDDEN]
    ordered = sorted(sources, key=lambda source: (order[source[0]], source[1].index))
    return Span(suspects, ordered, {name for name, _ in filter(plan.is_history, between)})


def measured(node: Node, score: Score) -> str:
    if node.role is Role.CHOICE and math.isfinite(score.error):
        return f"an expert was passed over by a margin of {figure(score.error)}, band {figure(score.band)}"
    if node.role is Role.BLOCKS and not score.band:
        return f"{count(int(score.error), 'place')} left empty, though there were blocks to choose"
    if node.role is Role.BLOCKS and math.isfinite(score.error):
        return f"a block was passed over by a margin of {figure(score.error)}, band {figure(score.band)}"
    if not math.isfinite(score.error):
        return "it or an input is NaN or infinite"
    return f"error {figure(score.error)}, band {figure(score.band)}"


def fitted(measure: Measure) -> str:
    """Such as "gain of +0.5% at head 3"."""
    if measure.test == "known fault":
        return f"error is {percent(measure.size)} of a known fault's"
    said = f"{measure.test} of {measure.size:.3g} deviations"
    if measure.test in ("gain", "share"):
        said = f"gain of {'+' * (measure.size > 0)}{percent(measure.size)}"
    return said + f" in {measure.subject}" * bool(measure.subject) + f" at {measure.where}" * bool(measure.where)


def pooled(measure: Measure) -> str:
    limit = f"{measure.limit:.3g}" if measure.test in ("scaled error", "bias") else percent(measure.limit)
    return f"{fitted(measure)} over {count(measure.rows, 'row')}, limit {limit}"


def inputs_status(sources: Sequence[Key], scores: Mapping[Key, Score], failing: Collection[str]) -> str:
    """Such as "its input h_nextn passed"."""
    status: dict[str, str] = {}
    for key in sources:
        verdict = "was not judged" if key not in scores else "failed" if key[0] in failing else "passed"
        if status.get(key[0], "passed") == "passed":
            status[key[0]] = verdict
    parts = []
    for verdict in ("failed", "passed", "was not judged"):
        if names := [name for name in status if status[name] == verdict]:
            said = verdict.replace("was", "were") if len(names) > 1 else verdict
            parts.append(f"its input{'s' * (len(names) > 1)} {listed(names)} {said}")
    return "; ".join(parts) or "it depends on no other tap"


def advice(name: str, suspects: Sequence[str], nodes: Mapping[str, tuple[Node, Stage]]) -> str:
    """How far the fault was narrowed, and which taps would narrow it further."""
    stages = [title for title, _ in itertools.groupby(nodes[op][1].title for op in (*suspects, name))]
    if not suspects:
        return f"the fault is in {name} itself, an op of {stages[0]}"
    place = listed(stages) if len(stages) < 3 else f"{stages[0]} to {stages[-1]}"
    narrowed = f"the fault is in {place}: one of {count(len(suspects) + 1, 'op')} from {suspects[0]} to {name}"
    return f"{narrowed}. Tap {listed(_next_taps(suspects, nodes))} next"


def _next_taps(suspects: Sequence[str], nodes: Mapping[str, tuple[Node, Stage]]) -> Sequence[str]:
    if len(suspects) <= LISTED:
        return suspects
    outputs = [name for name in suspects if nodes[name][0].kind is OpKind.SUM and nodes[name][0].role is Role.OUTPUT]
    if outputs:
        return outputs[:: math.ceil(len(outputs) / LISTED)]
    waypoints = sorted((name for name in suspects if nodes[name][0].waypoint), key=lambda name: nodes[name][0].waypoint)
    return (waypoints or suspects)[:LISTED]
