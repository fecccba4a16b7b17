"""`tapgate gate`."""

import functools
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tapgate.gates.registry import DEFAULT_GATES, GATES, run_gate
from tapgate.gates.report import Report
from tapgate.gates.report.provenance import provenance
from tapgate.gates.server.target import ServerTarget
from tapgate.gates.verdict import Clause, Failure, GateResult
from tapgate.model.device import Device, find_device, select_device
from tapgate.model.engine.runnable import require_runnable
from tapgate.model.errors import BadInput, TapgateError
from tapgate.tools.cli import options
from tapgate.tools.cli.console import notice
from tapgate.tools.cli.report_output import Output, report_options
from tapgate.tools.cli.server_options import server_options
from tapgate.tools.evidence.record import RecordWriter
from tapgate.tools.runner.lock import gpu_lock
from tapgate.tools.runner.precompile import precompile
from tapgate.tools.runner.process_pool import in_parallel, is_small
from tapgate.tools.runner.watchdog import time_limit

if TYPE_CHECKING:
    from tapgate.gates.request import Request
    from tapgate.model.file import ModelFile

GPU_TIME_LIMIT = 1800
HOST_THREADS = 2


def _embedded_set(model: "ModelFile") -> Path | None:
    """The embedded set, if this is the model that it was made from."""
    from tapgate.model.file import open_model
    from tapgate.refsets.defaults import MODEL, REFSET

    return REFSET if model.identity() == open_model(MODEL).identity() else None


@contextmanager
def _awkward_model(device: Device) -> Iterator[Path]:
    """The default run's second model, generated for this run."""
    from tapgate.gates.awkward import sizes
    from tapgate.tools.fixture import tiny_model

    with tempfile.TemporaryDirectory(prefix="tapgate-") as folder:
        yield Path(tiny_model(Path(folder) / "awkward.gguf", realistic=True, **sizes(device)).path)


def _limit_host_threads() -> None:
    """Beside a GPU, the host's tensors are small. On a busy host, each op on them would wait for its slowest thread."""
    import torch

    torch.set_num_threads(min(torch.get_num_threads(), HOST_THREADS))


def _may_run_in_parallel(request: "Request", limit: int) -> bool:
    """The interpreter uses one core, so there the gates run in parallel, unless time or memory is tight."""
    return is_small(request.model) and not request.device.is_gpu and not limit and request.host_memory is None


def _sendable_job(request: "Request") -> Callable[[str], GateResult]:
    """A job for another process. That process opens the model again, because a mapped file cannot be pickled."""
    from tapgate.gates.request import Request
    from tapgate.model.file import open_model

    paths = request.model.path, request.model.draft_path
    settings = {key: value for key, value in vars(request).items() if key != "model"}
    return lambda name: run_gate(name, Request(open_model(*paths), **settings))


def _run(names: list[str], request: "Request", limit: int, report: Report, output: Output, end: Callable) -> None:
    """Add each gate's result to the report. If one hangs or is refused, `end` still writes what was found."""
    from tapgate.model.memory.available import memory_cap

    def give_up(name: str, where: str) -> None:
        failure = Failure(f"{name} was stopped at its time limit of {limit} s (--time-limit), in {where}")
        report.results.append(GateResult(name, [Clause.judged("ends_within_time_limit", 1, "stopped", failure)]))
        end()

    def run(name: str) -> GateResult:
        with time_limit(limit, functools.partial(give_up, name)), memory_cap(request.gpu_memory, request.device):
            return run_gate(name, request)

    if len(names) > 1 and _may_run_in_parallel(request, limit):
        results = in_parallel(_sendable_job(request), names)
    else:
        results = (run(name) for name in names)
    with closing(results):
        for name in names:
            try:
                result = next(results)
            except TapgateError as error:
                if report.results:
                    failure = Failure(f"{name} could not run: {error}")
                    report.results.append(GateResult(name, [Clause.judged("runs_to_its_end", 1, "refused", failure)]))
                    report.refusal = error
                    end()
                raise
            report.results.append(result)
            output.show(result)


@click.command("gate")
@click.argument("gates", nargs=-1, type=click.Choice(GATES), metavar="[GATE]...")
@options.model_options
@options.refset_option
@click.option("--checkpoint", type=options.PATH, metavar="DIR", help="Hugging Face checkpoint, for `weights`.")
@options.device_option
@click.option(
    "--require-gpu", "--demand-card", is_flag=True, help="Exit 69 without a GPU, rather than use the interpreter."
)
@options.ctx_option
@options.parallel_option
@options.mtp_option
@options.placement_options
@click.option("--seed", type=click.IntRange(0, 2**31 - 1), metavar="N", help="Seed of the gates' own inputs.")
@options.wait_option
@click.option(
    "--time-limit",
    "limit",
    type=options.SECONDS,
    metavar="S",
    help=f"Stop and fail a gate that takes longer; 0 is never.  [default: {GPU_TIME_LIMIT} on a GPU, else 0]",
)
@click.option("--evidence", type=options.PATH, metavar="DIR", help="Write a record for `tapgate evidence check`.")
@server_options
@report_options
def command(
    gates: tuple[str, ...],
    model: "ModelFile",
    refset: Path | None,
    device: str,
    require_gpu: bool,
    wait: int,
    limit: int | None,
    evidence: Path | None,
    server: ServerTarget | None,
    output: Output,
    **flags: Any,
) -> None:
    """Run gates on the Triton engine, a model file or a server.

    GATE is taps, schedule, sampling or placement (these four by default), mutants, gpu-tests, weights or server.
    With no GPU, the kernels run in Triton's interpreter.
    """
    from tapgate.gates.request import Request

    names = list(dict.fromkeys(gates or DEFAULT_GATES))
    flags = {flag: value for flag, value in flags.items() if value is not None and value is not False}
    if "checkpoint" in flags and "weights" not in names:
        raise BadInput("--checkpoint DIR goes with the weights gate: tapgate gate weights --checkpoint DIR")
    if engine_gates := [name for name in names if name not in ("weights", "server")]:
        require_runnable(model, f"tapgate's engine, which `gate {engine_gates[0]}` runs,")
    require_gpu |= names == ["gpu-tests"]
    if require_gpu and device == "cpu":
        raise BadInput("this run requires a GPU: leave out --device cpu, or use `tapgate gate`")
    wanted = "cuda" if require_gpu and device == "auto" else device
    chosen = select_device(wanted) if engine_gates else find_device(wanted)
    if chosen.notice:
        notice(chosen.notice)
    record = RecordWriter(evidence) if evidence else None
    embedded = _embedded_set(model)
    request = Request(model, chosen, refset or embedded, progress=notice, server=server, **flags)
    report = Report(chosen, [], provenance(model, request.refset if "taps" in names else refset))

    def end() -> int:
        if record:
            notice(f"evidence: {record.write(report, flags, embedded=bool(embedded and not refset))}")
        return output.finish(report)

    if limit is None:
        limit = GPU_TIME_LIMIT if chosen.is_gpu else 0
    notice(f"gating {Path(model.path).name} on {chosen.description}")
    with_awkward = "mutants" in names or (embedded and ("taps" in names or "schedule" in names))
    with gpu_lock(chosen, wait, notice), _awkward_model(chosen) if with_awkward else nullcontext() as awkward:
        request = replace(request, awkward=awkward)
        if engine_gates and chosen.is_gpu:
            _limit_host_threads()
        if engine_gates:
            precompile(request)
        _run(names, request, limit, report, output, end)
    sys.exit(end())
