"""Hold every tensor of a file to its checkpoint, a few rows at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from tapgate.gates.oracle.weights.dequant import dequantize
from tapgate.gates.request import Request
from tapgate.gates.verdict import Clause, Failure, GateResult
from tapgate.gates.weights.checkpoint import Checkpoint
from tapgate.gates.weights.config import header_matches_config
from tapgate.gates.weights.signatures import faulty_sources
from tapgate.gates.weights.sources import Source, source_of
from tapgate.gates.weights.tolerance import Miss, worst_miss
from tapgate.model.arch.qwen35 import split_name
from tapgate.model.errors import BadInput
from tapgate.model.file import ModelFile
from tapgate.model.files.gguf.tensors import some_of
from tapgate.model.files.gguf.types import FLOAT_TYPES

_ROWS_AT_ONCE = 1024
_PROGRESS_BYTES = 1 << 30


@dataclass(frozen=True)
class Finding:
    """A tensor's first miss of its band, or else its nearest."""

    name: str
    type: str
    expert: int | None
    miss: Miss

    @property
    def failed(self) -> bool:
        return self.miss.ratio > 1

    @property
    def place(self) -> str:
        miss = self.miss
        expert = "" if self.expert is None else f" expert {self.expert}"
        rows = f"row {miss.row}" if miss.rows == 1 else f"rows {miss.row} to {miss.row + miss.rows - 1}"
        return f"{self.name}{expert} {rows}" + ("" if miss.column is None else f" column {miss.column}")


class Comparison:
    """A file, a checkpoint, and the source of each tensor that the checkpoint can supply."""

    def __init__(self, model: ModelFile, checkpoint: Checkpoint, device: str) -> None:
        self.model, self.checkpoint, self.device = model, checkpoint, device
        self.sources: dict[str, Source] = {}
        self.misfits: dict[str, str] = {}
        self.claimed: set[str] = set()
        seen = set()
        for name, stored in model.tensors.items():
            source = source_of(name, stored.shape, model.spec, checkpoint)
            if (stored.name, source.names) in seen:  # an alias in both the file and the checkpoint
                continue
            seen.add((stored.name, source.names))
            self.claimed.update(source.names)
            if misfit := source.misfit(checkpoint):
                self.misfits[name] = misfit
            else:
                self.sources[name] = source

    def _pieces(self, name: str, source: Source) -> Iterator[Finding]:
        kind, raw = self.model.tensors[name].type, self.model.raw(name)
        for expert, matrix in enumerate(raw if raw.ndim == 3 else [np.atleast_2d(raw)]):
            for start in range(0, len(matrix), _ROWS_AT_ONCE):
                packed = torch.from_numpy(np.array(matrix[start : start + _ROWS_AT_ONCE])).to(self.device)
                expected = source.read(self.checkpoint, expert, start, start + len(packed), self.device)
                miss = worst_miss(dequantize(packed, kind), expected, kind, source.negative_exp)
                yield Finding(name, kind, expert if raw.ndim == 3 else None, miss._replace(row=start + miss.row))

    def judge(self, name: str, source: Source) -> Finding:
        findings = []
        for finding in self._pieces(name, source):
            if finding.failed:
                return finding
            findings.append(finding)
        return max(findings, key=lambda finding: finding.miss.ratio)

    def failure(self, failed: list[Finding]) -> Failure:
        """The first failing tensor, and the known faults that would have written it."""
        first, source = failed[0], self.sources[failed[0].name]
        matches = tuple(
            fault
            for fault, other in faulty_sources(source)
            if other.misfit(self.checkpoint) is None and not self.judge(first.name, other).failed
        )
        miss, others = first.miss, [finding.name for finding in failed[1:]]
        message = f"{first.place} ({first.type}): error {miss.error:.1e}, band {miss.band:.1e}, against {source.label}"
        message += f"; also failing: {some_of(others)}" if others else ""
        return Failure(message, tap=first.name, row=miss.row, error=miss.error, band=miss.band, matches=matches)


def _left_out(comparison: Comparison) -> list[str]:
    """The draft's tensors, if the file was converted without it on purpose."""
    model = comparison.model
    declared = model.metadata.get(f"{model.spec.architecture}.nextn_predict_layers")
    if model.spec.has_draft or declared:
        return []
    return [name for name in comparison.checkpoint.shapes if name.startswith("mtp.")]


def every_tensor_is_accounted_for(comparison: Comparison) -> Clause:
    shapes, misfits = comparison.checkpoint.shapes, comparison.misfits
    unused = sorted(shapes.keys() - comparison.claimed - set(_left_out(comparison)))
    failure = None
    if misfits:
        name, others = next(iter(misfits)), list(misfits)[1:]
        failure = Failure(f"{name}: {misfits[name]}" + (f"; likewise {some_of(others)}" if others else ""), tap=name)
    elif unused:
        why = comparison.model.no_draft_reason if unused[-1].startswith("mtp.") else None
        failure = Failure(f"the file has nothing for the checkpoint's {some_of(unused)}" + (f": {why}" if why else ""))
    used = len(shapes.keys() & comparison.claimed)
    detail = f"{len(comparison.sources)} tensors of the file, from {used} of the checkpoint"
    return Clause.judged("every_tensor_is_accounted_for", len(comparison.sources), detail, failure)


def _values_clause(name: str, kind: str, comparison: Comparison, findings: list[Finding]) -> Clause:
    if not findings:
        return Clause.not_run(name, f"there is no {kind} tensor to compare")
    failed = [finding for finding in findings if finding.failed]
    weights = sum(math.prod(comparison.model.tensors[finding.name].shape) for finding in findings)
    worst = max(findings, key=lambda finding: finding.miss.ratio)
    detail = f"{len(findings)} tensors, {weights:,} weights"
    if failed:
        detail += f"; {len(failed)} failed"
    elif worst.miss.ratio:
        detail += f"; nearest its band is {worst.name}, at {worst.miss.ratio:.2f}"
    return Clause.judged(name, len(findings), detail, comparison.failure(failed) if failed else None)


def _notices(comparison: Comparison) -> list[str]:
    notices = []
    if draft := _left_out(comparison):
        reason = comparison.model.no_draft_reason
        notices.append(f"the checkpoint's draft ({len(draft)} tensors) was not compared: {reason}")
    if vision := comparison.checkpoint.vision_tensors:
        notices.append(f"the checkpoint's {vision} vision tensors were not compared")
    return notices


def _heat(finding: Finding) -> dict[str, object]:
    (layer, role), miss = split_name(finding.name), finding.miss
    tap = role if layer is None else f"{role}-{layer}"
    return {"tap": tap, "ratio": miss.ratio, "error": miss.error, "band": miss.band, "step": None, "row": miss.row}


def run(request: Request) -> GateResult:
    if request.checkpoint is None:
        raise BadInput("the weights gate needs --checkpoint DIR")
    model = request.model
    comparison = Comparison(model, Checkpoint(request.checkpoint), request.device.name)
    findings, unreported = [], 0
    for name, source in comparison.sources.items():
        findings.append(comparison.judge(name, source))
        unreported += model.tensors[name].nbytes
        if unreported >= _PROGRESS_BYTES:
            request.progress(f"weights: {len(findings)} of {len(comparison.sources)} tensors")
            unreported = 0
    floats = [finding for finding in findings if finding.type in FLOAT_TYPES]
    quantized = [finding for finding in findings if finding.type not in FLOAT_TYPES]
    clauses = [
        header_matches_config(model.spec, comparison.checkpoint.config),
        every_tensor_is_accounted_for(comparison),
        _values_clause("float_tensors_are_exact", "float", comparison, floats),
        _values_clause("quantized_tensors_are_within_their_error", "quantized", comparison, quantized),
    ]
    heat = {"The file against its checkpoint": [_heat(finding) for finding in findings]}
    return GateResult("weights", clauses, _notices(comparison), {"heat": heat})
