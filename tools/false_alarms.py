"""Count false alarms over seeded runs of right engines.

python -m tapgate.tools.false_alarms [-m MODEL] [-n PROMPTS] [--engine NAME]...
"""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import click
import joblib

from tapgate.model.errors import BadInput, TapgateError
from tapgate.model.file import ModelFile
from tapgate.refsets.errors import TapSetError
from tapgate.tools.cli import options
from tapgate.tools.cli.console import notice
from tapgate.tools.dev.false_alarms import tally
from tapgate.tools.dev.false_alarms.cases import Case
from tapgate.tools.dev.false_alarms.engines import ENGINES, OURS, READ_CHECKPOINTS, Setup
from tapgate.tools.dev.false_alarms.runs import Job, RunRecord, run
from tapgate.tools.fixture import tiny_model

MAX_ROWS = 40
_COUNT = click.IntRange(min=1)


def prompts(model: ModelFile, count: int, seed: int) -> list[list[int]]:
    """The prompts that `-n count --seed seed` runs."""
    return [list(Case.drawn(model, seed + index, MAX_ROWS).prompt) for index in range(count)]


def write_fixtures(folder: Path) -> list[Path]:
    """A model with one channel 1,000 times the rest, and one with the statistics of the released weights."""
    outliers = tiny_model(folder / "outliers.gguf", outliers=True, vocab=1024)
    realistic = tiny_model(folder / "realistic.gguf", realistic=True, vocab=1024)
    return [outliers.path, realistic.path]


def run_all(jobs: Sequence[Job], processes: int, log: Path | None) -> list[RunRecord]:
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


@click.command()
@options.model_options
@options.device_option
@click.option("-n", "--count", type=_COUNT, default=20, show_default=True, help="Prompts for each engine.")
@click.option("--seed", type=int, default=0, help="Seed of the first prompt. Each later one takes the next.")
@click.option(
    "--engine", "engines", type=click.Choice([OURS, *ENGINES]), multiple=True, default=[OURS], help="Repeatable."
)
@click.option("--max-rows", type=_COUNT, default=MAX_ROWS, show_default=True, help="Length of the longest prompt.")
@click.option("--fixtures", is_flag=True, help="Run two seeds in five on generated models with outliers.")
@click.option("--checkpoint", type=options.PATH, metavar="DIR", help="The model for transformers and mlx.")
@click.option("--llama", type=options.PATH, metavar="DIR", help="A build of llama.cpp, as for `tapgate dump`.")
@click.option("-j", "--jobs", "processes", type=_COUNT, default=1, show_default=True, help="Processes.")
@click.option("--log", type=options.PATH, metavar="FILE", help="Add each run to this file, and skip those in it.")
def command(
    model: ModelFile,
    device: str,
    count: int,
    seed: int,
    engines: Sequence[str],
    max_rows: int,
    fixtures: bool,
    checkpoint: Path | None,
    llama: Path | None,
    processes: int,
    log: Path | None,
) -> None:
    """Judge seeded runs of right engines, and count those that fail. The default is tapgate's own engine."""
    if checkpoint is None and (needy := set(engines).intersection(READ_CHECKPOINTS)):
        raise BadInput(f"{min(needy)} runs a checkpoint: give --checkpoint DIR")
    given = (model.path, model.draft_path)
    with tempfile.TemporaryDirectory(prefix="tapgate-") as folder:
        models = [given] * 3 + [(path, None) for path in (write_fixtures(Path(folder)) if fixtures else ())]
        jobs = []
        for own_seed in range(seed, seed + count):
            for engine in engines:
                path, draft = (
                    (checkpoint, None) if checkpoint and engine in READ_CHECKPOINTS else models[own_seed % len(models)]
                )
                jobs.append(Job(engine, own_seed, max_rows, path, draft, Setup(device, llama)))
        records = run_all(jobs, processes, log)
    click.echo("\n".join(tally.summary(records)))
    sys.exit(tally.alarms(records) > 0)


if __name__ == "__main__":
    try:
        command()
    except (TapgateError, TapSetError) as error:
        notice(f"error: {error}")
        sys.exit(error.exit_code)
