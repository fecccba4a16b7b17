"""`tapgate dump`."""

import os
from dataclasses import asdict, replace
from pathlib import Path

import click

from tapgate.model.errors import BadInput
from tapgate.model.file import ModelFile
from tapgate.model.text.prompts import check_tokens
from tapgate.refsets.foreign.open import open_taps
from tapgate.refsets.source import PAIRINGS
from tapgate.refsets.store.installer import installing
from tapgate.tools.cli.commands.verify import show_set
from tapgate.tools.cli.console import notice, print_json
from tapgate.tools.cli.engine_options import EngineFlags, engine_options, say_what_is_left_out
from tapgate.tools.cli.options import PATH, ctx_option, device_option, json_option, model_options
from tapgate.tools.dump.script import SET_TOKENS, Script, describe
from tapgate.tools.dump.selection import parse_indices


@click.command("dump")
@model_options
@click.option("--dest", metavar="DIR", help="Where the set goes.  [required]")
@click.option("--replace", "replacing", is_flag=True, help="Replace the set that is there.")
@engine_options
@click.option("--like", type=PATH, metavar="TAPS", help="Take the same steps as these taps, in place of a prompt.")
@click.option("--names", type=PATH, metavar="FILE", help="The name map of --like's taps.")
@click.option("--pairing", type=click.Choice(PAIRINGS), help="The draft's convention in --like's taps.")
@click.option("--steps", metavar="LIST", help="Tap only these steps, such as 0,last11.")
@click.option("--list-steps", is_flag=True, help="Print the steps with their numbers, and dump nothing.")
@ctx_option
@device_option
@json_option
def command(
    model: ModelFile,
    dest: str | None,
    replacing: bool,
    flags: EngineFlags,
    like: Path | None,
    names: Path | None,
    pairing: str | None,
    steps: str | None,
    list_steps: bool,
    ctx: int | None,
    device: str,
    as_json: bool,
) -> None:
    """Record another engine's taps, and install them as a reference set.

    The engine is llama-cpp-python's llama.cpp, unless --llama or --engine names another.
    """
    engine, context = flags.chosen_engine(device), ctx or model.spec.context
    if like is not None:
        if flags.has_prompt or flags.chunk:
            raise BadInput("--like takes its steps from the taps: leave out -p, -f, --tokens and --chunk")
        script = _like(model, like, names, pairing)
    elif names or pairing == "shifted":
        raise BadInput("--names and --pairing shifted describe the taps given with --like")
    else:
        script = flags.greedy_script(model, engine, SET_TOKENS, context)
    if (end := max(step.start + step.rows for step in script.steps)) > context:
        raise BadInput(f"the steps take {end} positions, and the context has {context}")
    if steps is not None:
        tapped = set(parse_indices(steps, len(script.steps), "step"))
        script.steps = [replace(step, tapped=index in tapped) for index, step in enumerate(script.steps)]
    layers = flags.chosen_layers(model)
    if list_steps:
        return _list(script, as_json)
    if not dest:
        raise BadInput("no destination: give --dest DIR")
    if like is not None and like.resolve().is_relative_to(os.path.realpath(dest)):
        raise BadInput(f"{dest} holds the taps given with --like, and they would be lost: give another --dest")

    with installing(dest, replacing, notice) as staging:
        from tapgate.tools.dump.dumper import dump  # imports torch

        say_what_is_left_out(model, engine)
        manifest = dump(model, script, staging, engine, layers, notice)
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
