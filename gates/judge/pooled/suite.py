"""All pooled tests of one run, fed a batch of rows at a time and settled as each stage ends."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tapgate.gates import pins
from tapgate.gates.judge.dependencies import OraclePlan
from tapgate.gates.judge.diagnose.signatures.fault import Fault
from tapgate.gates.judge.pooled.pool import ExpertShares, Pattern, Pool, Projection, Residual, places
from tapgate.gates.judge.pooled.probes import FaultProbe, Probes, is_decode
from tapgate.gates.judge.pooled.rounded_gains import RoundedGains
from tapgate.gates.judge.pooled.statistics import NARROW, WHOLE, Allowance, Measure, Terms, significance
from tapgate.gates.judge.runs import Run
from tapgate.gates.oracle.error.estimate import Estimate
from tapgate.gates.oracle.graph.nodes import Key, Node, OpKind, Role
from tapgate.gates.oracle.graph.timeline import RowChunk
from tapgate.gates.oracle.weights import upload

Path = tuple[str, bool]  # the precision of some rows, and whether they were decoded

CURVATURE = 1.1  # an untapped op's effect is not quite linear in its gain, so a pass claims this much less


@dataclass
class Pooled:
    """What the pooled tests found at one tap."""

    measures: list[Measure] = field(default_factory=list)
    patterns: dict[Path, Pattern] = field(default_factory=dict)

    @property
    def pattern(self) -> Pattern | None:
        """Of the path that errs most."""
        return max(self.patterns.values(), key=lambda pattern: pattern.scaled_error, default=None)

    @property
    def failed(self) -> list[Measure]:
        return [measure for measure in self.measures if measure.ratio > 1]


@dataclass(frozen=True)
class _Judged:
    """A sampled chunk of a tap, kept for the probes."""

    residual: Residual
    difference: Tensor
    band: Tensor


class PooledTests:
    def __init__(self, run: Run, plan: OraclePlan, probes: Probes | None) -> None:
        self._run, self._plan, self._probes = run, plan, probes
        self._quantile = significance(len({name for name, _ in plan.targets}))
        self.taps: dict[str, Pooled] = defaultdict(Pooled)
        self.forms_shown: set[Fault] = set()  # the forms of known faults that would have failed
        self.gains_shown: dict[str, float] = {}  # for an untapped node, the smallest gain error that would have failed
        self.term_sizes: dict[str, Tensor] = {}  # each untapped term of a sum, relative to that sum
        self._gains = RoundedGains(run, plan)
        self._pools: dict[tuple[str, Path], Pool] = {}
        self._shares: dict[tuple[str, Path, str], Projection] = {}
        self._experts: dict[tuple[str, Path, str], ExpertShares] = {}
        self._latest: dict[str, Mapping[RowChunk, Estimate]] = {}
        self._judged: dict[Key, _Judged] = {}
        attention = (node.name for node in plan.nodes.values() if node.kind is OpKind.ATTENTION)
        coarse = {name for name in attention if run.precision.of_op(name).sums_attention_in_f16}
        self._summed_in_f16 = {name for name, _ in plan.depending_on(coarse)} if coarse else set()
        blocks = {node.name for node in plan.nodes.values() if node.role is Role.BLOCKS}
        self._may_tie = {name for name, _ in plan.depending_on(blocks) & plan.targets} if blocks else set()
        summed = (node for node in plan.nodes.values() if node.kind is OpKind.SUM or _mixes_experts(node))
        self._summands = {name for node in summed for name in node.inputs}

    def observe(self, node: Node, results: Mapping[RowChunk, Estimate]) -> None:
        """Take the oracle's values, tapped or not."""
        self._gains.observe(node, results)
        if node.name in self._summands:
            self._latest[node.name] = results
        for name in node.inputs if node.kind is OpKind.SUM and results else ():
            if self._plan.nodes[name].part and self._is_computed(name, list(results)):
                whole = torch.cat([x.value for x in results.values()])
                self.term_sizes[name] = self._values(name, list(results)).norm() / whole.norm()
        if self._probes:
            for chunk, value in results.items():
                self._probes.keep((node.name, chunk), value)

    def add(self, node: Node, rows: Mapping[RowChunk, int], difference: Estimate, value: Tensor, band: Tensor) -> None:
        """Take a batch of a tap: how many rows of each chunk, the tap less the oracle, and each row's band."""
        residual = Residual.of(node, difference.value, difference.variance, band < math.inf)
        by_path: dict[Path, dict[RowChunk, slice]] = defaultdict(dict)
        start = 0
        for chunk, count in rows.items():
            own = by_path[self._path(chunk)][chunk] = slice(start, start + count)
            start += count
            if self._probes and self._probes.wants((node.name, chunk)):
                self._judged[node.name, chunk] = _Judged(residual[own], difference.value[own], band[own])
        for path, slices in by_path.items():
            chosen = _index(list(slices.values()), value.device)
            self._add(node, path, {chunk: rows[chunk] for chunk in slices}, residual[chosen], value[chosen])

    def finish(self, index: int) -> None:
        """Settle the tests of the stage that has just been computed."""
        for (name, path), pool in self._pools.items():
            self.taps[name].measures += pool.measures()
            self.taps[name].patterns[path] = pool.pattern()
        for (name, _, term), projection in self._shares.items():
            self._add_share(name, projection, self._plan.nodes[term])
        for (name, _, mix), shares in self._experts.items():
            self.taps[name].measures += shares.measures(self._plan.nodes[mix].op)
        for probe, name, moves in self._probes.directions(index) if self._probes else ():
            self._project(probe, self._plan.nodes[name], moves)
        for held in (self._pools, self._shares, self._experts, self._latest, self._judged):
            held.clear()

    def _terms_of(self, node: Node) -> Terms:
        return Terms(self._quantile, node.name in self._summed_in_f16, self._gains.reaching(node))

    def _path(self, chunk: RowChunk) -> Path:
        return self._run.precision_of(chunk).activations, is_decode(chunk)

    def _add(self, node: Node, path: Path, rows: Mapping[RowChunk, int], residual: Residual, value: Tensor) -> None:
        where = [place for chunk, count in rows.items() for place in places(chunk, count)]
        pool = self._pools.setdefault((node.name, path), Pool(node, self._terms_of(node)))
        pool.add(where, residual, value, self._chosen(node, list(rows)) if node.role is Role.PER_EXPERT else None)
        for term in self._untapped_terms(node, list(rows)):
            key = node.name, path, term.name
            if term is not node:
                direction = self._values(term.name, list(rows))
                self._shares.setdefault(key, Projection(node, self._terms_of(node))).add(where, residual, direction)
            if (
                _mixes_experts(term)
                and self._is_computed(term.inputs[0], list(rows))
                and term.inputs[1] in self._latest
            ):
                outputs, weights = (self._values(name, list(rows)) for name in term.inputs[:2])
                if (chosen := self._chosen(term, list(rows))) is not None:
                    shares = self._experts.setdefault(key, ExpertShares(self._terms_of(node)))
                    shares.add(where, residual, outputs * weights[..., None], chosen)

    def _untapped_terms(self, node: Node, chunks: Sequence[RowChunk]) -> Iterator[Node]:
        """What a sum adds up, through untapped sums. Its share of the tap is its own value, so it needs no probe."""
        if _mixes_experts(node):
            yield node
        for name in node.inputs if node.kind is OpKind.SUM else ():
            if self._is_computed(name, chunks):
                term = self._plan.nodes[name]
                yield from self._untapped_terms(term, chunks) if term.kind is OpKind.SUM else [term]

    def _is_computed(self, name: str, chunks: Sequence[RowChunk]) -> bool:
        latest = self._latest.get(name, {})
        return all(chunk in latest and (name, chunk) not in self._plan.targets for chunk in chunks)

    def _values(self, name: str, chunks: Sequence[RowChunk]) -> Tensor:
        return torch.cat([self._latest[name][chunk].value for chunk in chunks])

    def _chosen(self, node: Node, chunks: Sequence[RowChunk]) -> Tensor | None:
        """The experts that a node's rows took: the engine's where they are tapped."""
        name = next((name for name in node.inputs if self._plan.nodes[name].role is Role.CHOICE), None)
        if name is None:
            return None
        taps = self._plan.taps
        read = taps.read_all(name, [chunk for chunk in chunks if taps.has(name, chunk)])
        return torch.cat([(read.get(chunk) or self._latest[name][chunk]).value for chunk in chunks])

    def _project(self, probe: FaultProbe, node: Node, moves: Mapping[RowChunk, Tensor]) -> None:
        if node.role is Role.BLOCKS:
            if probe.fault and any((excess > 0).any() for excess in moves.values()):
                self.forms_shown.add(probe.fault)
            return
        projections: dict[Path, Projection] = {}
        by_band = []
        for chunk, move in moves.items():
            judged, move = self._judged[node.name, chunk], move[None] if node.state else move
            projection = projections.setdefault(self._path(chunk), Projection(node, self._terms_of(node)))
            projection.add(places(chunk, len(move)), judged.residual, move)
            if probe.fault:
                by_band.append(judged.band / _norms(judged.difference - move).nan_to_num(math.inf))
            else:
                by_band.append((judged.band + _norms(judged.difference)) / _norms(move))
        band_reach = float(torch.cat(by_band).nan_to_num(math.inf).min())
        if probe.fault is None:
            self._note_gain(probe.op, band_reach)
            for projection in projections.values():
                self._add_share(node.name, projection, probe.op)
            return
        found, measures = self.taps[node.name], []
        if not (probe.fault.rounds or (probe.fault.selects and node.name in self._may_tie)):
            measures = [own.known_fault(probe.fault, found.patterns[at].deviation) for at, own in projections.items()]
        found.measures += measures
        if band_reach < 1 or any(measure.reach < 1 for measure in measures):
            self.forms_shown.add(probe.fault)

    def _add_share(self, tap: str, projection: Projection, op: Node) -> None:
        measure = projection.share(op.op, self._allowance(op))
        self.taps[tap].measures.append(measure)
        self._note_gain(op, measure.reach)

    def _allowance(self, op: Node) -> Allowance:
        return NARROW if math.prod(op.shape) < pins.NARROW_BELOW else WHOLE

    def _note_gain(self, op: Node, reach: float) -> None:
        self.gains_shown[op.name] = min(CURVATURE * reach, self.gains_shown.get(op.name, math.inf))


def _index(runs: Sequence[slice], device: torch.device) -> slice | Tensor:
    """The rows of these runs. If they adjoin, it is a slice, which copies nothing."""
    if all(first.stop == second.start for first, second in itertools.pairwise(runs)):
        return slice(runs[0].start, runs[-1].stop)
    return upload(torch.cat([torch.arange(run.start, run.stop) for run in runs]), device)


def _mixes_experts(node: Node) -> bool:
    return node.kind is OpKind.EXPERTS and node.role is not Role.PER_EXPERT


def _norms(x: Tensor) -> Tensor:
    return x.flatten(1).norm(dim=1)
