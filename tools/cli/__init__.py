"""The `tapgate` command, which loads only the subcommand that is asked for."""

import importlib
import io
import sys

import click

from tapgate.gates.report.provenance import versions
from tapgate.tools.cli.errors import NamedErrors

# A summary here keeps `--help` from importing the command's module, tools/cli/commands/<name>.py.
COMMANDS = {
    "gate": "Run gates on the Triton engine, a model file or a server.",
    "compare": "Gate another engine's taps.",
    "dump": "Record another engine's taps, and install them as a reference set.",
    "verify": "Check a set's manifest and hashes.",
    "check": "Say from headers alone whether models can be judged and run.",
    "plan": "Give memory floors and placement from the header alone.",
    "generate": "Decode text, with or without the draft.",
    "bench": "Measure decode and prefill speed.",
    "fixture": "Write a seeded model with a real model's shapes and types.",
    "evidence": "Check that records of GPU runs cover a change.",
}


class _Commands(NamedErrors, click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return importlib.import_module(f"tapgate.tools.cli.commands.{cmd_name}").command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


def _version(ctx: click.Context, param: click.Parameter, wanted: bool) -> None:
    if wanted:
        click.echo(", ".join(f"{name} {version}" for name, version in versions().items()))
        ctx.exit()


@click.group("tapgate", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--version", is_flag=True, is_eager=True, expose_value=False, callback=_version, help="Show versions.")
def main() -> None:
    """Correctness gates for the Qwen3.5/3.6 trunk and its MTP draft.

    \b
    Exit codes: 0 pass; 1 a clause failed; 2 bad input, a refusal or an inconclusive run;
    69 something needed is absent; 75 the GPU or the server is busy.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def gate_on_gpu() -> None:
    """`gate-qwen35moe-mtp [ARGS]`: `tapgate gate [ARGS]`, on a GPU or not at all."""
    main(["gate", "--require-gpu", *sys.argv[1:]], prog_name="tapgate")
