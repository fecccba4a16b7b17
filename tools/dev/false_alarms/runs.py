"""Judging one seeded run of a right engine."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from tapgate.gates.compare import compare
from tapgate.gates.request import Request
from tapgate.gates.verdict import Clause
from tapgate.model.device import select_device
from tapgate.model.file import ModelFile, open_model
from tapgate.tools.dev.false_alarms.cases import SeededCase
from tapgate.tools.dev.false_alarms.engines import ENGINES, OURS, Setup, llama_cpp


@dataclass(frozen=True)
class AlarmJob:
    """All that a run depends on. It can be sent to another process."""

    engine: str
    seed: int
    rows: tuple[int, int]  # the least and the most in its prompt
    model: Path
    draft: Path | None = None
    checkpoint: Path | None = None  # to run in place of the model, which still gives the prompt its tokens
    setup: Setup = field(default_factory=Setup)


@dataclass(frozen=True)
class RunRecord:
    engine: str
    seed: int
    rows: int
    description: str
    alarms: list[str]
    inconclusive: str | None = None  # why the run proved too little to pass
    margins: dict[str, tuple[float, str]] = field(default_factory=dict)  # for each test: share of its limit, and tap


_opened = cache(open_model)


def run(job: AlarmJob) -> RunRecord:
    model = _opened(job.model, job.draft)
    case = SeededCase.drawn(model, job.seed, min_rows=job.rows[0], max_rows=job.rows[1])
    about = f"{job.model.name}, {len(case.prompt)} rows of {case.text}"
    if job.checkpoint:
        model = _opened(job.checkpoint)
    if job.engine == OURS:
        clauses = our_clauses(model, case, job.setup)
        alarms = [f"{clause.name}: {clause.failure.message}" for clause in clauses if clause.failure]
        return RunRecord(job.engine, job.seed, len(case.prompt), about, alarms)
    taps, how = ENGINES[job.engine](model, case, job.setup)
    result = compare(case.seen(taps, model.spec), model, device=job.setup.device, blind_spots=False)
    return RunRecord(
        job.engine,
        job.seed,
        len(case.prompt),
        ", ".join([about, case.level + " after the prompt" * case.bare_prompt, how]),
        [finding.message for finding in result.findings],
        result.error,
        {test: (worst["share"], worst["tap"]) for test, worst in result.data["margins"].items()},
    )


def our_clauses(model: ModelFile, case: SeededCase, setup: Setup) -> list[Clause]:
    """The `taps` gate's clauses, with llama.cpp's taps of this case as the reference set."""
    device = select_device(setup.device)
    from tapgate.gates.taps.gate import gate_set  # imports Triton, so only once the device is chosen

    reference, _ = llama_cpp(model, case, Setup("auto" if device.is_gpu else "cpu", setup.llama))
    return gate_set(Request(model, device), reference)
