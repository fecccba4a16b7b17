"""Count false alarms over seeded runs of right engines.

python -P -m tapgate.tools.false_alarms [-m MODEL] [-n PROMPTS] [--engine NAME]...
"""

import itertools
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

import click
import joblib

from tapgate.gates.verdict import Clause
from tapgate.model.file import ModelFile
from tapgate.tools.cli import options
from tapgate.tools.cli.errors import NamedErrors
from tapgate.tools.dev.false_alarms import tally
from tapgate.tools.dev.false_alarms.cases import SeededCase
from tapgate.tools.dev.false_alarms.engines import ENGINES, OURS, READ_CHECKPOINTS, Setup
from tapgate.tools.dev.false_alarms.models import FIXTURES, quantize_with_mlx, write_checkpoint, write_fixture
from tapgate.tools.dev.false_alarms.runs import AlarmJob, RunRecord, our_clauses, run

MAX_ROWS = 40
_COUNT = click.IntRange(min=1)


def prompts(model: ModelFile, count: int, seed: int) -> list[list[int]]:
    """The prompts that `-n count --seed seed` runs."""
    return [list(SeededCase.drawn(model, seed + index, MAX_ROWS).prompt) for index in range(count)]


def clauses_by_prompt(model: ModelFile, device: str, count: int, seed: int) -> list[list[Clause]]:
    """Our own engine's clauses on those prompts."""
    return [
        our_clauses(model, SeededCase.drawn(model, seed + index, MAX_ROWS), Setup(device)) for index in range(count)
    ]


def planned(
    given: ModelFile,
    fixtures: bool,
    engines: Sequence[str],
    seeds: range,
    rows: tuple[int, int],
    setup: Setup,
    folder: Path,
) -> Iterator[AlarmJob]:
    """Each engine at each seed. The seed picks the model, which is written to `folder` when it is first needed."""
    names = [None, None, *FIXTURES] if fixtures else [None]
    fixture, checkpoint, quantized = cache(write_fixture), cache(write_checkpoint), cache(quantize_with_mlx)
    for seed, engine in itertools.product(seeds, engines):
        name = names[seed % len(names)]
        model = fixture(folder, name) if name else given
        converted = checkpoint(folder, model) if engine in READ_CHECKPOINTS and not model.is_checkpoint else None
        if engine == "mlx-4bit":
            converted = quantized(folder, converted or model.path)
        yield AlarmJob(engine, seed, rows, model.path, model.draft_path, converted, setup)


def run_all(jobs: Iterable[AlarmJob], processes: int, log: Path | None) -> list[RunRecord]:
    """Run the jobs that the log does not hold yet, and return its records with theirs."""
    records = tally.read_log(log) if log else []
    done = {(record.engine, record.seed) for record in records}
    pending = (joblib.delayed(run)(job) for job in jobs if (job.engine, job.seed) not in done)
    for record in joblib.Parallel(processes, return_as="generator_unordered", batch_size=1)(pending):
        click.echo("\n".join(tally.run_lines(record)))
        records.append(record)
        if log:
            tally.append_to_log(log, record)
    return records


@click.command(cls=NamedErrors)
@options.model_options
@options.device_option
@click.option("-n", "--count", type=click.IntRange(min=0), default=20, show_default=True, help="Runs of each engine.")
@click.option("--seed", type=int, default=0, help="Seed of the first run. Each later one takes the next.")
@click.option(
    "--engine", "engines", type=click.Choice([OURS, *ENGINES]), multiple=True, default=[OURS], help="Repeatable."
)
@click.option("--min-rows", type=_COUNT, default=1, show_default=True, help="Length of the shortest prompt.")
@click.option("--max-rows", type=_COUNT, default=MAX_ROWS, show_default=True, help="Length of the longest prompt.")
@click.option("--fixtures", is_flag=True, help="Run three seeds in five on generated models with loud channels.")
@click.option("--llama", type=options.PATH, metavar="DIR", help="A build of llama.cpp, as for `tapgate dump`.")
@click.option("-j", "--jobs", "processes", type=_COUNT, default=1, show_default=True, help="Processes.")
@click.option("--seconds", type=_COUNT, help="Queue no more runs after this long.")
@click.option("--log", type=options.PATH, metavar="FILE", help="Add each run to this file, and skip those in it.")
def command(
    model: ModelFile,
    device: str,
    count: int,
    seed: int,
    engines: Sequence[str],
    min_rows: int,
    max_rows: int,
    fixtures: bool,
    llama: Path | None,
    processes: int,
    seconds: int | None,
    log: Path | None,
) -> None:
    """Judge seeded runs of right engines, and count those that fail. The default is tapgate's own engine."""
    if min_rows > max_rows:
        raise click.UsageError(f"--min-rows {min_rows} is above --max-rows {max_rows}")
    start, seeds = time.monotonic(), range(seed, seed + count)
    with tempfile.TemporaryDirectory(prefix="tapgate-") as folder:
        jobs = planned(model, fixtures, engines, seeds, (min_rows, max_rows), Setup(device, llama), Path(folder))
        in_time = itertools.takewhile(lambda _: seconds is None or time.monotonic() - start < seconds, jobs)
        records = run_all(in_time, processes, log)
    click.echo("\n".join(tally.summary(records)))
    sys.exit(tally.alarms(records) > 0)


if __name__ == "__main__":
    command()
