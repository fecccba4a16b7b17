"""Lining a reference up with a run that may be cut into other steps."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tapgate.gates.judge.runs import Run
from tapgate.gates.oracle.graph.nodes import Role
from tapgate.gates.oracle.graph.timeline import History, RowChunk, Timeline
from tapgate.gates.oracle.taps import nodes_by_name
from tapgate.model.spec import Spec
from tapgate.refsets.source import LOGITS, TapSource
from tapgate.refsets.steps import Step

_Span = tuple[int, int, int]  # a step, and rows start to stop of it


def row_identities(run: Run, vocab: int, known: dict[tuple, int]) -> list[list[int]]:
    """A number for each row of each step, equal for rows with the same token, earlier rows and feed."""
    rows: dict[RowChunk, list[int]] = {}

    def of(history: History) -> Iterator[int]:
        return (identity for part in history for identity in rows[part.chunk][part.start : part.stop])

    steps: list[list[int]] = [[] for _ in run.source.steps]
    for chunk in Timeline(run.source.steps, run.pairing, vocab).chunks:
        previous, feed = [-1, *of(chunk.earlier[-1:])][-1], list(of(chunk.feed))
        rows[chunk] = []
        for token, fed in zip(chunk.tokens, [-1] * (chunk.rows - len(feed)) + feed, strict=True):
            previous = known.setdefault((chunk.graph, previous, token, fed), len(known))
            rows[chunk].append(previous)
        if chunk.step is not None:
            steps[chunk.step] += rows[chunk]
    return steps


class Aligned:
    """A reference's taps at a run's steps. A step has none if the reference lacks any of its rows."""

    def __init__(self, reference: Run, run: Run, spec: Spec) -> None:
        self._source, self._nodes = reference.source, nodes_by_name(spec)
        self.info = reference.source.info
        known: dict[tuple, int] = {}
        theirs, ours = row_identities(reference, spec.vocab, known), row_identities(run, spec.vocab, known)
        where: dict[int, tuple[int, int]] = {}
        for index, rows in enumerate(theirs):
            for row, identity in enumerate(rows):
                where.setdefault(identity, (index, row))
        self._spans: list[list[_Span]] = []
        for index, rows in enumerate(ours):
            if rows in theirs:
                same = index if theirs[index : index + 1] == [rows] else theirs.index(rows)
                self._spans.append([(same, 0, len(rows))])
            else:
                self._spans.append(_runs([where[row] for row in rows]) if all(row in where for row in rows) else [])
        self.steps = [self._step(step, spans) for step, spans in zip(run.source.steps, self._spans, strict=True)]

    @property
    def unmatched(self) -> list[int]:
        return [index for index, spans in enumerate(self._spans) if not spans]

    def names(self, step: int) -> Collection[str]:
        spans = self._spans[step]
        candidates = set().union(*(self._source.names(index) for index, _, _ in spans))
        return {name for name in candidates if name in self._nodes and self._parts(name, spans)}

    def read(self, step: int, name: str) -> Tensor:
        node = self._nodes[name][0]
        parts = []
        for index, start, stop in self._parts(name, self._spans[step]):
            tap, rows = self._source.read(index, name), self._source.steps[index].rows
            whole = node.state or stop - start == rows or tap.numel() == node.shape[0]
            parts.append(tap if whole else tap.reshape(rows, -1)[start:stop])
        return parts[0] if len(parts) == 1 else torch.cat([part.reshape(-1, *node.shape) for part in parts])

    def _step(self, step: Step, spans: Sequence[_Span]) -> Step:
        theirs = [self._source.steps[index] for index, _, _ in spans]
        precision = next((other.precision for other in theirs if other.precision), None)
        return replace(step, precision=precision, tapped=all(other.tapped for other in theirs))

    def _parts(self, name: str, spans: list[_Span]) -> list[_Span]:
        """The spans that make up this tap; none if the reference does not have it for these rows."""
        node = self._nodes[name][0]
        index, _, stop = spans[-1]
        ends = stop == self._source.steps[index].rows
        if node.state:
            incoming = node.role is Role.CARRIED
            spans = (spans[:1] if spans[0][1] == 0 else []) if incoming else (spans[-1:] if ends else [])
        if not all(name in self._source.names(index) for index, _, _ in spans):
            return []
        if node.role is Role.HEAD and (len(spans) > 1 or not ends):
            short = [
                self._source.read(i, name).numel() < self._source.steps[i].rows * node.shape[0] for i, _, _ in spans
            ]
            if any(short):
                return [(index, stop - 1, stop)] if ends or not short[-1] else []
        return spans


def _runs(rows: Sequence[tuple[int, int]]) -> list[_Span]:
    spans: list[_Span] = []
    for step, row in rows:
        if spans and spans[-1][0] == step and spans[-1][2] == row:
            spans[-1] = (step, spans[-1][1], row + 1)
        else:
            spans.append((step, row, row + 1))
    return spans


def drift(source: TapSource, reference: TapSource) -> list[dict[str, Any]]:
    """Relative L2 distance between two free runs of the same steps, after each layer and at the heads."""
    squares: dict[str, Tensor] = {}
    for index in range(min(len(source.steps), len(reference.steps))):
        for name in set(source.names(index)).intersection(reference.names(index)):
            if _depth(name):
                ours, theirs = (
                    side.read(index, name).detach().cpu().double().flatten() for side in (source, reference)
                )
                size = min(len(ours), len(theirs))  # a head may hold only its last row
                ours, theirs = ours[len(ours) - size :], theirs[len(theirs) - size :]
                sums = torch.stack([(ours - theirs).square().sum(), theirs.square().sum()])
                squares[name] = squares.get(name, 0) + sums
    return [
        {"tap": name, "error": float((squares[name][0] / squares[name][1]).sqrt())}
        for name in sorted(squares, key=_depth)
    ]


def _depth(name: str) -> tuple[int, ...]:
    op, _, layer = name.partition("-")
    order = ("l_out", "h_nextn", LOGITS["trunk"], "mtp_post_ffn", LOGITS["draft"])
    return (order.index(op), int(layer or 0)) if op in order and (not layer or layer.isdecimal()) else ()
