"""The mutants gate: each fault must fail a real gate where it is expected to, while the clean engine passes."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import joblib
import torch
from joblib.externals.loky import ProcessPoolExecutor

from tapgate.gates.mutants.catalogue import MUTANTS
from tapgate.gates.mutants.models import AWKWARD, embedded, request_for
from tapgate.gates.mutants.mutant import GatePart, Mutant
from tapgate.gates.mutants.result import MutantResult, result_of
from tapgate.gates.request import Request
from tapgate.gates.verdict import Clause, GateResult
from tapgate.model.device import Device, select_device

MAX_PROCESSES = 12
PROCESS_GPU_BYTES = 5 << 30  # for a CUDA context, an engine and the oracle
IDLE_SECONDS = 30  # after which a process ends, so that none outlives a gate that was killed
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")

Job = tuple[int, bool]  # a mutant's index, and whether its fault is injected
Answer = Sequence[Clause] | str  # or what a run with a fault raised


def run(request: Request) -> GateResult:
    """The whole catalogue, on several cores: the interpreter and Triton's compiler each use only one."""
    processes = min(joblib.cpu_count(), MAX_PROCESSES)
    if request.device.is_gpu:
        processes = min(processes, torch.cuda.mem_get_info()[0] // PROCESS_GPU_BYTES)
    if processes < 2:
        return try_mutants(request, MUTANTS)
    pool = ProcessPoolExecutor(
        processes, initializer=select_device, initargs=(request.device.name,), env=ONE_THREAD, timeout=IDLE_SECONDS
    )
    warnings.filterwarnings("ignore", "A worker stopped")  # the pool replaces a process that has grown, and says so

    def answers(jobs: list[Job]) -> Iterable[Answer]:
        """Not `pool.map`, which cancels its jobs on an error. The pool then fails to kill its processes, and hangs."""
        futures = [pool.submit(_run_from_catalogue, request.device, request.awkward, job) for job in jobs]
        return (future.result() for future in futures)

    try:
        return _gather(request, MUTANTS, answers)
    finally:
        pool.shutdown(kill_workers=True)


def try_mutants(request: Request, mutants: Sequence[Mutant]) -> GateResult:
    """Any mutants, in this process."""
    return _gather(request, mutants, partial(map, partial(_run_job, request.device, request.awkward, mutants)))


def _gather(request: Request, mutants: Sequence[Mutant], run: Callable[[list[Job]], Iterable[Answer]]) -> GateResult:
    """Run each part of a gate clean once, and then with each of its faults."""
    results = {index: skipped for index, mutant in enumerate(mutants) if (skipped := _skipped(mutant, request))}
    runnable = [index for index in range(len(mutants)) if index not in results]
    parts: dict[tuple[GatePart, str], int] = {(mutants[i].trial, mutants[i].model): i for i in runnable}
    jobs = [(index, False) for index in parts.values()] + [(index, True) for index in runnable]
    clean = []
    for (index, injected), answer in zip(jobs, run(jobs), strict=True):
        mutant = mutants[index]
        if isinstance(answer, str):
            results[index] = MutantResult(mutant, "survived", answer)
        elif injected:
            results[index] = result_of(mutant, answer)
        else:
            clean.append(answer)
            continue
        request.progress(f"mutants: {index + 1} of {len(mutants)}, {mutant.name} {results[index].account}")
    ordered = [results[index] for index in sorted(results)]
    clauses = [clean_engine_passes(clean), *(result.clause() for result in ordered)]
    notices = [_counts(ordered)]
    if request.model.identity() != embedded().identity():
        notices.append("each mutant runs on the model that it names, never on the one given with -m")
    return GateResult("mutants", clauses, notices, {"mutants": [result.row() for result in ordered]})


def _skipped(mutant: Mutant, request: Request) -> MutantResult | None:
    if mutant.needs_card and not request.device.is_gpu:
        return MutantResult(mutant, "not_run", "the fault needs a GPU")
    if mutant.model == AWKWARD and not request.awkward:
        return MutantResult(mutant, "not_run", "the fault needs the awkward model, which `tapgate gate` supplies")
    return None


def _run_from_catalogue(device: Device, awkward: Path | None, job: Job) -> Answer:
    return _run_job(device, awkward, MUTANTS, job)


def _run_job(device: Device, awkward: Path | None, mutants: Sequence[Mutant], job: Job) -> Answer:
    mutant, injected = mutants[job[0]], job[1]
    subject = request_for(mutant.model, device, awkward)
    try:
        with mutant.plant() if injected else nullcontext():
            return list(mutant.trial(subject))
    except Exception as error:  # one fault that breaks the engine must not hide how the others fare
        if not injected:
            raise
        return f"raised {type(error).__name__} before any verdict: {error}"


def clean_engine_passes(parts: Sequence[Sequence[Clause]]) -> Clause:
    clauses = [clause for part in parts for clause in part]
    failure = next((clause.failure for clause in clauses if clause.failure), None)
    if failure:
        failure = replace(failure, message=f"with no fault injected: {failure.message}")
    passed = sum(clause.verdict == "pass" for clause in clauses)
    return Clause.judged("clean_engine_passes", passed, f"{passed} clauses in {len(parts)} parts of the gates", failure)


def _counts(results: Sequence[MutantResult]) -> str:
    def caught(edits_a_tap: bool) -> str:
        ran = [each.status for each in results if each.mutant.edits_a_tap == edits_a_tap and each.status != "not_run"]
        return f"{ran.count('caught')} of {len(ran)}"

    return f"caught {caught(False)} faults; apart from those, {caught(True)} edits of a tap show that it is judged"
