"""Batch invariance: rows with the same token and history have the same bits, whichever step computed them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tapgate.gates.judge.align import row_identities
from tapgate.gates.judge.diagnose.messages import figure
from tapgate.gates.judge.diagnose.waivers import waiver_of
from tapgate.gates.judge.outcome import count
from tapgate.gates.judge.runs import Run
from tapgate.gates.oracle.graph.nodes import Node, Role
from tapgate.gates.oracle.taps import nodes_by_name
from tapgate.gates.verdict import Clause, Failure, Finding
from tapgate.model.spec import Spec
from tapgate.refsets.source import TapSource

CLAUSE = "same_history_gives_same_bits"
_NONE_REPEATED = "no tapped row is computed twice: record the same tokens both ways, in two slots"
_ADVICE = "every later tap inherits this difference, so greedy text can change with the batch or with the draft on"


class _Row(NamedTuple):
    step: int
    row: int
    value: Tensor


def same_bits(run: Run, spec: Spec) -> Clause:
    """It fails at the first tap that differs, in graph order. Past a waived one, it takes those that do not read it."""
    identities = row_identities(run, spec.vocab, {})
    times = Counter(identity for rows in identities for identity in rows)
    steps = [step for step, rows in enumerate(identities) if any(times[identity] > 1 for identity in rows)]
    compared, waived, inheriting = 0, list[Finding](), set[str]()
    for node, stage in nodes_by_name(spec).values():
        if inheriting and (node.reach or inheriting.intersection(node.inputs)):
            inheriting.add(node.name)
            continue
        own = [step for step in steps if run.source.steps[step].graph == stage.graph]
        for first, later in _repeats(run.source, node, own, identities):
            compared += 1
            if not later.value.view(torch.int64).equal(first.value.view(torch.int64)):
                finding = _difference(run, node.name, stage.layer, first, later)
                if finding.waived_by is None:
                    failure = Failure(finding.message, node.name, later.step, later.row, finding.size, 0.0)
                    return Clause.judged(CLAUSE, compared, f"{node.name} differs", failure, [finding, *waived])
                waived.append(finding)
                inheriting.add(node.name)
                break
    if not compared:
        return Clause.not_run(CLAUSE, _NONE_REPEATED)
    taps = "the taps that do not read a waived one" if waived else "all taps"
    return Clause.judged(CLAUSE, compared, f"{count(compared, 'repeated row')}, over {taps}", None, waived)


def _repeats(
    source: TapSource, node: Node, steps: Sequence[int], identities: Sequence[Sequence[int]]
) -> Iterator[tuple[_Row, _Row]]:
    """Each of a tap's rows that an earlier step also computed, after that step's."""
    seen: dict[int, _Row] = {}
    for step in steps:
        for row, value in _rows(source, step, node):
            later = _Row(step, row, value)
            if (first := seen.setdefault(identities[step][row], later)) is not later:
                yield first, later


def _rows(source: TapSource, step: int, node: Node) -> Iterator[tuple[int, Tensor]]:
    """A tap's rows, widened exactly. A state, or logits of one row, stand at the step's last row."""
    if node.name not in source.names(step) or (node.state and node.role is Role.CARRIED):
        return
    tap, rows = source.read(step, node.name).detach().cpu().double().flatten(), source.steps[step].rows
    width = torch.Size(node.shape).numel()
    if len(tap) in (width, rows * width):  # the other clause reports any other shape
        yield from enumerate(tap.view(-1, width), rows - len(tap) // width)


def _difference(run: Run, tap: str, layer: int, first: _Row, later: _Row) -> Finding:
    size = float((later.value - first.value).norm() / first.value.norm())
    message = (
        f"{tap} step {later.step} row {later.row}: it differs by {figure(size)} from step {first.step} "
        f"row {first.row}, which has the same token and history"
    )
    return Finding(
        message, tap, "same bits", size, (layer,) * (layer >= 0), (), (_ADVICE,), waiver_of(run.waivers, tap)
    )
