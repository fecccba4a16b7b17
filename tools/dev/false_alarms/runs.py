"""Judging one seeded run of a right engine."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from tapgate.gates.compare import compare
from tapgate.gates.request import Request
from tapgate.model.device import select_device
from tapgate.model.file import ModelFile, open_model
from tapgate.tools.dev.false_alarms.cases import Case
from tapgate.tools.dev.false_alarms.engines import ENGINES, OURS, Setup, llama_cpp


@dataclass(frozen=True)
class Job:
    """All that a run depends on. It can be sent to another process."""

    engine: str
    seed: int
    max_rows: int
    model: Path
    draft: Path | None = None
    setup: Setup = field(default_factory=Setup)


@dataclass(frozen=True)
class RunRecord:
    engine: str
    seed: int
    rows: int
    description: str
    alarms: list[str]
    inconclusive: bool = False
    margins: dict[str, tuple[float, str]] = field(default_factory=dict)  # for each test: share of its limit, and tap


_opened = cache(open_model)


def run(job: Job) -> RunRecord:
    model = _opened(job.model, job.draft)
    case = Case.drawn(model, job.seed, job.max_rows)
    about = f"{job.model.name}, {len(case.prompt)} rows of {case.text}"
    if job.engine == OURS:
        return RunRecord(job.engine, job.seed, len(case.prompt), about, _our_alarms(model, case, job.setup))
    taps, how = ENGINES[job.engine](model, case, job.setup)
    result = compare(case.seen(taps, model.spec), model, device="cpu", blind_spots=False)
    return RunRecord(
        job.engine,
        job.seed,
        len(case.prompt),
        ", ".join([about, case.level + " after the prompt" * case.bare_prompt, how]),
        [finding.message for finding in result.findings],
        bool(result.error),
        {test: (worst["share"], worst["tap"]) for test, worst in result.data["margins"].items()},
    )


def _our_alarms(model: ModelFile, case: Case, setup: Setup) -> list[str]:
    device = select_device(setup.device)
    from tapgate.gates.taps.gate import gate_sets  # imports Triton, so only once the device is chosen

    reference, _ = llama_cpp(model, case, Setup("auto" if device.is_gpu else "cpu", setup.llama))
    (clauses,) = gate_sets(Request(model, device), [reference])
    return [f"{clause.name}: {clause.failure.message}" for clause in clauses if clause.failure]
