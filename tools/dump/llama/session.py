"""Loading a model into llama.cpp, and taking steps in its contexts."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tapgate.model.errors import BadInput
from tapgate.model.file import ModelFile
from tapgate.refsets.source import DeclaredPrecision, Producer
from tapgate.refsets.steps import Step
from tapgate.tools.dump.engine import ALL_LOGITS, Offer, logit_rows
from tapgate.tools.dump.llama.naming import Namer
from tapgate.tools.dump.llama.node import GgmlNode
from tapgate.tools.dump.llama.rules import RULES
from tapgate.tools.dump.llama.shim import Command, Settings, Shim

MAX_ROLLBACK = 64  # llama.cpp keeps a whole recurrent state for each row that can be rejected


class LlamaSession:
    """A model in llama.cpp, with a context for the trunk and one for the draft."""

    precision = DeclaredPrecision(activations="ggml", state="f32", kv="f16")

    def __init__(
        self, shim: Shim, settings: Settings, producer: Producer, model: ModelFile, steps: Sequence[Step]
    ) -> None:
        self._shim, self._settings, self.producer, self._model = shim, settings, producer, model
        self._rules = RULES[model.spec.architecture]
        trunk_steps, draft_steps = ([step for step in steps if step.graph == graph] for graph in ("trunk", "draft"))
        if draft_steps and not shim.hidden_symbol:
            raise BadInput("this build of llama.cpp has a draft, but gives its hidden rows by no call known to tapgate")
        self._drafting = bool(draft_steps)
        trunk = draft = self._load(model.path, with_draft=self._drafting and model.draft_path is None)
        if self._drafting and model.draft_path is not None:
            draft = self._load(model.draft_path, with_draft=True)
        self._contexts = {
            graph: LlamaContext(shim, handle, taken, settings, self._rules[graph].all_logits)
            for graph, handle, taken in (("trunk", trunk, trunk_steps), ("draft", draft, draft_steps))
            if taken
        }

    def take(self, step: Step, fed: np.ndarray | None, offer: Offer) -> np.ndarray | None:
        context = self._contexts[step.graph]
        namer = Namer(self._model.spec, self._rules[step.graph], step, context.sequences)

        def visit(node: GgmlNode) -> None:
            for name, read in namer.taps_of(node):
                offer(name, read)

        context.take(step, fed, visit)
        return context.hidden_rows(step.rows, self._model.spec.residual_width) if self._drafting else None

    def _load(self, path: Path, with_draft: bool) -> int:
        on_host = "|".join(map(str, range(min(self._settings.n_cpu_moe, self._model.spec.layers + 1))))
        pattern = rf"blk\.({on_host})\.ffn_(up|down|gate|gate_up)_exps" if on_host else ""
        devices = np.array([*(gpu.handle for gpu in self._settings.gpus), 0], np.uintp).tobytes()
        arguments = (os.fsencode(path), pattern.encode(), devices, self._settings.n_gpu_layers, with_draft)
        if not (model := self._shim.call(Command.LOAD_MODEL, *arguments)):
            raise BadInput(f"llama.cpp cannot load {path}: {self._shim.errors()}")
        return model


class LlamaContext:
    """The trunk's or the draft's context, sized for the steps that it will take."""

    def __init__(self, shim: Shim, model: int, steps: Sequence[Step], settings: Settings, all_logits: bool) -> None:
        self._shim = shim
        self._sequence_of = {slot: index for index, slot in enumerate(sorted({step.slot for step in steps}))}
        self.sequences = len(self._sequence_of)
        # Builds from before `h_nextn` compute the final norm only for rows that give logits.
        self._all_logits = all_logits or "nextn" not in shim.hidden_symbol

        draft = steps[0].graph == "draft"
        rollback = 0 if draft else max(map(_snapshots, steps))
        batch = max(max(step.rows for step in steps) + 2, 2 * ALL_LOGITS, self.sequences)
        positions = max(batch, *(step.start + step.rows for step in steps))
        cells = self.sequences * (positions // 256 + 1) * 256
        outputs = batch if self._all_logits else max(ALL_LOGITS, self.sequences)
        threads, flash_attention = settings.threads, settings.flash_attention
        self._handle = shim.call(
            Command.NEW_CONTEXT, model, self.sequences, cells, batch, threads, flash_attention, outputs, rollback, draft
        )
        if not self._handle:
            raise BadInput(f"llama.cpp cannot make the {steps[0].graph}'s context: {shim.errors()}")

    def take(self, step: Step, fed: np.ndarray | None, visit: Callable[[GgmlNode], None]) -> None:
        """Run a step, calling `visit` on each computed node. Then drop the trunk rows that it does not keep."""
        sequence = self._sequence_of[step.slot]
        if step.graph == "draft" or step.start == 0:
            self._drop(sequence, step.start)
        # llama.cpp's snapshots reach back only to a step's first row.
        undone = step.graph == "trunk" and step.start and not step.keep
        if undone:
            self._shim.call(Command.SAVE_STATE, self._handle, sequence)
        self._decode(step, sequence, fed, visit)
        if undone and not self._shim.call(Command.RESTORE_STATE, self._handle, sequence):
            raise BadInput(f"llama.cpp could not restore its recurrent state: {self._shim.errors()}")
        if step.graph == "trunk" and step.keep < step.rows:
            self._drop(sequence, step.start + step.keep)

    def hidden_rows(self, rows: int, width: int) -> np.ndarray:
        """The last step's rows as llama.cpp's own server would get them to feed the draft."""
        self._shim.send(Command.HIDDEN_ROWS, self._handle, rows, width)
        hidden = self._shim.receive(rows * width, np.dtype(np.float32))
        self._shim.result()
        return hidden.reshape(rows, width)

    def _decode(self, step: Step, sequence: int, fed: np.ndarray | None, visit: Callable[[GgmlNode], None]) -> None:
        def on_node(fields: list[str]) -> None:
            visit(GgmlNode(self._shim, fields[1:]))
            self._shim.send(Command.NEXT_NODE)

        outputs = step.rows if self._all_logits else logit_rows(step)
        tokens, hidden = np.array(step.tokens, np.int32).tobytes(), b"" if fed is None else fed.tobytes()
        self._shim.send(Command.DECODE, self._handle, sequence, step.rows, step.start, outputs, tokens, hidden)
        if self._shim.result(on_node) != 0:
            raise BadInput(f"llama.cpp could not run it: {self._shim.errors()}")

    def _drop(self, sequence: int, position: int) -> None:
        if not self._shim.call(Command.REMOVE_ROWS, self._handle, sequence, position):
            raise BadInput(f"llama.cpp could not roll back to position {position}")


def _snapshots(step: Step) -> int:
    """The older recurrent states that a trunk step needs. Newer builds roll back only if every row has its own."""
    if step.keep in (0, step.rows):
        return 0
    if (rejected := step.rows - step.keep) > MAX_ROLLBACK:
        raise BadInput(f"a step rejects {rejected} rows, and a dump can roll back at most {MAX_ROLLBACK}")
    return step.rows - 1 if step.rows - 1 <= MAX_ROLLBACK else rejected
