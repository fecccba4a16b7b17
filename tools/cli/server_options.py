"""The options of `tapgate gate server`."""

import functools
import os
from typing import Any

import click

from tapgate.gates.server.target import APIS, KEY_VARIABLE, ServerTarget
from tapgate.model.errors import BadInput
from tapgate.refsets.source import KV_PRECISIONS, STATE_PRECISIONS
from tapgate.refsets.steps import ACTIVATION_PRECISIONS
from tapgate.tools.cli.options import Command, conventions_option

# Each is a field of `ServerTarget`: its type, the name of its value, and its help.
_OPTIONS: dict[str, tuple[Any, str | None, str]] = {
    "url": (str, "URL", f"the running server. Its API key is read from {KEY_VARIABLE}."),
    "plain_url": (str, "URL", "a second one with the draft off, to compare tokens and speed."),
    "api": (click.Choice(APIS), None, "the API to speak.  [default: detected]"),
    "served_model": (str, "NAME", "the model to ask for, if it serves several."),
    "precision": (
        click.Choice(ACTIVATION_PRECISIONS),
        None,
        "of its activations.  [default: ggml for llama-server, else bf16]",
    ),
    "state_precision": (click.Choice(STATE_PRECISIONS), None, "of its recurrent state.  [default: f32]"),
    "kv_precision": (click.Choice(KV_PRECISIONS), None, "of its KV cache.  [default: f16, or bf16 with bf16]"),
    "prefill_chunk": (
        click.IntRange(32, 16384),
        "N",
        f"prompt tokens that it computes at once.  [default: {ServerTarget.prefill_chunk}]",
    ),
    "rounds": (click.IntRange(1, 16), "N", "send N times the prompts, for a sharper gate.  [default: 1]"),
    "request_timeout": (
        click.IntRange(1, 86400),
        "S",
        f"give up on a request after S seconds.  [default: {ServerTarget.request_timeout}]",
    ),
}


def _flag(field: str) -> str:
    return "--convention" if field == "conventions" else "--" + field.replace("_", "-")


def _target(gates: tuple[str, ...], given: dict[str, Any]) -> ServerTarget | None:
    if "server" not in gates:
        if given:
            raise BadInput(f"{_flag(next(iter(given)))} is for the server gate: tapgate gate server --url URL")
        return None
    if "url" not in given:
        raise BadInput("the server gate needs a server: tapgate gate server --url URL -m MODEL")
    if set(gates) != {"server"}:
        raise BadInput("the server gate runs alone, because the others run tapgate's own engine")
    return ServerTarget(**given, key=os.environ.get(KEY_VARIABLE, "").strip() or None)


def server_options(command: Command) -> Command:
    """For a command that takes `gates`: gives `server: ServerTarget | None`."""

    @functools.wraps(command)
    def with_server(*args: Any, **kwargs: Any) -> Any:
        given = {field: value for field in _OPTIONS if (value := kwargs.pop(field)) is not None}
        if conventions := kwargs.pop("conventions"):
            given["conventions"] = conventions
        return command(*args, server=_target(kwargs["gates"], given), **kwargs)

    conventions_option(with_server)
    for field, (kind, metavar, text) in reversed(_OPTIONS.items()):
        click.option(_flag(field), type=kind, metavar=metavar, help=f"For `server`: {text}")(with_server)
    return with_server
