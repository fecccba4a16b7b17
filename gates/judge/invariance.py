"""Batch invariance: rows with the same token and history have the same bits, whichever step computed them."""

from collections import Counter
from collections.abc import Iterator, Sequence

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


def same_bits(run: Run, spec: Spec) -> Clause:
    """It fails at the first tap that differs, in graph order."""
    identities = row_identities(run, spec.vocab, {})
    times = Counter(identity for rows in identities for identity in rows)
    steps = [step for step, rows in enumerate(identities) if any(times[identity] > 1 for identity in rows)]
    compared = 0
    for node, stage in nodes_by_name(spec).values():
        seen: dict[int, tuple[int, int, Tensor]] = {}
        for step in (step for step in steps if run.source.steps[step].graph == stage.graph):
            for row, value in _rows(run.source, step, node):
                if times[identities[step][row]] > 1:
                    first = seen.setdefault(identities[step][row], (step, row, value))
                    compared += first[0] != step
                    if not value.view(torch.int64).equal(first[2].view(torch.int64)):
                        return _differs(run, node.name, [stage.layer] * (stage.layer >= 0), (step, row, value), first)
    if not compared:
        return Clause.not_run(CLAUSE, _NONE_REPEATED)
    return Clause.judged(CLAUSE, compared, f"{count(compared, 'repeated row')}, over all taps")


def _rows(source: TapSource, step: int, node: Node) -> Iterator[tuple[int, Tensor]]:
    """A tap's rows, widened exactly. A state, or logits of one row, stand at the step's last row."""
    if node.name not in source.names(step) or (node.state and node.role is Role.CARRIED):
        return
    tap, rows = source.read(step, node.name).detach().cpu().double().flatten(), source.steps[step].rows
    width = torch.Size(node.shape).numel()
    if len(tap) in (width, rows * width):  # the other clause reports any other shape
        yield from enumerate(tap.view(-1, width), rows - len(tap) // width)


def _differs(
    run: Run, tap: str, layers: Sequence[int], later: tuple[int, int, Tensor], first: tuple[int, int, Tensor]
) -> Clause:
    step, row, value = later
    size = float((value - first[2]).norm() / first[2].norm())
    message = f"{tap} step {step} row {row}: it differs by {figure(size)} from step {first[0]} row {first[1]}"
    message += ", which has the same token and history"
    waiver = waiver_of(run.waivers, tap)
    finding = Finding(message, tap, "same bits", size, tuple(layers), (), (_ADVICE,), waiver)
    failure = None if waiver else Failure(message, tap, step, row, size, 0.0)
    return Clause.judged(CLAUSE, 1, f"the same bits in every tap before {tap}", failure, [finding])
