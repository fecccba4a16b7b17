"""`tapgate gate`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tapgate.gates.registry import DEFAULT_GATES, GATES, run_gate
from tapgate.gates.report import Report
from tapgate.gates.report.provenance import provenance
from tapgate.model.device import select_device
from tapgate.model.errors import BadInput
from tapgate.tools import options
from tapgate.tools.console import notice
from tapgate.tools.output import Output, report_options

if TYPE_CHECKING:
    from tapgate.model.file import ModelFile


def _default_refset(model: "ModelFile") -> Path | None:
    """The embedded set, if this is the model that it was made from."""
    from tapgate.model.file import open_model
    from tapgate.refsets.defaults import MODEL, REFSET

    return REFSET if model.identity() == open_model(MODEL).identity() else None


@click.command("gate")
@click.argument("gates", nargs=-1, type=click.Choice(GATES), metavar="[GATE]...")
@options.model_options
@options.refset_option
@click.option("--checkpoint", type=options.PATH, metavar="DIR", help="Hugging Face checkpoint, for `weights`.")
@options.device_option
@click.option("--demand-card", is_flag=True, help="Exit 69 without a card, rather than use the interpreter.")
@options.ctx_option
@options.parallel_option
@options.mtp_option
@options.placement_options
@click.option("--seed", type=click.IntRange(0, 2**31 - 1), default=0, help="Seed of the gates' own inputs.")
@report_options
def command(
    gates: tuple[str, ...],
    model: "ModelFile",
    refset: Path | None,
    device: str,
    demand_card: bool,
    output: Output,
    **flags: Any,
) -> None:
    """Run gates on the Triton engine.

    GATE is taps, schedule, sampling or placement (these four by default), mutants or weights.
    On the CPU the same kernels run in Triton's interpreter.
    """
    from tapgate.gates.request import Request

    names = list(dict.fromkeys(gates or DEFAULT_GATES))
    if ("weights" in names) != (flags["checkpoint"] is not None):
        raise BadInput("the weights gate and --checkpoint DIR go together: tapgate gate weights --checkpoint DIR")
    if demand_card and device == "cpu":
        raise BadInput("this run demands a card: leave out --device cpu, or use `tapgate gate`")
    chosen = select_device("cuda" if demand_card and device == "auto" else device)
    request = Request(model, chosen, refset or _default_refset(model), progress=notice, **flags)
    report = Report(chosen, [], provenance(model, request.refset))
    notice(f"gating {Path(model.path).name} on {chosen.description}")
    for name in names:
        report.results.append(run_gate(name, request))
        output.show(report.results[-1])
    sys.exit(output.finish(report))
