"""Taking steps on the engine, and keeping their taps."""

import tempfile
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tapgate.gates.taps.required import CACHED, INCOMING, OUTGOING, engine_taps, layer_input, stem_of
from tapgate.gates.taps.scenarios import PREFILL, StoreOnly, is_walk
from tapgate.model.engine.engine import Engine
from tapgate.model.taps.stepper import Path, Tapper, Taps
from tapgate.refsets.source import Info, MemoryTaps, Precision, Producer, TapSource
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


def replay(
    engine: Engine,
    steps: Sequence[Step],
    layers: tuple[int, ...] | None = None,
    reference: TapSource | None = None,
    graphs: bool = True,
) -> MemoryTaps:
    """Take the steps, tapping `layers`. With a reference, each layer and draft step starts from its input and state."""
    run = _Replay(engine, steps, layers, reference, "graph" if graphs and reference is None else "decode")
    taps = Spool(Info(None, Producer("tapgate"), Precision("f32", "f32", "f16"), "zero-row", layers))
    while (index := len(taps.steps)) < len(steps):
        results = run.trunk_and_walk(index) if steps[index].graph == "trunk" else [run.proposal(index)]
        for step, result in zip(steps[index:], results, strict=False):
            taps.add(step, result)
    return taps


class _Replay:
    def __init__(
        self,
        engine: Engine,
        steps: Sequence[Step],
        layers: tuple[int, ...] | None,
        reference: TapSource | None,
        decode: Path,
    ) -> None:
        self.engine, self.steps, self.reference, self.decode = engine, steps, reference, decode
        self.tapper = Tapper(engine)
        self.names = {graph: engine_taps(engine.spec, graph, layers) for graph in ("trunk", "draft")}

    def trunk_and_walk(self, index: int) -> list[Taps]:
        """A trunk step, and the draft's walk if one follows. A step longer than the engine's chunk takes several."""
        step, tapper = self.steps[index], self.tapper
        walked = index + 1 < len(self.steps) and is_walk(self.steps[index + 1], step)
        path: Path = "prefill" if step.precision == PREFILL else self.decode
        size = self.engine.setup.prefill_rows if path == "prefill" else step.rows
        if step.start == 0:
            self.engine.reset(step.slot)
        self._load_states(index)
        inputs = {layer: self._given(index, layer_input(layer)) for layer in range(self.engine.spec.layers + 1)}
        hidden = self._fed(index + 1) if walked else None
        trunks, walks = [], []
        for start in range(0, step.rows, size):
            rows = slice(start, start + size)
            replaced = {layer: x[rows] for layer, x in inputs.items() if x is not None}
            names = self._names(index, final=rows.stop >= step.rows)
            trunks.append(tapper.trunk(step.slot, step.tokens[rows], path, replaced, names=names))
            if walked:
                walk, names = self.steps[index + 1], self._names(index + 1)
                store_only = isinstance(walk, StoreOnly) or not (walk.tapped and names)
                walks.append(tapper.walk(path, store_only, None if hidden is None else hidden[rows], names=names))
            tapper.commit(min(step.keep - start, size))
        for done in range(index, index + 1 + walked):
            self._load_cache(done)
        return [_joined(pieces) for pieces in (trunks, walks) if pieces]

    def proposal(self, index: int) -> Taps:
        step = self.steps[index]
        link = step.start - int(self.engine.caches.lengths[step.slot])
        taps = self.tapper.propose(step.slot, step.tokens[0], link, self.decode, self._fed(index))
        self._load_cache(index)
        names = self._names(index)
        return {name: tap for name, tap in taps.items() if name in names}

    def _names(self, index: int, final: bool = True) -> set[str]:
        """An untapped step keeps only its cache rows, and in its last chunk what a tapped step may start from."""
        step = self.steps[index]
        names = self.names[step.graph]
        if step.tapped:
            return names
        kept = (*CACHED, "draft.h_nextn", "h_nextn", *(OUTGOING if final else ()))
        return {name for name in names if stem_of(name) in kept}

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


def _joined(pieces: Sequence[Taps]) -> Taps:
    """Chunks' taps as those of one step."""

    def join(name: str) -> Tensor:
        if stem_of(name) in INCOMING:
            return pieces[0][name]
        if len(pieces) == 1 or stem_of(name) in OUTGOING or name.endswith("result_output"):
            return pieces[-1][name]
        return torch.cat([piece[name] for piece in pieces])

    return {name: join(name) for name in pieces[-1]}
