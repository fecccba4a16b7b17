"""`tapgate compare`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tapgate.gates.report import Report
from tapgate.gates.report.provenance import provenance
from tapgate.model.device import Device, find_device
from tapgate.refsets.source import KV_PRECISIONS, PAIRINGS, STATE_PRECISIONS
from tapgate.refsets.steps import ACTIVATION_PRECISIONS
from tapgate.tools.cli import options
from tapgate.tools.cli.console import notice
from tapgate.tools.cli.engine_options import EngineFlags, engine_options, taps_to_judge
from tapgate.tools.cli.report_output import Output, report_options
from tapgate.tools.runner.lock import gpu_lock

if TYPE_CHECKING:
    from tapgate.model.file import ModelFile

GPU_WAIT = 600  # seconds
QUIET_BELOW = 100_000_000  # bytes of weights: a smaller model is done before progress would be of use


@click.command("compare")
@click.argument("taps", type=options.PATH, required=False)
@options.model_options
@engine_options
@options.refset_option
@click.option(
    "--precision", type=click.Choice(ACTIVATION_PRECISIONS), help="Of activations. Needed unless the taps declare it."
)
@click.option(
    "--state-precision", "state", type=click.Choice(STATE_PRECISIONS), help="Of the recurrent state.  [default: f32]"
)
@click.option(
    "--kv-precision",
    "kv",
    type=click.Choice(KV_PRECISIONS),
    help="Of the KV cache.  [default: f16, or bf16 with bf16 activations]",
)
@click.option("--pairing", type=click.Choice(PAIRINGS), help="The draft's convention.  [default: zero-row]")
@click.option(
    "--activation-quant",
    metavar="auto|none|fp8,...",
    help="How the engine quantizes the inputs of a checkpoint's FP8 and NVFP4 matmuls.  [default: auto]",
)
@click.option("--names", type=options.PATH, metavar="FILE", help="Name map: other tap names and head orders.")
@click.option(
    "--blind-spots/--no-blind-spots",
    default=True,
    help="After a pass, list the known faults that could not have shown.",
)
@options.device_option
@report_options
def command(
    taps: Path | None,
    model: "ModelFile",
    flags: EngineFlags,
    refset: Path | None,
    device: str,
    output: Output,
    **declared: Any,
) -> None:
    """Gate another engine's taps.

    TAPS is a tap set, a safetensors or .npz file, or a folder of .npy files. Each tap is checked against its own
    inputs, and with --refset also against llama.cpp's. A flag outranks what the taps declare.

    With --llama or --engine in place of TAPS, that engine is run and recorded first.
    """
    from tapgate.gates.compare import compare

    chosen = find_device(device)
    large = sum(stored.nbytes for stored in model.tensors.values()) >= QUIET_BELOW
    with gpu_lock(chosen, GPU_WAIT, notice), taps_to_judge(taps, flags, model, device) as taps:
        result = compare(taps, model, refset=refset, device=chosen.name, progress=notice if large else None, **declared)
    made_of = provenance(model, refset) | {"taps": taps.resolve().name}
    sys.exit(output.finish(Report(chosen if chosen.is_gpu else Device("cpu", "CPU"), [result], made_of)))
