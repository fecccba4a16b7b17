"""Count false alarms: dump llama.cpp's taps for many prompts, and hold the unchanged engine to each set.

python -m tapgate.tools.false_alarms [-m MODEL] [-n PROMPTS]
"""

import argparse
import inspect
import random
import sys
import tempfile
from pathlib import Path

import click
import torch

from tapgate.gates.request import Request
from tapgate.gates.verdict import Clause
from tapgate.model.device import select_device
from tapgate.model.errors import TapgateError
from tapgate.model.file import ModelFile
from tapgate.model.text.tokenizer import Tokenizer
from tapgate.refsets.errors import TapSetError
from tapgate.refsets.store.reader import open_set
from tapgate.tools.cli import options
from tapgate.tools.cli.console import notice
from tapgate.tools.dump.dumper import dump
from tapgate.tools.dump.llama.runtime import LlamaCpp
from tapgate.tools.dump.script import Greedy

LENGTHS = (1, 40)


def prompts(model: ModelFile, count: int, seed: int) -> list[list[int]]:
    """In turn: Python source, random tokens, more source, and one token repeated."""
    rng, text = random.Random(seed), Tokenizer(model.metadata).encode(inspect.getsource(argparse))
    found = []
    for index in range(count):
        length, start = rng.randint(*LENGTHS), rng.randrange(len(text) - LENGTHS[1])
        noise = [rng.randrange(model.spec.vocab) for _ in range(length)]
        source = text[start : start + length]
        found.append((source, noise, source, noise[:1] * length)[index % 4])
    return found


def clauses_by_prompt(model: ModelFile, device: str, count: int, seed: int) -> list[list[Clause]]:
    chosen = select_device(device)
    from tapgate.gates.taps.gate import gate_sets  # imports Triton, so only once the device is chosen

    engine = LlamaCpp(device="auto" if chosen.is_gpu else "cpu", threads=min(torch.get_num_threads(), 16))
    with tempfile.TemporaryDirectory(prefix="tapgate-") as folder:
        sets = []
        for index, prompt in enumerate(prompts(model, count, seed)):
            notice(f"dumping prompt {index + 1} of {count}, {len(prompt)} tokens")
            (path := Path(folder) / str(index)).mkdir()
            dump(model, Greedy(prompt, model.spec.has_draft), path, engine)
            sets.append(open_set(path, model.identity()))
        return gate_sets(Request(model, chosen, progress=notice), sets)


@click.command()
@options.model_options
@options.device_option
@click.option("-n", "--count", type=click.IntRange(min=1), default=20, show_default=True, help="Prompts.")
@click.option("--seed", type=int, default=0, help="Seed of the prompts.")
def command(model: ModelFile, device: str, count: int, seed: int) -> None:
    """Dump llama.cpp's taps for many prompts, and hold the unchanged engine to each set."""
    results = clauses_by_prompt(model, device, count, seed)
    for number, clauses in enumerate(results, 1):
        for clause in clauses:
            text = clause.failure.message if clause.failure else clause.detail
            click.echo(f"{number:3} {clause.verdict} {clause.name}: {text}")
    alarms = sum(any(clause.failure for clause in clauses) for clauses in results)
    click.echo(f"{alarms} of {count} prompts raised an alarm")
    sys.exit(alarms > 0)


if __name__ == "__main__":
    try:
        command()
    except (TapgateError, TapSetError) as error:
        notice(f"error: {error}")
        sys.exit(error.exit_code)
