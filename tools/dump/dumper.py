"""Taking a script's steps in an engine, and streaming their taps to a set."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from tapgate.gates.oracle.taps import nodes_by_name
from tapgate.model.errors import BadInput
from tapgate.model.file import ModelFile
from tapgate.model.messages import listed
from tapgate.model.spec import Spec
from tapgate.refsets.recorder import Recorder
from tapgate.refsets.source import LOGITS, Info, stem_of
from tapgate.refsets.steps import Step
from tapgate.refsets.store.manifest import Manifest
from tapgate.refsets.store.writer import SetWriter
from tapgate.tools.dump.catalog import ROWS, all_taps, wanted_taps
from tapgate.tools.dump.engine import ForeignEngine, Progress, logit_rows
from tapgate.tools.dump.script import Script, describe, fed_positions

_SPANNED_SHOWN = 24


class Sink(Protocol):
    """Where taps go, step by step."""

    def begin(self, step: Step) -> None: ...

    def put(self, name: str, tap: np.ndarray) -> None: ...


class _MemorySink:
    def __init__(self) -> None:
        self.recorder = Recorder()

    def begin(self, step: Step) -> None:
        self.recorder.add(step, {})

    def put(self, name: str, tap: np.ndarray) -> None:
        self.recorder.taps[-1][name] = torch.from_numpy(tap.copy())


class Collector:
    """Takes one step's taps as the engine offers them. One that is ambiguous or of the wrong size stops the dump."""

    def __init__(
        self, step: Step, spec: Spec, stored: Collection[str], store: Callable[[str, np.ndarray], None], finite: bool
    ) -> None:
        self._step, self._stored, self._store, self._finite = step, stored, store, finite
        self._shapes = all_taps(spec, step.graph)
        self._seen: set[str] = set()
        self._logits: np.ndarray | None = None

    def offer(self, name: str, read: Callable[[], np.ndarray]) -> None:
        is_logits = name == LOGITS[self._step.graph]  # read in every step, because they choose the next token
        if name not in self._stored and not is_logits:
            return
        if name in self._seen:
            raise BadInput(f"the tap {name} is ambiguous: the engine gives it twice")
        self._seen.add(name)
        tap = read()
        if is_logits:
            tap = tap.reshape(-1, tap.shape[-1])[-logit_rows(self._step) :]
        tap = self._checked(name, tap, logit_rows(self._step) if is_logits else self._step.rows)
        if is_logits:
            self._logits = tap
        if name in self._stored:
            self._store(name, tap)

    def _checked(self, name: str, tap: np.ndarray, rows: int) -> np.ndarray:
        shape = tuple(rows if size == ROWS else size for size in self._shapes[name])
        if tap.size != np.prod(shape):
            raise BadInput(f"the tap {name} has {tap.size} values, and should have the shape {list(shape)}")
        tap = tap.reshape(shape)
        if self._finite and not np.isfinite(tap).all():
            place = np.argwhere(~np.isfinite(tap))[0]
            raise BadInput(f"the tap {name} is not finite: {tap[tuple(place)]} at {place.tolist()}")
        return tap

    @property
    def logits(self) -> np.ndarray:
        if self._logits is None:
            raise BadInput(f"the engine gave no {LOGITS[self._step.graph]}")
        return self._logits

    @property
    def kept(self) -> set[str]:
        return self._seen.intersection(self._stored)


class HiddenRows:
    """The hidden rows that later draft steps will be fed."""

    def __init__(self, steps: Sequence[Step], pairing: str, width: int) -> None:
        self._pairing, self._zeros = pairing, np.zeros(width, np.float32)
        self._last_use = {
            (step.slot, position): index
            for index, step in enumerate(steps)
            if step.graph == "draft"
            for position in fed_positions(step, pairing)
        }
        self._trunk: dict[tuple[int, int], np.ndarray] = {}
        self._draft: dict[int, tuple[Step, np.ndarray]] = {}

    def note(self, index: int, step: Step, hidden: np.ndarray) -> None:
        if step.graph == "draft":
            self._draft[step.slot] = (step, hidden)
        else:
            self._trunk |= {(step.slot, position): row for position, row in zip(step.positions, hidden, strict=True)}
        self._trunk = {key: row for key, row in self._trunk.items() if self._last_use.get(key, -1) > index}

    def rows(self, step: Step) -> np.ndarray:
        if step.chained:
            before, hidden = self._draft[step.slot]
            return hidden[[step.start - 1 - before.start if step.start - 1 in before.positions else -1]]
        try:
            fed = fed_positions(step, self._pairing)
            return np.stack([self._trunk[step.slot, p] if p >= 0 else self._zeros for p in fed])
        except KeyError as error:
            raise BadInput(f"it needs the trunk's hidden row {error.args[0][1]}, which no step has computed") from None


def dump(
    model: ModelFile,
    script: Script,
    folder: Path,
    engine: ForeignEngine,
    layers: tuple[int, ...] | None = None,
    progress: Progress = lambda line: None,
    finite: bool = True,
) -> Manifest:
    """Write a set into an empty folder.

    `layers` taps only those; the draft is the layer after the trunk's last. With `finite`, a NaN or an infinity stops
    the run, as it must for a reference. Without it, the tap is kept for the judge to fail.
    """
    writer = SetWriter(folder)
    return writer.finish(_run(model, script, writer, engine, layers, progress, finite))


def record_script(model: ModelFile, script: Script, engine: ForeignEngine) -> Recorder:
    """Every tap of the script's steps, in memory and finite or not."""
    sink = _MemorySink()
    sink.recorder.info = _run(model, script, sink, engine, None, lambda line: None, finite=False)
    return sink.recorder


def _run(
    model: ModelFile,
    script: Script,
    sink: Sink,
    engine: ForeignEngine,
    layers: tuple[int, ...] | None,
    progress: Progress,
    finite: bool,
) -> Info:
    """Take the steps, and return what the taps declare."""
    spec = model.spec
    chosen = range(spec.layers + 1) if layers is None else layers
    steps = [s if s.graph == "trunk" or spec.layers in chosen else replace(s, tapped=False) for s in script.steps]
    _check_steps(steps, spec, engine)
    wanted = wanted_taps(steps, spec, chosen, script.pairing)
    hidden_rows = HiddenRows(steps, script.pairing, spec.residual_width)
    kept: set[str] = set()
    with engine.start(model, steps, progress) as session:
        for index, planned in enumerate(steps):
            step = script.filled(planned)
            sink.begin(step)
            collector = Collector(step, spec, wanted[index], sink.put, finite)
            try:
                fed = hidden_rows.rows(step) if step.graph == "draft" else None
                if fed is not None:
                    collector.offer(f"mtp_h_input-{spec.layers}", fed.copy)
                hidden = session.take(step, fed, collector.offer)
                script.saw(step, collector.logits)
            except BadInput as error:
                raise BadInput(f"step {index} ({describe(step)}): {error}") from None
            if hidden is not None:
                hidden_rows.note(index, step, hidden)
            kept |= collector.kept
            progress(f"step {index} of 0-{len(steps) - 1}: {describe(step)}, {len(collector.kept)} taps")
    if missing := set().union(*wanted) - kept:
        progress(_spanned(missing, spec, engine.name))
    return Info(model.identity(), session.producer, session.precision, script.pairing, layers)


def _check_steps(steps: Sequence[Step], spec: Spec, engine: ForeignEngine) -> None:
    if not any(step.tapped for step in steps):
        raise BadInput("nothing would be tapped: the chosen steps are the draft's, and the chosen layers are not")
    drafts, rolls_back, replays = engine.drafts(spec), engine.rolls_back, engine.replays(spec)
    for index, step in enumerate(steps):
        if step.prefix_from is not None:
            problem = "resumes from a cached prefix, which a dump cannot replay"
        elif step.graph == "draft" and not drafts:
            problem = f"is the draft's, and this build of {engine.name} does not run the MTP layer"
        elif step.graph == "trunk" and step.keep < step.rows and not rolls_back:
            problem = f"rejects rows, and this build of {engine.name} cannot roll back a recurrent state"
        elif step.graph == "trunk" and 0 < step.keep < step.rows and replays:
            problem = f"keeps some of its rows, and for this model {engine.name} can roll back only a whole step"
        else:
            continue
        raise BadInput(f"step {index} ({describe(step)}) {problem}")


def _spanned(missing: Collection[str], spec: Spec, engine: str) -> str:
    stems = dict.fromkeys(stem_of(name) for name in nodes_by_name(spec) if name in missing)
    return f"spanned, because {engine} does not name them: {listed(list(stems), _SPANNED_SHOWN)}"
