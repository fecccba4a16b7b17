"""Prompts from -p, -f and --tokens."""

import codecs
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from tapgate.model.errors import BadInput
from tapgate.model.file import ModelFile
from tapgate.model.text.prompts import check_prompt
from tapgate.model.text.tokenizer import Tokenizer

Command = TypeVar("Command", bound=Callable[..., Any])

_MARKS = (  # UTF-32 first: its little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def prompt_options(command: Command) -> Command:
    """Add -p, -f and --tokens, which arrive as the tuples `texts`, `files` and `token_lists`."""
    options = (
        click.option("-p", "--prompt", "texts", multiple=True, metavar="TEXT", help="The prompt."),
        click.option("-f", "--file", "files", multiple=True, metavar="FILE", help="A prompt file, or - for stdin."),
        click.option("--tokens", "token_lists", multiple=True, metavar="1,2,3", help="The prompt as token ids."),
    )
    for option in reversed(options):
        command = option(command)
    return command


def read_prompts(
    model: ModelFile,
    texts: Sequence[str],
    files: Sequence[str],
    token_lists: Sequence[str],
    *,
    tokenizer: Tokenizer | None = None,
    template: Callable[[str], str] | None = None,
) -> list[list[int]]:
    """Every prompt given, as tokens of the model's vocabulary. `template` wraps each text first."""
    given = [flag for flag, values in (("-p", texts), ("-f", files), ("--tokens", token_lists)) if values]
    if not given:
        raise BadInput("no prompt: give -p TEXT, -f FILE or --tokens 1,2,3")
    if len(given) > 1:
        raise BadInput(f"{' and '.join(given)} both give a prompt: use one of them")
    if token_lists:
        prompts = [_parse_tokens(value) for value in token_lists]
    else:
        texts = texts or [_read_file(name) for name in files]
        tokenizer = tokenizer or Tokenizer(model.metadata)
        prompts = [tokenizer.encode(template(text) if template and text else text) for text in texts]
    for prompt in prompts:
        check_prompt(prompt, model.spec.vocab)
    return prompts


def read_prompt(
    model: ModelFile,
    texts: Sequence[str],
    files: Sequence[str],
    token_lists: Sequence[str],
    default: str | None = None,
) -> list[int]:
    """The one prompt of a command that takes one, or the `default` text when none is given."""
    if default is not None and not (texts or files or token_lists):
        texts = [default]
    prompts = read_prompts(model, texts, files, token_lists)
    if len(prompts) > 1:
        raise BadInput(f"this command takes one prompt, and {len(prompts)} were given")
    return prompts[0]


def _parse_tokens(value: str) -> list[int]:
    """Ids apart by commas or spaces, in brackets or not."""
    words = re.findall(r"[^,\s]+", value.strip().removeprefix("[").removesuffix("]"))
    for word in words:
        if not re.fullmatch(r"-?[0-9]{1,20}", word):
            raise BadInput(f"--tokens takes token ids such as 1,2,3, and {word[:40]!r} is not one")
    return [int(word) for word in words]


def _read_file(name: str) -> str:
    """A file's text without its byte-order mark. As in llama.cpp, only the line ending at its very end is dropped."""
    try:
        data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    except OSError as error:
        raise BadInput(f"cannot read the prompt file {name!r}: {error.strerror}") from None
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise BadInput(
            f"the prompt file {name!r} is not {encoding.upper()} text (byte 0x{data[error.start]:02x} on line {line}): "
            "save it as UTF-8"
        ) from None
    if "\0" in text:
        raise BadInput(
            f"the prompt file {name!r} holds NUL bytes, so it is binary, or UTF-16 with no byte-order mark: "
            "save it as UTF-8"
        )
    return re.sub(r"\r?\n\Z", "", text)
