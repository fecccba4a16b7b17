"""Taking a script's steps in llama.cpp, and streaming their taps to a set."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from tapgate.model.errors import BadInput
from tapgate.model.file import ModelFile
from tapgate.model.spec import Spec
from tapgate.refsets.source import Info, Precision, Producer
from tapgate.refsets.steps import Step
from tapgate.refsets.store.manifest import Manifest
from tapgate.refsets.store.writer import SetWriter
from tapgate.tools.dump.catalog import ROWS, all_taps
from tapgate.tools.dump.library import load_library
from tapgate.tools.dump.naming import taps_of
from tapgate.tools.dump.node import Node
from tapgate.tools.dump.runtime import Context, Settings, loaded, logit_rows
from tapgate.tools.dump.script import Script
from tapgate.tools.dump.selection import fed_positions, wanted_taps

# Read in every step, stored or not: the hidden rows feed the draft, and the logits choose the next token.
_OUTPUTS = {"trunk": ("h_nextn", "result_output"), "draft": ("draft.h_nextn", "draft.result_output")}


class Collector:
    """Takes one step's taps as llama.cpp computes them. A missing, ambiguous or non-finite tap stops the dump."""

    def __init__(
        self, step: Step, spec: Spec, stored: Collection[str], store: Callable[[str, np.ndarray], None]
    ) -> None:
        self.outputs: dict[str, np.ndarray] = {}
        self._step, self._spec, self._stored, self._store = step, spec, stored, store
        self._shapes = all_taps(spec, step.graph)
        self._wanted = {*stored, *_OUTPUTS[step.graph]}
        self._seen: set[str] = set()

    def visit(self, node: Node) -> None:
        for name, read in taps_of(node, self._step, self._spec):
            self.offer(name, read)

    def offer(self, name: str, read: Callable[[], np.ndarray]) -> None:
        if name not in self._wanted:
            return
        if name in self._seen:
            raise BadInput(f"the tap {name} is ambiguous: two nodes of llama.cpp's graph give it")
        self._seen.add(name)
        rows = logit_rows(self._step) if name.endswith("result_output") else self._step.rows
        shape = tuple(rows if size == ROWS else size for size in self._shapes[name])
        tap = read()
        if tap.size != np.prod(shape):
            raise BadInput(f"the tap {name} has {tap.size} values, and should have the shape {list(shape)}")
        tap = tap.reshape(shape)
        if not np.isfinite(tap).all():
            place = np.argwhere(~np.isfinite(tap))[0]
            raise BadInput(f"the tap {name} is not finite: {tap[tuple(place)]} at {place.tolist()}")
        if name in _OUTPUTS[self._step.graph]:
            self.outputs[name] = tap
        if name in self._stored:
            self._store(name, tap)

    def finish(self) -> None:
        if missing := sorted(self._wanted - self._seen):
            more = f" and {len(missing) - 4} more" if len(missing) > 4 else ""
            raise BadInput(f"missing from llama.cpp's graph: {', '.join(missing[:4])}{more}. Is it another build?")


class Feed:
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
    settings: Settings,
    layers: tuple[int, ...] | None = None,
    progress: Callable[[str], None] = lambda line: None,
) -> Manifest:
    """Write a set into an empty folder. `layers` taps only those; the draft is the layer after the trunk's last."""
    spec, writer = model.spec, SetWriter(folder)
    chosen = range(spec.layers + 1) if layers is None else layers
    steps = [s if s.graph == "trunk" or spec.layers in chosen else replace(s, tapped=False) for s in script.steps]
    if not any(step.tapped for step in steps):
        raise BadInput("nothing would be tapped: the chosen steps are the draft's, and the chosen layers are not")
    wanted = wanted_taps(steps, spec, chosen, script.pairing)
    feed = Feed(steps, script.pairing, spec.width)
    with ExitStack() as stack:
        progress("loading the model into llama.cpp")
        contexts = _open_contexts(stack, model, steps, settings)
        for index, planned in enumerate(steps):
            step = script.filled(planned)
            writer.begin(step)
            collector = Collector(step, spec, wanted[index], writer.put)
            try:
                fed = feed.rows(step) if step.graph == "draft" else None
                if fed is not None:
                    collector.offer(f"mtp_h_input-{spec.layers}", fed.copy)
                contexts[step.graph].take(step, fed, collector.visit)
                collector.finish()
            except BadInput as error:
                raise BadInput(f"step {index} ({describe(step)}): {error}") from None
            hidden, logits = (collector.outputs[name] for name in _OUTPUTS[step.graph])
            feed.note(index, step, hidden)
            script.saw(step, logits)
            progress(f"step {index} of 0-{len(steps) - 1}: {describe(step)}, {len(wanted[index])} taps")
    precision = Precision(activations="ggml", state="f32", kv="f16")
    return writer.finish(Info(model.identity(), _producer(settings), precision, script.pairing, layers))


def describe(step: Step) -> str:
    where = f"position {step.start}" if step.rows == 1 else f"positions {step.start}-{step.positions[-1]}"
    notes = [f"slot {step.slot}"] * (step.slot > 0) + ["chained"] * step.chained
    return ", ".join([step.graph, where, *notes, *[f"keeps {step.keep}"] * (step.keep < step.rows)])


def _open_contexts(stack: ExitStack, model: ModelFile, steps: Sequence[Step], settings: Settings) -> dict[str, Context]:
    graphs = {graph: [step for step in steps if step.graph == graph] for graph in ("trunk", "draft")}
    drafting = bool(graphs["draft"])
    trunk = stack.enter_context(loaded(model.path, settings, drafting and model.draft_path is None))
    handles = {"trunk": trunk, "draft": trunk}
    if drafting and model.draft_path is not None:
        handles["draft"] = stack.enter_context(loaded(model.draft_path, settings, True))
    return {
        graph: stack.enter_context(closing(Context(handles[graph], taken, settings)))
        for graph, taken in graphs.items()
        if taken
    }


def _producer(settings: Settings) -> Producer:
    details = {
        "cards": [card.description for card in settings.cards],
        "n_gpu_layers": settings.n_gpu_layers,
        "n_cpu_moe": settings.n_cpu_moe,
        "flash_attention": settings.flash_attention,
        "kv_type": "f16",
        "repacked_weights": False,
        "threads": settings.threads,
    }
    if settings.cards:
        details["cublas_compute_type"] = load_library().cublas_compute_type
    return Producer("llama.cpp", load_library().build, settings.cards[0].backend if settings.cards else "cpu", details)
