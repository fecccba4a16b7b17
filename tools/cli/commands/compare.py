"""`tapgate compare`."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tapgate.gates.report import Report
from tapgate.gates.report.provenance import provenance
from tapgate.refsets.source import ACCUMULATIONS, KV_PRECISIONS, PAIRINGS, STATE_PRECISIONS
from tapgate.refsets.steps import ACTIVATION_PRECISIONS
from tapgate.tools.cli import options
from tapgate.tools.cli.console import notice
from tapgate.tools.cli.engine_options import EngineFlags, engine_options, taps_to_judge
from tapgate.tools.cli.report_output import Output, report_options
from tapgate.tools.runner.lock import gpu_lock

if TYPE_CHECKING:
    from tapgate.model.file import ModelFile

PROGRESS_EVERY = 1.0  # seconds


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
@click.option(
    "--accumulation",
    type=click.Choice(ACCUMULATIONS),
    help="Of matmuls' and attention's sums.  [default: usual for --precision]",
)
@click.option(
    "--op-precision", multiple=True, metavar="PATTERN=TYPE", help="Of the ops whose taps match, such as 'ffn_*=f16'."
)
@click.option("--pairing", type=click.Choice(PAIRINGS), help="The draft's convention.  [default: zero-row]")
@options.conventions_option
@click.option(
    "--activation-quant",
    metavar="auto|none|fp8,...",
    help="How the engine quantizes the inputs of a checkpoint's FP8 and NVFP4 matmuls.  [default: auto]",
)
@click.option("--names", type=options.PATH, metavar="FILE", help="Name map, or the preset vllm or sglang.")
@click.option("--batch-invariant", is_flag=True, help="Rows with the same history must have the same bits.")
@click.option("--waive", multiple=True, metavar="PATTERN", help="Report this tap or known fault, but do not fail.")
@click.option("--allow-unjudged", is_flag=True, help="Pass a run that is inconclusive.")
@click.option(
    "--blind-spots/--no-blind-spots",
    default=True,
    help="After a pass, say what it proved and what it could not have shown.",
)
@options.device_option
@options.wait_option
@report_options
def command(
    taps: Path | None,
    model: "ModelFile",
    flags: EngineFlags,
    refset: Path | None,
    device: str,
    wait: int,
    output: Output,
    **declared: Any,
) -> None:
    """Gate another engine's taps.

    TAPS is a tap set, a dump of vLLM or SGLang, a safetensors, .npz or .pt file, or a folder of .npy files. Each tap is
    checked against its own inputs, and with --refset also against llama.cpp's. A flag outranks what the taps declare.

    With --llama or --engine in place of TAPS, that engine is run and recorded first.
    """
    from tapgate.gates.compare import Inconclusive, compare, oracle_device

    chosen = oracle_device(device, notice)
    with gpu_lock(chosen, wait, notice), taps_to_judge(taps, flags, model, device) as taps:
        try:
            result = compare(taps, model, refset=refset, device=chosen.name, progress=_progress(), **declared)
        except Inconclusive as nothing_judged:
            result = nothing_judged.result
    made_of = provenance(model, refset) | {"taps": taps.resolve().name}
    sys.exit(output.finish(Report(chosen, [result], made_of)))


def _progress() -> Callable[[str], None]:
    """Prints a line now and then, so that a short run stays quiet."""
    last = time.monotonic()

    def show(line: str) -> None:
        nonlocal last
        if time.monotonic() - last >= PROGRESS_EVERY:
            notice(line)
            last = time.monotonic()

    return show
