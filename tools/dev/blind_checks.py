"""What one edited engine is put through: the real gates a part at a time, and then a run that they do not make."""

import functools
import re
import traceback
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from tapgate.gates import instrumented
from tapgate.gates.judge import Judge
from tapgate.gates.mutants import gate_parts
from tapgate.gates.mutants.kernel_edit import with_source
from tapgate.gates.mutants.models import AWKWARD, request_for
from tapgate.gates.registry import run_gate
from tapgate.gates.request import Request
from tapgate.gates.sampling.gate import HOT, NO_TOP_K
from tapgate.gates.taps import bitwise, clauses, suite
from tapgate.gates.taps.replay import replay_stepwise
from tapgate.gates.verdict import Clause
from tapgate.model.device import Device
from tapgate.model.engine.config import EngineConfig
from tapgate.model.file import open_model
from tapgate.model.generate.sampling_params import MODEL_CARD
from tapgate.model.generate.speculative import NotFinite
from tapgate.model.memory.available import OutOfMemory
from tapgate.model.memory.placement import UnderFloor
from tapgate.refsets.source import TapSource
from tapgate.tools.dev.kernel_edits import Edit

Part = tuple[str, str]  # a model, and a scenario's clause or a key of `WHOLE_PARTS`


def _bitwise(request: Request) -> Iterator[Clause]:
    with closing(suite.load(request, suite.scenarios_for(request, suite.reference_of(request)).values())) as engine:
        yield from bitwise.clauses(engine, request.seed)


WHOLE_PARTS: dict[str, Callable[[Request], Iterable[Clause]]] = {
    "bitwise": _bitwise,
    "filters": gate_parts.sampler_filters,
    "texts": gate_parts.sampled_texts,
    "distribution": gate_parts.sampler_distribution,
    "schedule": lambda request: run_gate("schedule", request).clauses,
}
# The quickest come first. The set's own two clauses and the decode bound are left out, and so is the placement gate.
TAPS_PARTS = [
    (model, part) for part in (suite.EXACT, "bitwise", suite.BOUNDARIES, suite.LONG) for model in ("embedded", AWKWARD)
]
SAMPLING_PARTS = [("embedded", part) for part in ("filters", "texts", "distribution")]
SCHEDULE_PARTS = [(model, "schedule") for model in ("embedded", AWKWARD)]
PARTS = [*TAPS_PARTS, *SAMPLING_PARTS, *SCHEDULE_PARTS]
OUT_OF_MEMORY = (MemoryError, OutOfMemory, UnderFloor)  # torch and CUDA say it in a RuntimeError


@dataclass(frozen=True)
class Models:
    device: Device
    awkward: Path
    witness: Path  # a model that no gate runs


@dataclass
class PartResult:
    failure: str | None = None
    checksums: list[int] = field(default_factory=list)  # of the taps, as they grow


@dataclass(frozen=True)
class CleanResults:
    parts: dict[Part, PartResult]
    witness: list[list[float]]


def parts_for(edit: Edit) -> list[Part]:
    """The taps gate never samples, and the sampling gate takes the logits as they come."""
    return [*SAMPLING_PARTS, *SCHEDULE_PARTS] if "/sampling/" in edit.where else TAPS_PARTS


def try_edit(models: Models, clean: CleanResults, edit: Edit) -> tuple[str, str]:
    """A status, and what showed it. After "crashed" this process's CUDA context may be lost."""
    try:
        with with_source(edit.function, edit.source):
            return _try(models, clean, parts_for(edit))
    except Exception as error:
        return _status_of(error)


def _status_of(error: Exception) -> tuple[str, str]:
    """No kernel allocates, so a want of memory is the machine's fault and never the edit's."""
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    lines = str(error).strip().splitlines() or [""]
    detail = f"{type(error).__name__}: {lines[0]}"
    if isinstance(error, OUT_OF_MEMORY) or re.search("out of memory|allocate memory|ALLOC_FAILED", lines[0]):
        return "out of memory", detail
    if type(error).__module__.startswith("triton") or any("triton/compiler" in file for file in files):
        return "invalid", lines[-1]
    return "crashed", detail


def _try(models: Models, clean: CleanResults, parts: Sequence[Part]) -> tuple[str, str]:
    """The schedule gate is slow and seldom the first to fail, so it may wait until the edit is known to matter."""
    changed = []
    for part in parts:
        result = run_part(models, part, clean.parts[part].checksums)
        if result.failure:
            return "caught", f"{part[0]}: {result.failure}"
        if result.checksums != clean.parts[part].checksums:
            changed = ["taps change, within their bands"]
    try:
        if change := _change(clean.witness, witness(models)):
            changed.append(f"on the third model, {change}")
    except (NotFinite, RuntimeError) as error:  # no gate saw this, so it is no catch
        changed.append(f"on the third model, {str(error).splitlines()[0]}")
        if isinstance(error, RuntimeError):  # the CUDA context is lost, so a gate would fail for no fault of its own
            return "survived", "; ".join(changed)
    if not changed:
        return "unchanged", ""
    for part in SCHEDULE_PARTS:
        if part in clean.parts.keys() - parts and (failure := run_part(models, part).failure):
            return "caught", f"{part[0]}: {failure}"
    return "survived", "; ".join(changed)


@functools.cache
def _request(models: Models, model: str) -> Request:
    return request_for(model, models.device, models.awkward)


@functools.cache
def _cpu_judge(models: Models, model: str) -> Judge:
    """Processes share the GPU by time slices, so a short scenario's many small ops are quicker on a CPU."""
    return Judge(_request(models, model).model)


def run_part(models: Models, part: Part, known: list[int] | None = None) -> PartResult:
    """Taps whose checksums are `known` have the clean engine's bits, which passed, so the oracle is spared them.

    A row outside its band fails the gate whatever follows, so a scenario ends at the first step that differs if that
    step has one.
    """
    model, name = part
    request, result = _request(models, model), PartResult()
    if part == (AWKWARD, "schedule") and not models.device.is_gpu:  # as in the gate
        return result
    if name in WHOLE_PARTS:
        return PartResult(_first_failure(WHOLE_PARTS[name](request)))
    planned = suite.scenarios_for(request, suite.reference_of(request))
    if name not in planned:
        return result
    judge = _cpu_judge(models, model) if name == suite.EXACT else suite.judge_for(request)
    differs, done = False, 0
    with closing(suite.load(request, planned.values())) as engine:
        for taps in replay_stepwise(engine, planned[name]):
            result.checksums.append(_checksum(taps, done))
            done, run = len(taps.steps), clauses.engine_run(engine.spec, taps)
            if known and not differs and (differs := result.checksums != known[: len(result.checksums)]):
                outside = (f"{tap} step {score.step}" for tap, score in judge.scores(run).items() if score.ratio > 1)
                if where := next(outside, None):
                    return PartResult(f"{name}: {where} is outside its band")
    if result.checksums != known:
        result.failure = _first_failure([clauses.every_tap_fits(name, *judge.judge(run))])
    return result


def _first_failure(found: Iterable[Clause]) -> str | None:
    return next((f"{clause.name}: {clause.failure.message}" for clause in found if clause.failure), None)


def _checksum(taps: TapSource, first_step: int) -> int:
    checksum = 0
    for step in range(first_step, len(taps.steps)):
        for name in sorted(taps.names(step)):
            checksum = zlib.crc32(taps.read(step, name).contiguous().numpy().data, checksum)
    return checksum


def witness(models: Models) -> list[list[float]]:
    """Three drafted texts that fill their context: each pass's tokens, and each draw with some of its scores."""
    request, ctx = Request(open_model(models.witness), models.device), 300 if models.device.is_gpu else 8
    prompt = instrumented.corpus(request.model, ctx)
    rows: list[list[float]] = []
    with instrumented.load(request, EngineConfig(ctx=ctx, slots=3, depth=3)) as decoder:
        for slot, sampling in enumerate((MODEL_CARD, HOT, NO_TOP_K)):
            decoder.start(slot, prompt[slot : ctx - ctx // 10 - 4], sampling)
        while live := [slot for slot in range(3) if not decoder.is_free(slot)]:
            for _, tokens, proposals in decoder.step({slot: decoder.kind_for(slot, 3) for slot in live}):
                rows += [[token, len(tokens)] for token in (*tokens, *proposals)]
            for drawn in (*decoder.proposed, decoder.verified):
                rows += torch.column_stack([drawn.picked, drawn.kept, _spread(drawn.scores)]).tolist()
    return rows


def _spread(scores: Tensor) -> Tensor:
    return scores[:, :: max(scores.shape[1] // 64, 1)]


def _change(clean: list[list[float]], edited: list[list[float]]) -> str | None:
    """Texts part once a draw differs, so scores are compared only up to there."""
    worst = 0.0
    for before, after in zip(clean, edited, strict=False):
        scores, other = torch.tensor(before[2:]), torch.tensor(after[2:])
        if not torch.equal(scores, other):
            worst = max(worst, float(((scores - other).norm() / scores.norm()).nan_to_num(torch.inf)))
        if before[:2] != after[:2] and not worst:
            return "a draw changes"
        if before[:2] != after[:2]:
            break
    return f"logits change by {worst:.1e}" if worst else None
