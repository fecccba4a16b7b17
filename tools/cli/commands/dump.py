"""`tapgate dump`."""

import os
from dataclasses import asdict, replace
from pathlib import Path

import click

from tapgate.model.errors import BadInput
from tapgate.model.file import ModelFile
from tapgate.model.text.prompts import check_prompt, check_tokens
from tapgate.refsets.foreign.open import open_taps
from tapgate.refsets.source import PAIRINGS
from tapgate.refsets.store.installer import installing
from tapgate.tools.cli.commands.verify import show_set
from tapgate.tools.cli.console import notice, print_json
from tapgate.tools.cli.options import PATH, ctx_option, device_option, json_option, model_options
from tapgate.tools.cli.prompt import prompt_options, read_prompt
from tapgate.tools.dump.dumper import describe, dump
from tapgate.tools.dump.library import load_library
from tapgate.tools.dump.runtime import choose_settings
from tapgate.tools.dump.script import Greedy, Script
from tapgate.tools.dump.selection import parse_indices

PROMPT = '''def read_lines(path, encoding="utf-8"):
    """Return the lines of a file, without their endings."""
    with open(path, encoding=encoding) as file:
        for line in'''
PROMPT_TOKENS = 32  # a row of 35B-A3B's taps takes about 15 MB


@click.command("dump")
@model_options
@click.option("--dest", metavar="DIR", help="Where the set goes.  [required]")
@click.option("--replace", "replacing", is_flag=True, help="Replace the set that is there.")
@prompt_options
@click.option("-ub", "--chunk", type=click.IntRange(min=1), help="Rows in a prompt chunk.  [default: half, up to 512]")
@click.option("--like", type=PATH, metavar="TAPS", help="Take the same steps as these taps, in place of a prompt.")
@click.option("--names", type=PATH, metavar="FILE", help="The name map of --like's taps.")
@click.option("--pairing", type=click.Choice(PAIRINGS), help="The draft's convention in --like's taps.")
@click.option("--layers", metavar="LIST", help="Tap only these layers, such as 0,3-5,last. The draft is the last.")
@click.option("--steps", metavar="LIST", help="Tap only these steps, such as 0,last11.")
@click.option("--list-steps", is_flag=True, help="Print the steps with their numbers, and dump nothing.")
@ctx_option
@device_option
@click.option("-ngl", "--n-gpu-layers", type=click.IntRange(-1, 9999), help="Layers on the GPU.  [default: all]")
@click.option("-ncmoe", "--n-cpu-moe", type=click.IntRange(min=0), default=0, help="Layers with experts on the host.")
@click.option("-fa", "--flash-attn", type=click.Choice(["on", "off"]), default="off", show_default=True)
@click.option("-t", "--threads", type=click.IntRange(1, 512), help="CPU threads.  [default: the cores, up to 16]")
@json_option
def command(
    model: ModelFile,
    dest: str | None,
    replacing: bool,
    texts: tuple[str, ...],
    files: tuple[str, ...],
    token_lists: tuple[str, ...],
    chunk: int | None,
    like: Path | None,
    names: Path | None,
    pairing: str | None,
    layers: str | None,
    steps: str | None,
    list_steps: bool,
    ctx: int | None,
    device: str,
    n_gpu_layers: int | None,
    n_cpu_moe: int,
    flash_attn: str,
    threads: int | None,
    as_json: bool,
) -> None:
    """Dump llama.cpp's taps and install them as a reference set."""
    spec = model.spec
    if like is not None:
        if texts or files or token_lists or chunk:
            raise BadInput("--like takes its steps from the taps: leave out -p, -f, --tokens and --chunk")
        script = _like(model, like, names, pairing)
    elif names or pairing == "shifted":
        raise BadInput("--names and --pairing shifted describe the taps given with --like")
    else:
        prompt = read_prompt(model, texts, files, token_lists, default=PROMPT)
        if not (texts or files or token_lists):
            prompt = prompt[:PROMPT_TOKENS]
        check_prompt(prompt, spec.vocab, ctx or spec.context)
        script = Greedy(prompt, spec.has_draft, chunk)
    if (end := max(step.start + step.rows for step in script.steps)) > (ctx or spec.context):
        raise BadInput(f"the steps take {end} positions, and the context has {ctx or spec.context}")
    if steps is not None:
        tapped = set(parse_indices(steps, len(script.steps), "step"))
        script.steps = [replace(step, tapped=index in tapped) for index, step in enumerate(script.steps)]
    chosen = None if layers is None else parse_indices(layers, spec.layers + spec.has_draft, "layer")
    if list_steps:
        return _list(script, as_json)
    if not dest:
        raise BadInput("no destination: give --dest DIR")
    if like is not None and like.resolve().is_relative_to(os.path.realpath(dest)):
        raise BadInput(f"{dest} holds the taps given with --like, and they would be lost: give another --dest")

    with installing(dest, replacing, notice) as staging:
        settings = choose_settings(device, n_gpu_layers, n_cpu_moe, flash_attn == "on", threads)
        cards = ", ".join(card.description for card in settings.cards)
        notice(f"llama.cpp ({load_library().build}) on {cards or 'the CPU'}")
        if not cards and (n_gpu_layers or n_cpu_moe):
            notice("-ngl and --n-cpu-moe have no effect without a GPU; LLAMA_CPP_LIB_PATH selects a CUDA build")
        if not spec.has_draft:
            notice(f"the draft is not dumped: {model.no_draft_reason}")
        manifest = dump(model, script, staging, settings, chosen, notice)
        notice("verifying and installing")
    show_set(Path(dest), manifest, "installed", as_json)


def _like(model: ModelFile, path: Path, names: Path | None, pairing: str | None) -> Script:
    taps = open_taps(path, model.spec, names, model.identity(), pairing)
    for step in taps.steps:
        check_tokens(step.tokens, model.spec.vocab)
        if step.graph == "draft" and not model.spec.has_draft:
            raise BadInput(f"{path} has draft steps, and this model has no draft: {model.no_draft_reason}")
    return Script([replace(step, precision=None) for step in taps.steps], taps.info.pairing or "zero-row")


def _list(script: Script, as_json: bool) -> None:
    if as_json:
        fields = ("graph", "slot", "keep", "chained", "tapped")
        listed = [{"start": s.start, "rows": s.rows, **{key: asdict(s)[key] for key in fields}} for s in script.steps]
        return print_json({"steps": listed})
    for index, step in enumerate(script.steps):
        click.echo(f"{index:4}  {describe(step)}{'' if step.tapped else ' (not tapped)'}")
