"""Options that several commands share. Each is a decorator; its comment names the argument that it gives."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from tapgate.model.conventions import UNDECLARED
from tapgate.model.engine.config import MAX_DEPTH
from tapgate.model.errors import BadInput
from tapgate.tools.cli.console import JSON_OWED

Command = Callable[..., Any]
SECONDS = click.IntRange(0, 10**7)
PATH = click.Path(path_type=Path, readable=False)  # whoever opens it names what is wrong with it
OUTPUT = click.Path(path_type=Path, readable=False)  # a file that the command writes
COUNT = click.IntRange(1, 2**31 - 1)  # the kernels index positions and slots with int32
MODEL_FILES = "tapgate.model_files"  # in the click context's `meta`


class Size(click.ParamType):
    """Bytes, written as `16G`, `15.5GiB` or a plain count."""

    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        from tapgate.model.memory.units import parse_size

        try:
            return parse_size(str(value))
        except BadInput as error:
            self.fail(str(error), param, ctx)


_MODEL_HELP = "GGUF file, any one of its shards, or a checkpoint's folder.  [default: the embedded model]"


def model_options(command: Command) -> Command:
    """-m, -md and -hf, opened: gives `model: ModelFile`."""

    @click.option("-m", "--model", "path", type=PATH, help=_MODEL_HELP)
    @click.option("-md", "--model-draft", "draft", type=PATH, help="GGUF file that holds the NextN layer.")
    @click.option("-hf", "--hf-repo", "repo", metavar="REPO[:QUANT]", help="Download the model from Hugging Face.")
    @functools.wraps(command)
    def with_model(*args: Any, path: Path | None, draft: Path | None, repo: str | None, **kwargs: Any) -> Any:
        from tapgate.model.file import open_model
        from tapgate.refsets.defaults import MODEL

        if repo is not None:
            if path is not None:
                raise BadInput("-m and -hf both name a model: give one")
            from tapgate.tools.cli.hf_download import download

            path = download(repo)
        model = open_model(path or MODEL, draft)
        click.get_current_context().meta[MODEL_FILES] = model.paths
        return command(*args, model=model, **kwargs)

    return with_model


def _owe_json(ctx: click.Context, param: click.Parameter, value: bool) -> bool:
    ctx.meta[JSON_OWED] = value
    return value


# as_json: bool
json_option = click.option("--json", "as_json", is_flag=True, callback=_owe_json, help="Print one JSON document.")
# device: str, for select_device or find_device
device_option = click.option(
    "--device",
    default="auto",
    metavar="auto|cuda|cuda:N|cpu",
    help="Where to run. auto takes a GPU if there is one.  [default: auto]",
)
# refset: Path | None
refset_option = click.option("--refset", type=PATH, metavar="DIR", help="Reference set made by `tapgate dump`.")
# conventions: tuple[str, ...]
conventions_option = click.option(
    "--convention",
    "conventions",
    multiple=True,
    metavar="NAME=VALUE",
    help=f"Of qwen4exp's draft: {' or '.join(UNDECLARED.others())}.  [default: as llama.cpp]",
)
# ctx: int | None
ctx_option = click.option("-c", "--ctx-size", "ctx", type=COUNT, help="Positions in each slot.")
# parallel: int | None
parallel_option = click.option("-np", "--parallel", type=COUNT, help="Slots.")
# depth: int | None
mtp_option = click.option("--mtp", "depth", type=click.IntRange(0, MAX_DEPTH), help="Draft depth; 0 is plain decode.")

wait_option = click.option(
    "--wait", type=SECONDS, default=600, metavar="S", help="Wait for a busy GPU, then exit 75.  [default: 600]"
)

_PLACEMENT = (
    click.option(
        "--gpu-memory",
        "--room",
        "gpu_memory",
        type=Size(),
        help="GPU memory to use, such as 16G.  [default: what is free]",
    ),
    click.option(
        "--host-memory",
        "--host-room",
        "host_memory",
        type=Size(),
        help="Host memory to use.  [default: what is available]",
    ),
    click.option("-ncmoe", "--n-cpu-moe", type=click.IntRange(min=0), help="Layers whose experts stay on the host."),
    click.option("--expert-cache", is_flag=True, help="Cache offloaded experts in the GPU's spare memory."),
)


def placement_options(command: Command) -> Command:
    """Gives `gpu_memory`, `host_memory` and `n_cpu_moe`, each `int | None`, and `expert_cache: bool`."""
    for option in reversed(_PLACEMENT):
        command = option(command)
    return command
