"""Measure which faults `compare` catches, by putting each into an emulated engine.

python -m tapgate.tools.dev.sensitivity [-m MODEL] [--rows 128] [--precision bf16] [-j PROCESSES]
"""

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import click
import joblib

from tapgate.gates.judge.diagnose.messages import percent
from tapgate.gates.judge.diagnose.signatures import FAULTS
from tapgate.gates.judge.pooled.probes import has_gain
from tapgate.gates.oracle.error.precision import Precision
from tapgate.gates.oracle.taps import nodes_by_name
from tapgate.model.file import ModelFile
from tapgate.model.spec import Yarn
from tapgate.tools.cli import options
from tapgate.tools.cli.errors import NamedErrors
from tapgate.tools.dev.sensitivity.trial import LADDER, PRECISIONS, TAPS, Trial, known_fault_verdicts, smallest_gains
from tapgate.tools.fixture import tiny_model


def _ops(model: ModelFile) -> list[str]:
    """Each op that has a gain, in the last trunk layer that has the op."""
    nodes = nodes_by_name(model.spec).values()
    last = {node.op: node for node, stage in nodes if has_gain(node) and stage.graph == "trunk" and stage.layer >= 0}
    return [node.name for node in sorted(last.values(), key=lambda node: node.kind)]


def _gain_lines(trials: Sequence[Trial], parallel: joblib.Parallel) -> Iterator[str]:
    names, nodes, broken = _ops(trials[0].model), nodes_by_name(trials[0].model.spec), []
    results = parallel(joblib.delayed(smallest_gains)(trial, name) for name in names for trial in trials)
    yield from _heading(["Kind", "Op"], trials)
    for name in names:
        cells = [next(results) for _ in trials]
        said = (" / ".join(percent(caught) if caught < 1 else "-" for _, caught in cell) for cell in cells)
        yield _row(nodes[name][0].kind, f"`{name}`", *said)
        broken += [name for cell in cells for claimed, caught in cell if any(claimed <= x < caught for x in LADDER)]
    yield f"\nA clean run claimed more than was caught at: {', '.join(broken) or 'no op'}\n"


def _known_fault_lines(trials: Sequence[Trial], folder: Path, parallel: joblib.Parallel) -> Iterator[str]:
    """A fault that the model cannot have is tried on a fixture that can, if there is one."""
    models = [
        trials[0].model,
        tiny_model(folder / "a.gguf", vocab=1024, value_heads=6, delta_dim=32, rope_dims=32, yarn=Yarn(4, 64)),
        tiny_model(folder / "b.gguf", vocab=1024, architecture="qwen3next"),
    ]
    able = {index: [model for model in models if form.changed_nodes(model)] for index, form in enumerate(FAULTS)}
    jobs = [(replace(trial, path=able[index][0].path), index) for index in able if able[index] for trial in trials]
    results = parallel(joblib.delayed(known_fault_verdicts)(*job) for job in jobs)
    verdicts: dict[str, dict[Precision, list[list[str]]]] = defaultdict(lambda: defaultdict(list))
    for (trial, index), result in zip(jobs, results, strict=True):
        verdicts[FAULTS[index].title][trial.precision].append(result)
    yield from _heading(["Known fault"], trials)
    for title, cells in verdicts.items():  # a fault with several forms gets the worst form's verdict
        yield _row(title, *(" / ".join(map(min, zip(*forms, strict=True))) for forms in cells.values()))


def _heading(columns: list[str], trials: Sequence[Trial]) -> list[str]:
    columns = columns + [trial.precision.activations for trial in trials]
    return [_row(*columns), "|---" * len(columns) + "|"]


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


@click.command(cls=NamedErrors)
@options.model_options
@click.option("--rows", type=click.IntRange(2), default=128, show_default=True, help="Of the prompt.")
@click.option("--precision", "precisions", type=click.Choice(list(PRECISIONS)), multiple=True, default=list(PRECISIONS))
@click.option("--only", type=click.Choice(["gains", "known"]), help="One of the two tables.")
@click.option("-j", "--jobs", "processes", type=click.IntRange(1), default=1, show_default=True, help="Processes.")
def command(model: ModelFile, rows: int, precisions: Sequence[str], only: str | None, processes: int) -> None:
    """Print the smallest gain error that fails in each op, and what becomes of each known fault."""
    trials = [Trial(model.path, PRECISIONS[precision], rows) for precision in precisions]
    with joblib.parallel_config("loky", inner_max_num_threads=1):
        parallel = joblib.Parallel(processes, return_as="generator", batch_size=1)
    click.echo(f"Each cell is {' / '.join(TAPS)}.\n")
    for line in _gain_lines(trials, parallel) if only != "known" else ():
        click.echo(line)
    with tempfile.TemporaryDirectory(prefix="tapgate-") as folder:
        for line in _known_fault_lines(trials, Path(folder), parallel) if only != "gains" else ():
            click.echo(line)


if __name__ == "__main__":
    command()
