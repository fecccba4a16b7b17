"""Hold every tensor of a GGUF file to its source in a checkpoint."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from tapgate.gates.oracle.weights.checkpoint import read_rows
from tapgate.gates.verdict import Clause, Failure, Finding
from tapgate.gates.weights.blocks import Progress, RowBlock, place, row_blocks
from tapgate.gates.weights.sanity import layers_of
from tapgate.gates.weights.signatures import Conversion, faulty_conversions
from tapgate.gates.weights.tolerance import Miss, worst_miss
from tapgate.model.arch.architecture import split_name
from tapgate.model.file import ModelFile
from tapgate.model.files.hf.checkpoint import Checkpoint
from tapgate.model.files.hf.contents import DRAFT_PREFIX
from tapgate.model.files.hf.sources import Source, source_of
from tapgate.model.messages import some_of


@dataclass(frozen=True)
class TensorScore:
    """A tensor's first miss of its band, or else its nearest."""

    name: str
    type: str
    expert: int | None
    miss: Miss

    @property
    def failed(self) -> bool:
        return self.miss.ratio > 1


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

    def scores(self, show: Callable[[str], None]) -> list[TensorScore]:
        """Hold each tensor to what a right converter would write."""
        tensors = {name: self.model.tensors[name] for name in self.sources}
        progress = Progress(tensors.values(), show)
        return [
            self._score(name, Conversion(self.sources[name]), progress.count(row_blocks(tensor, self.device)))
            for name, tensor in tensors.items()
        ]

    def _score(self, name: str, conversion: Conversion, blocks: Iterable[RowBlock]) -> TensorScore:
        (source, spoil), kind, scores = conversion, self.model.tensors[name].type, []
        for block in blocks:
            expected = spoil(read_rows(self.checkpoint, source, block.rows, block.expert or 0, self.device))
            miss = worst_miss(block.values, expected, kind, source.negative_exp)
            scores.append(TensorScore(name, kind, block.expert, miss._replace(row=block.start + miss.row)))
            if scores[-1].failed:
                break
        return max(scores, key=lambda score: score.miss.ratio)

    def matches(self, name: str) -> tuple[str, ...]:
        """The known faults that would have written this tensor."""
        return tuple(
            fault
            for fault, conversion in faulty_conversions(name, self.sources[name])
            if conversion.source.misfit(self.checkpoint) is None
            and not self._score(name, conversion, row_blocks(self.model.tensors[name], self.device)).failed
        )

    def left_out(self) -> list[str]:
        """The draft's tensors, if the file was converted without it on purpose."""
        spec = self.model.spec
        if spec.has_draft or self.model.metadata.get(f"{spec.architecture}.nextn_predict_layers"):
            return []
        return [name for name in self.checkpoint.weights if name.startswith(DRAFT_PREFIX)]


def every_tensor_is_accounted_for(comparison: Comparison) -> Clause:
    name, saved, misfits = "every_tensor_is_accounted_for", comparison.checkpoint.weights.keys(), comparison.misfits
    findings = []
    if misfits:
        first, *others = misfits
        message = f"{first}: {misfits[first]}" + (f"; likewise {some_of(others)}" if others else "")
        findings.append(Finding(message, first, name, layers=layers_of(list(misfits))))
    if unused := sorted(saved - comparison.claimed - set(comparison.left_out())):
        why = comparison.model.no_draft_reason if unused[-1].startswith(DRAFT_PREFIX) else None
        message = f"the file has nothing for the checkpoint's {some_of(unused)}" + (f": {why}" if why else "")
        findings.append(Finding(message, None, name))
    failure = Failure(findings[0].message, tap=findings[0].tap) if findings else None
    detail = f"{len(comparison.sources)} tensors of the file, from {len(saved & comparison.claimed)} of the checkpoint"
    return Clause.judged(name, len(comparison.sources), detail, failure, findings)


def values_clause(name: str, kind: str, comparison: Comparison, scores: Sequence[TensorScore]) -> Clause:
    if not scores:
        return Clause.not_run(name, f"there is no {kind} tensor to compare")
    weights = sum(math.prod(comparison.model.tensors[score.name].shape) for score in scores)
    detail = f"{len(scores)} tensors, {weights:,} weights"
    failed = [score for score in scores if score.failed]
    if not failed:
        worst = max(scores, key=lambda score: score.miss.ratio)
        nearest = f"; nearest its band is {worst.name}, at {worst.miss.ratio:.2f}" if worst.miss.ratio else ""
        return Clause.judged(name, len(scores), detail + nearest)
    findings, miss = _findings(name, comparison, failed), failed[0].miss
    failure = Failure(findings[0].message, failed[0].name, row=miss.row, error=miss.error, band=miss.band)
    failure = replace(failure, matches=findings[0].matches)
    return Clause.judged(name, len(scores), f"{detail}; {len(failed)} failed", failure, findings)


def _findings(test: str, comparison: Comparison, failed: Sequence[TensorScore]) -> list[Finding]:
    """Tensors are one fault if they match the same known faults, or match none and have the same role."""
    faults: dict[tuple[tuple[str, ...], str], list[TensorScore]] = {}
    for score in failed:
        matches = comparison.matches(score.name)
        faults.setdefault((matches, "" if matches else split_name(score.name)[1]), []).append(score)
    findings = []
    for (matches, _), scores in faults.items():
        first, miss, names = scores[0], scores[0].miss, [score.name for score in scores]
        message = (
            f"{place(first.name, first.expert, miss.row, miss.rows, miss.column)} ({first.type}): "
            f"error {miss.error:.1e}, band {miss.band:.1e}, against {comparison.sources[first.name].label}"
        )
        message += f"; also failing: {some_of(names[1:])}" if names[1:] else ""
        findings.append(Finding(message, first.name, test, miss.error, layers_of(names), matches))
    return findings
