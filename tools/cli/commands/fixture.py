"""`tapgate fixture`: write a seeded model with a released model's shapes and types."""

from functools import partial
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import Progress

from tapgate.model.arch.hyperparameters import MAX_BLOCKS
from tapgate.model.arch.registry import ARCHITECTURES
from tapgate.model.errors import BadInput
from tapgate.model.file import open_model
from tapgate.model.memory.units import format_size
from tapgate.model.messages import shown
from tapgate.model.spec import Spec, Yarn
from tapgate.tools.cli.console import print_json
from tapgate.tools.cli.options import PATH, json_option
from tapgate.tools.fixture import PRESETS, Realism, Recipe, resized, write_fixture
from tapgate.tools.fixture.metadata import MIN_TOKENIZED_VOCAB
from tapgate.tools.fixture.presets import preset_for
from tapgate.tools.fixture.writer import tensor_bytes

_MAX_VOCAB = 1 << 20
_MAX_EXPERTS = 1 << 12


def _types(choices: tuple[str, ...]) -> dict[str, str]:
    pairs = (choice.rpartition("=") for choice in choices)
    return {tensor or "*": kind.upper() for tensor, _, kind in pairs}


def _spec(base: Spec, yarn: float | None, no_mtp: bool, sizes: dict[str, int | None]) -> Spec:
    changes: dict[str, Any] = {name: size for name, size in sizes.items() if size is not None}
    if "experts" in changes and not base.experts:
        raise BadInput("--experts does not apply to a dense preset")
    if yarn is not None:
        if not 1 <= yarn <= 1024:
            raise BadInput(f"--yarn is {yarn}; it must be from 1 to 1024")
        changes |= {"yarn": Yarn(yarn, base.context), "context": int(base.context * yarn)}
    return resized(base, has_draft=not no_mtp, **changes)


@click.command("fixture")
@click.argument("out", type=PATH)
@click.option(
    "--preset",
    type=click.Choice(list(PRESETS), case_sensitive=False),
    help="The model whose dimensions to take.  [default: 35B-A3B; tiny if --arch is another]",
)
@click.option("--arch", type=click.Choice(list(ARCHITECTURES)), help="Give those dimensions another architecture.")
@click.option("--layers", type=click.IntRange(1, MAX_BLOCKS - 1), help="Trunk layers; every fourth is attention.")
@click.option("--experts", type=click.IntRange(1, _MAX_EXPERTS), help="Routed experts in a layer.")
@click.option("--vocab", type=click.IntRange(MIN_TOKENIZED_VOCAB, _MAX_VOCAB), help="Tokens.")
@click.option("--type", "types", multiple=True, metavar="[TENSOR=]TYPE", help="As Q4_0, or ffn_down_exps=IQ2_S.")
@click.option("--realistic", is_flag=True, help="Follow the published statistics of released weights.")
@click.option(
    "--expert-reuse",
    type=float,
    metavar="SHARE",
    help="With --realistic: the share of a token's experts that the next one uses too.  [default: 0.3 for 8 of 256]",
)
@click.option(
    "--acceptance",
    type=float,
    metavar="SHARE",
    help="With --realistic: the share of greedy drafts accepted at depth 3.  [default: 0.7]",
)
@click.option("--outliers", is_flag=True, help="Add channels 1,000 times the rest, and near-zero rows.")
@click.option("--yarn", type=float, metavar="FACTOR", help="Stretch the context with YaRN.")
@click.option("--no-mtp", is_flag=True, help="Leave out the NextN layer.")
@click.option("-s", "--seed", type=click.IntRange(min=0), default=0, show_default=True)
@click.option("--replace", "overwrite", is_flag=True, help="Overwrite OUT if it exists.")
@json_option
def command(
    out: Path,
    preset: str | None,
    arch: str | None,
    types: tuple[str, ...],
    realistic: bool,
    expert_reuse: float | None,
    acceptance: float | None,
    outliers: bool,
    yarn: float | None,
    no_mtp: bool,
    seed: int,
    overwrite: bool,
    as_json: bool,
    **sizes: int | None,
) -> None:
    """Write a GGUF file of seeded random weights to OUT.

    By default it has the shapes and types of Qwen3.6-35B-A3B UD-Q4_K_M, and takes 22.7 GB.
    """
    base = preset_for(preset or ("35B-A3B" if arch in (None, "qwen35moe") else "tiny"), arch)
    settings = Realism(expert_reuse, acceptance)
    if not realistic and settings != Realism():
        raise BadInput("--expert-reuse and --acceptance need --realistic")
    spec = _spec(base.spec, yarn, no_mtp, sizes)
    recipe = Recipe(spec, _types(types), base.tied, outliers, seed, settings if realistic else None)
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("writing", total=sum(tensor_bytes(recipe).values()))
        write_fixture(out, recipe, replace=overwrite, advance=partial(progress.advance, task))
    tensors, nbytes, identity = len(recipe.file_shapes), out.stat().st_size, open_model(out).identity()
    if as_json:
        print_json({"path": out, "tensors": tensors, "bytes": nbytes, "identity": identity})
    else:
        click.echo(f"wrote {shown(out, 4096)}: {tensors} tensors, {format_size(nbytes)}, identity {identity[:16]}")
