"""Keeping the records of runs in a log, and summing them up."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from tapgate.model.errors import BadInput
from tapgate.tools.dev.false_alarms.runs import RunRecord
from tapgate.tools.table import table


def read_log(path: Path) -> list[RunRecord]:
    """One JSON object a line. A log that does not exist yet is empty."""
    try:
        lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
        return [RunRecord(**json.loads(line)) for line in lines]
    except (OSError, ValueError, TypeError) as error:
        raise BadInput(f"{path} is not a log of runs: {error}") from None


def append_to_log(path: Path, record: RunRecord) -> None:
    try:
        with path.open("a", encoding="utf-8") as log:
            log.write(json.dumps(asdict(record)) + "\n")
    except OSError as error:
        raise BadInput(f"cannot write the log: {error}") from None


def run_lines(record: RunRecord) -> Iterator[str]:
    verdict = "ALARM" if record.alarms else "inconclusive" if record.inconclusive else "pass"
    yield f"{verdict} {_reproduce(record)}: {record.description}"
    yield from (f"  {alarm}" for alarm in filter(None, (*record.alarms, record.inconclusive)))


def summary(records: Sequence[RunRecord]) -> Iterator[str]:
    engines = sorted({record.engine for record in records})
    groups = {engine: [record for record in records if record.engine == engine] for engine in engines}
    header = ("Engine", "Seeds", "Runs", "Rows", "Longest", "Inconclusive", "Alarms", "Row band", "Pooled tests")
    yield from table(header, [[title, _seeds(own), *_cells(own)] for title, own in groups.items()])
    for test in sorted({test for record in records for test in record.margins}):
        closest = max((record for record in records if test in record.margins), key=lambda r: r.margins[test][0])
        share, tap = closest.margins[test]
        yield f"closest {test}: {share:.2f} of its limit, at {tap} with {_reproduce(closest)}"
    yield f"{alarms(records):,} of {len(records):,} prompts raised an alarm"


def alarms(records: Sequence[RunRecord]) -> int:
    return sum(bool(record.alarms) for record in records)


def _seeds(records: Sequence[RunRecord]) -> str:
    """As ranges, such as "0-19, 40-59"."""
    seeds = {record.seed for record in records}
    firsts, lasts = (sorted(seed for seed in seeds if seed + step not in seeds) for step in (-1, 1))
    return ", ".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))


def _cells(records: Sequence[RunRecord]) -> list[str]:
    """The counts, and then the largest share of its limit that a row took, and that a pooled test took."""
    rows = [record.rows for record in records]
    unsure = sum(bool(record.inconclusive) for record in records)
    counts = (len(records), sum(rows), max(rows), unsure, alarms(records))
    shares: tuple[list[float], list[float]] = [], []
    for record in records:
        for test, (share, _) in record.margins.items():
            shares[test != "row band"].append(share)
    return [*(f"{count:,}" for count in counts), *(f"{max(own):.2f}" if own else "" for own in shares)]


def _reproduce(record: RunRecord) -> str:
    return f"--engine {record.engine} --seed {record.seed}"
