"""Turning expected errors into a message and an exit code."""

import os
import sys
from typing import Any

import click

from tapgate.model.device import as_absent
from tapgate.model.errors import Absent, BadInput, Busy, TapgateError
from tapgate.refsets.errors import TapSetError
from tapgate.tools.cli.console import notice, print_json_error

INTERRUPTED = 130
PIPE_CLOSED = 141
_DISTRIBUTIONS = {"pynvml": "nvidia-ml-py"}  # what pip calls a module


def _expected(error: Exception) -> tuple[str, int] | None:
    """The message and exit code of an error that is no bug of ours."""
    error = as_absent(error) or error
    first_line = next(iter(str(error).splitlines()), "")
    if isinstance(error, TapgateError | TapSetError):
        return str(error), error.exit_code
    if isinstance(error, ModuleNotFoundError) and error.name and not error.name.startswith("tapgate"):
        module = error.name.partition(".")[0]
        return f"this command needs the Python package {_DISTRIBUTIONS.get(module, module)}", Absent.exit_code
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


class NamedErrors(click.Command):
    """A command that gives a traceback only for a bug."""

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
