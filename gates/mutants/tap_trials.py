"""The fewest steps that show a fault at a tap. Each trial is judged twice: as our engine's, and through `compare`."""

import functools
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from tapgate.gates.compare import compare
from tapgate.gates.judge import Judge
from tapgate.gates.request import Request
from tapgate.gates.taps.bitwise import Bench
from tapgate.gates.taps.clauses import engine_run
from tapgate.gates.taps.replay import replay
from tapgate.gates.taps.scenarios import Script
from tapgate.gates.verdict import Clause
from tapgate.model.engine.config import EngineConfig
from tapgate.model.engine.engine import Engine
from tapgate.model.file import ModelFile
from tapgate.refsets.source import MemoryTaps, TapSource
from tapgate.refsets.store.writer import SetWriter

# One setup for all, so that a GPU compiles each kernel once.
SETUP = EngineConfig(ctx=16, slots=2, depth=2, chunk=4)


@dataclass(frozen=True)
class TapTrial:
    write: Callable[[Script], None]
    draft: bool = False

    def __call__(self, request: Request) -> list[Clause]:
        model = request.model
        script = Script(model.spec, draft=self.draft)
        self.write(script)
        with closing(Engine(model, SETUP, request.device)) as engine:
            taps = _steps_taken(replay(engine, script.steps, graphs=False))
        (outcome,) = _judge(model).judge(engine_run(model.spec, taps))
        with tempfile.TemporaryDirectory(prefix="tapgate-") as folder:
            _save(taps, Path(folder))
            compared = compare(Path(folder), model, blind_spots=False)
        through = Clause.judged("compare", int(compared.passed), "the same taps, from files", compared.first_failure)
        return [outcome.clause("engine_is_exact"), through]


_judge: Callable[[ModelFile], Judge] = functools.lru_cache(maxsize=1)(Judge)


def _steps_taken(asked: MemoryTaps) -> MemoryTaps:
    """An engine that skips a step does not record it."""
    taken = MemoryTaps(asked.info)
    for step, taps in zip(asked.steps, asked.taps, strict=True):
        if taps:
            taken.add(step, taps)
    return taken


def _save(taps: TapSource, folder: Path) -> None:
    writer = SetWriter(folder)
    for index, step in enumerate(taps.steps):
        writer.begin(step)
        for name in taps.names(index):
            writer.put(name, taps.read(index, name).numpy())
    writer.finish(taps.info)


@dataclass(frozen=True)
class BitTrial:
    clause: Callable[[Bench], Clause]

    def __call__(self, request: Request) -> list[Clause]:
        with closing(Engine(request.model, SETUP, request.device)) as engine:
            return [self.clause(Bench(engine))]


def _one_row(script: Script) -> None:
    script.decode()


def _three_rows(script: Script) -> None:
    script.decode(3)


def _chain(script: Script) -> None:
    script.decode(3)
    script.propose(2)


def _two_chunks(script: Script) -> None:
    script.prefill(4)
    script.prefill(4)


def _one_chunk(script: Script) -> None:
    script.prefill(4)


def _prompt_then_proposal(script: Script) -> None:
    script.prefill(4, tapped=False)
    script.propose(1)


def _rollbacks(script: Script) -> None:
    """Rows that fill the conv's window, then a rejection, a multi-row keep, and a plain pass."""
    script.decode(3)
    script.decode(3, keep=1)
    script.decode(3, keep=2)
    script.decode()


TRUNK_ROW = TapTrial(_one_row)
DRAFT_ROW = TapTrial(_one_row, draft=True)
TRUNK = TapTrial(_three_rows)
DRAFT = TapTrial(_three_rows, draft=True)
CHAIN = TapTrial(_chain, draft=True)
TWO_CHUNKS = TapTrial(_two_chunks)
WALKED_CHUNK = TapTrial(_one_chunk, draft=True)
PROMPT_THEN_PROPOSAL = TapTrial(_prompt_then_proposal, draft=True)
ROLLBACKS = TapTrial(_rollbacks)
