"""Taking steps on the engine, and keeping their taps."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from tapgate.gates.taps.required import engine_taps, history_taps, layer_input
from tapgate.gates.taps.scenarios import Scenario, is_draft_forward
from tapgate.model.engine.engine import Engine
from tapgate.model.taps.stepper import INCOMING, OUTGOING, KernelPath, Tapper, Taps
from tapgate.refsets.source import DeclaredPrecision, Info, MemoryTaps, Producer, stem_of
from tapgate.refsets.steps import Step

MEMORY_BYTES = 3 << 29  # of one run's taps; further steps are mapped from temporary files


class Spool(MemoryTaps):
    """Taps in host memory, up to a limit."""

    held = 0

    def add(self, step: Step, taps: Mapping[str, Tensor]) -> int:
        taps = {name: tap.cpu() for name, tap in taps.items()}
        self.held += sum(tap.nbytes for tap in taps.values())
        if self.held > MEMORY_BYTES:
            with tempfile.NamedTemporaryFile(prefix="tapgate-") as file:
                torch.save(taps, file.name)
                taps = torch.load(file.name, mmap=True)
        return super().add(step, taps)


def replay(engine: Engine, scenario: Scenario) -> MemoryTaps:
    *_, taps = replay_stepwise(engine, scenario)
    return taps


def replay_stepwise(engine: Engine, scenario: Scenario) -> Iterator[MemoryTaps]:
    """Yields the taps so far, after each proposal and after each trunk step with its draft forward."""
    run, steps = _Replay(engine, scenario), scenario.steps
    taps = Spool(Info(None, Producer("tapgate"), DeclaredPrecision("f32", "f32", "f16"), "zero-row", scenario.layers))
    while (index := len(taps.steps)) < len(steps):
        results = run.trunk_and_draft(index) if steps[index].graph == "trunk" else [run.proposal(index)]
        for step, result in zip(steps[index:], results, strict=False):
            taps.add(step, result)
        yield taps


class _Replay:
    def __init__(self, engine: Engine, scenario: Scenario) -> None:
        self.engine, self.steps, self.reference = engine, scenario.steps, scenario.reference
        self.decode: KernelPath = "graph" if scenario.reference is None else "decode"
        self.tapper = Tapper(engine)
        self.names = {graph: engine_taps(engine.spec, graph, scenario.layers) for graph in ("trunk", "draft")}

    def trunk_and_draft(self, index: int) -> list[Taps]:
        """A trunk step, and the draft forward if one follows. A step longer than the engine's chunk takes several."""
        step, tapper, spec = self.steps[index], self.tapper, self.engine.spec
        drafted = index + 1 < len(self.steps) and is_draft_forward(self.steps[index + 1], step)
        path: KernelPath = "prefill" if step.prefill else self.decode
        size = self.engine.config.prefill_rows if path == "prefill" else step.rows
        if step.start == 0:
            self.engine.reset(step.slot)
        self._load_states(index)
        inputs = {layer: self._given(index, layer_input(spec, layer)) for layer in range(spec.layers + 1)}
        hidden = self._fed(index + 1) if drafted else None
        trunks, drafts = [], []
        for start in range(0, step.rows, size):
            rows = slice(start, start + size)
            replaced = {layer: x[rows] for layer, x in inputs.items() if x is not None}
            names = self._names(index, final=rows.stop >= step.rows)
            trunks.append(tapper.trunk(step.slot, step.tokens[rows], path, replaced, names=names))
            if drafted:
                draft, names = self.steps[index + 1], self._names(index + 1)
                fill_kv = draft.fill_kv or not (draft.tapped and names)
                drafts.append(tapper.draft(path, fill_kv, None if hidden is None else hidden[rows], names=names))
            if step.keep:
                tapper.commit(min(step.keep - start, size))
        for done in range(index, index + 1 + drafted):
            self._load_cache(done)
        return [_joined(chunks) for chunks in (trunks, drafts) if chunks]

    def proposal(self, index: int) -> Taps:
        step = self.steps[index]
        draft_step = step.start - int(self.engine.caches.lengths[step.slot])
        taps = self.tapper.propose(step.slot, step.tokens[0], draft_step, self.decode, self._fed(index))
        self._load_cache(index)
        names = self._names(index)
        return {name: tap for name, tap in taps.items() if name in names}

    def _names(self, index: int, final: bool = True) -> set[str]:
        """An untapped step keeps only its cache rows, and in its last chunk what a tapped step may start from."""
        step = self.steps[index]
        names = self.names[step.graph]
        if step.tapped:
            return names
        states = {name for name in names if final and stem_of(name) in OUTGOING}
        return names & history_taps(self.engine.spec) | states

    def _given(self, index: int, name: str) -> Tensor | None:
        if self.reference is None or name not in self.reference.names(index):
            return None
        return self.reference.read(index, name)

    def _fed(self, index: int) -> Tensor | None:
        return self._given(index, f"mtp_h_input-{self.engine.spec.layers}")

    def _load_states(self, index: int) -> None:
        for layer in self.engine.caches.state:
            state, conv = (self._given(index, f"{stem}-{layer}") for stem in INCOMING)
            if state is not None and conv is not None:
                self.tapper.load_state(self.steps[index].slot, layer, state, conv)

    def _load_cache(self, index: int) -> None:
        step = self.steps[index]
        prefix = "mtp_" if step.graph == "draft" else ""
        for layer in self.engine.caches.keys:
            k, v = (self._given(index, f"{prefix}{stem}-{layer}") for stem in ("Kcur", "Vcur"))
            if k is not None and v is not None:
                self.tapper.load_kv(step.slot, layer, step.start, k, v)


def _joined(chunks: Sequence[Taps]) -> Taps:
    """Chunks' taps as those of one step."""

    def join(name: str) -> Tensor:
        if stem_of(name) in INCOMING:
            return chunks[0][name]
        if len(chunks) == 1 or stem_of(name) in OUTGOING or name.endswith("result_output"):
            return chunks[-1][name]
        return torch.cat([chunk[name] for chunk in chunks])

    return {name: join(name) for name in chunks[-1]}
