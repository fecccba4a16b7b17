"""The options that choose another engine and its prompt. `dump` and `compare` share them."""

import functools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import click

from tapgate.model.errors import BadInput
from tapgate.model.file import ModelFile
from tapgate.model.text.prompts import check_prompt
from tapgate.tools.cli.console import notice
from tapgate.tools.cli.options import PATH, Command
from tapgate.tools.cli.prompt import prompt_options, read_prompt
from tapgate.tools.dump.engine import ForeignEngine
from tapgate.tools.dump.script import DEFAULT_PROMPT, VERDICT_TOKENS, Script, script_for
from tapgate.tools.dump.selection import parse_indices

ENGINES = ("llama.cpp", "transformers", "mlx")

_OPTIONS = (
    click.option("--llama", type=PATH, metavar="DIR", help="Run the llama.cpp in this build folder or install prefix."),
    click.option("--engine", type=click.Choice(ENGINES), help="Run this engine. llama.cpp is llama-cpp-python's."),
    prompt_options,
    click.option("-ub", "--chunk", type=click.IntRange(min=1), help="Rows in a prompt chunk.  [default: half, to 512]"),
    click.option("--layers", metavar="LIST", help="Tap only these layers, such as 0,3-5,last. The draft is the last."),
    click.option(
        "--dtype",
        type=click.Choice(["f32", "f16", "bf16"]),
        help="transformers and mlx: the type to run in.  [default: the checkpoint's]",
    ),
    click.option(
        "-ngl", "--n-gpu-layers", type=click.IntRange(-1, 9999), help="llama.cpp: layers on the GPU.  [default: all]"
    ),
    click.option(
        "-ncmoe", "--n-cpu-moe", type=click.IntRange(min=0), help="llama.cpp: layers with experts on the host."
    ),
    click.option(
        "-fa", "--flash-attn", type=click.Choice(["on", "off"]), help="llama.cpp: flash attention.  [default: off]"
    ),
    click.option(
        "-t", "--threads", type=click.IntRange(1, 512), help="llama.cpp: CPU threads.  [default: the cores, up to 16]"
    ),
)


@dataclass(frozen=True)
class EngineFlags:
    """The options as they were given."""

    llama: Path | None = None
    engine: str | None = None
    texts: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    token_lists: tuple[str, ...] = ()
    chunk: int | None = None
    layers: str | None = None
    dtype: str | None = None
    n_gpu_layers: int | None = None
    n_cpu_moe: int | None = None
    flash_attn: str | None = None
    threads: int | None = None

    @property
    def has_prompt(self) -> bool:
        return bool(self.texts or self.files or self.token_lists)

    def chosen_engine(self, device: str) -> ForeignEngine:
        if self.engine in (None, "llama.cpp"):
            from tapgate.tools.dump.llama.runtime import LlamaCpp

            if self.dtype:
                raise BadInput("--dtype is for --engine transformers and mlx: llama.cpp takes its types from the file")
            flash = self.flash_attn == "on"
            return LlamaCpp(self.llama, device, self.n_gpu_layers, self.n_cpu_moe or 0, flash, self.threads)
        from tapgate.tools.adapters.engine import PythonEngine

        llama_flags = (self.llama, self.n_gpu_layers, self.n_cpu_moe, self.flash_attn, self.threads)
        if any(flag is not None for flag in llama_flags):
            raise BadInput(f"--llama, -ngl, -ncmoe, -fa and -t are for llama.cpp, not for --engine {self.engine}")
        return PythonEngine(self.engine, device, self.dtype)

    def greedy_script(self, model: ModelFile, engine: ForeignEngine, default_tokens: int, context: int) -> Script:
        prompt = read_prompt(model, self.texts, self.files, self.token_lists, default=DEFAULT_PROMPT)
        if not self.has_prompt:
            prompt = prompt[:default_tokens]
        check_prompt(prompt, model.spec.vocab, context)
        return script_for(engine, model.spec, prompt, self.chunk)

    def chosen_layers(self, model: ModelFile) -> tuple[int, ...] | None:
        count = model.spec.layers + model.spec.has_draft
        return None if self.layers is None else parse_indices(self.layers, count, "layer")


def engine_options(command: Command) -> Command:
    """Gives `flags: EngineFlags`."""

    @functools.wraps(command)
    def with_flags(*args: Any, **kwargs: Any) -> Any:
        flags = EngineFlags(**{field.name: kwargs.pop(field.name) for field in fields(EngineFlags)})
        return command(*args, flags=flags, **kwargs)

    decorated: Command = with_flags
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated


def say_what_is_left_out(model: ModelFile, engine: ForeignEngine) -> None:
    if not model.spec.has_draft:
        notice(f"the draft is not dumped: {model.no_draft_reason}")
    elif not engine.drafts(model.spec):
        notice(f"the draft is not dumped: this build of {engine.name} does not run the MTP layer")
    if not engine.rolls_back:
        notice(f"no step is rolled back: this build of {engine.name} cannot roll back a recurrent state")


@contextmanager
def taps_to_judge(taps: Path | None, flags: EngineFlags, model: ModelFile, device: str) -> Iterator[Path]:
    """`compare`'s TAPS or, in their place, a temporary set that the chosen engine records now."""
    if taps is not None:
        if flags != EngineFlags():
            raise BadInput("TAPS are already recorded: leave out --llama, --engine and the options that go with them")
        yield taps
        return
    if flags.llama is None and flags.engine is None:
        raise BadInput("nothing to judge: give TAPS, --llama DIR or --engine ENGINE")
    from tapgate.tools.dump.dumper import dump

    engine = flags.chosen_engine(device)
    script = flags.greedy_script(model, engine, VERDICT_TOKENS, model.spec.context)
    layers = flags.chosen_layers(model)
    say_what_is_left_out(model, engine)
    with tempfile.TemporaryDirectory(prefix="tapgate-") as scratch:
        folder = Path(scratch) / engine.name
        folder.mkdir()
        dump(model, script, folder, engine, layers, notice, finite=False)
        yield folder
