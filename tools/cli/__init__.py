"""The `tapgate` command: loads one subcommand, and turns expected errors into exit codes."""

import importlib
import io
import os
import sys
from typing import Any

import click

from tapgate.gates.report.provenance import versions
from tapgate.model.device import as_absent
from tapgate.model.errors import Absent, BadInput, Busy, TapgateError
from tapgate.refsets.errors import TapSetError
from tapgate.tools.cli.console import notice, print_json_error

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
INTERRUPTED = 130
PIPE_CLOSED = 141


def _expected(error: Exception) -> tuple[str, int] | None:
    """The message and exit code of an error that is no bug of ours."""
    error = as_absent(error) or error
    first_line = next(iter(str(error).splitlines()), "")
    if isinstance(error, TapgateError | TapSetError):
        return str(error), error.exit_code
    if isinstance(error, ModuleNotFoundError) and error.name and not error.name.startswith("tapgate"):
        return f"this command needs the Python package {error.name.partition('.')[0]}", Absent.exit_code
    if isinstance(error, OSError) and error.strerror:
        return (f"{error.filename}: {error.strerror}" if error.filename else error.strerror), BadInput.exit_code
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in first_line:
        return "out of host memory: `tapgate plan` shows what a run needs", BadInput.exit_code
    if isinstance(error, RuntimeError) and "CUDA" in first_line:
        if "out of memory" in first_line:
            cause = ". ".join(first_line.split(". ")[:2])
            return f"{cause}: lower -c, or set --gpu-memory to move experts to the host", BadInput.exit_code
        if "busy or unavailable" in first_line:
            return first_line, Busy.exit_code
    return None


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return importlib.import_module(f"tapgate.tools.cli.commands.{cmd_name}").command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except (click.ClickException, click.exceptions.Exit, click.Abort):
            raise
        except KeyboardInterrupt:
            notice("tapgate: interrupted")
            ctx.exit(INTERRUPTED)
        except BrokenPipeError:
            # Python flushes stdout once more at exit, and would complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(PIPE_CLOSED)
        except Exception as error:
            if (expected := _expected(error)) is None:
                raise
            message, code = expected
            notice(f"tapgate: {message}")
            print_json_error(message, code)
            ctx.exit(code)


def _version(ctx: click.Context, param: click.Parameter, wanted: bool) -> None:
    if wanted:
        click.echo(", ".join(f"{name} {version}" for name, version in versions().items()))
        ctx.exit()


@click.group("tapgate", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--version", is_flag=True, is_eager=True, expose_value=False, callback=_version, help="Show versions.")
def main() -> None:
    """Correctness gates for the Qwen3.5/3.6 trunk and its MTP draft.

    \b
    Exit codes: 0 pass; 1 a clause failed; 2 bad input or a refusal;
    69 something needed is absent; 75 the GPU is busy.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def gate_on_gpu() -> None:
    """`gate-qwen35moe-mtp [ARGS]`: `tapgate gate [ARGS]`, on a GPU or not at all."""
    main(["gate", "--require-gpu", *sys.argv[1:]], prog_name="tapgate")
