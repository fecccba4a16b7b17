"""Loading a model into llama.cpp, and taking steps in its contexts."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import joblib
import numpy as np

from tapgate.model.errors import Absent, BadInput
from tapgate.model.file import ModelFile
from tapgate.refsets.source import DeclaredPrecision, Producer
from tapgate.refsets.steps import Step
from tapgate.tools.dump.engine import ALL_LOGITS, Offer, Progress, cuda_index, logit_rows
from tapgate.tools.dump.llama.build import Build, find_build
from tapgate.tools.dump.llama.naming import taps_of
from tapgate.tools.dump.llama.node import GgmlNode
from tapgate.tools.dump.llama.shim import Command, LlamaGpu, Shim
from tapgate.tools.dump.llama.trunk_file import declares_draft, write_trunk

MAX_ROLLBACK = 64  # llama.cpp keeps a whole recurrent state for each row that can be rejected

_MAX_THREADS = 16


@dataclass(frozen=True)
class LlamaCpp:
    """A build and its flags. With no `folder` it is llama-cpp-python's. By default a GPU takes every layer."""

    folder: Path | None = None
    device: str = "auto"
    n_gpu_layers: int | None = None
    n_cpu_moe: int = 0
    flash_attention: bool = False
    threads: int | None = None

    name = "llama.cpp"

    def __post_init__(self) -> None:
        cuda_index(self.device)
        layers = self.n_gpu_layers
        if layers is not None and self.device != "auto" and (layers == 0) != (self.device == "cpu"):
            raise BadInput(f"-ngl {layers} contradicts --device {self.device}")

    @property
    def drafts(self) -> bool:
        return self._has("ctx_type")

    @property
    def rolls_back(self) -> bool:
        return self._has("n_rs_seq")

    def _has(self, field: str) -> bool:
        """Every release that the `dump` extra allows has them all, so steps can be planned without it."""
        return self.folder is None or field in find_build(self.folder).fields

    @contextmanager
    def start(self, model: ModelFile, steps: Sequence[Step], progress: Progress) -> Iterator["LlamaSession"]:
        model.require_gguf(self.name)
        build = find_build(self.folder)
        with closing(Shim(build)) as shim, tempfile.TemporaryDirectory(prefix="tapgate-") as scratch:
            if not self.drafts and declares_draft(model):
                progress("copying the trunk to a temporary file, because this build cannot load the MTP layer")
                model = replace(model, path=write_trunk(model, Path(scratch) / "trunk.gguf"))
            yield LlamaSession(self, build, shim, model, steps, progress)

    def choose_gpus(self, gpus: Sequence[LlamaGpu]) -> list[LlamaGpu]:
        index = cuda_index(self.device)
        if index is None:
            return [] if self.device == "cpu" or self.n_gpu_layers == 0 else list(gpus)
        cuda = [gpu for gpu in gpus if gpu.backend == "cuda"]
        if index >= len(cuda):
            raise Absent(
                f"no GPU {self.device}: this build of llama.cpp sees {len(cuda)} CUDA GPUs. --llama selects another"
            )
        return [cuda[index]]


class LlamaSession:
    """A model in llama.cpp, with a context for the trunk and one for the draft."""

    precision = DeclaredPrecision(activations="ggml", state="f32", kv="f16")

    def __init__(
        self, engine: LlamaCpp, build: Build, shim: Shim, model: ModelFile, steps: Sequence[Step], progress: Progress
    ) -> None:
        self._shim, self._spec = shim, model.spec
        self._gpus = engine.choose_gpus(shim.gpus)
        self._n_gpu_layers = (-1 if engine.n_gpu_layers is None else engine.n_gpu_layers) if self._gpus else 0
        self._n_cpu_moe = engine.n_cpu_moe if self._gpus else 0
        threads = engine.threads or min(joblib.cpu_count(), _MAX_THREADS)
        self.producer = self._producer(build, engine.flash_attention, threads)
        gpus = ", ".join(gpu.description for gpu in self._gpus)
        progress(f"llama.cpp ({self.producer.build}) on {gpus or 'the CPU'}")
        if not gpus and (engine.n_gpu_layers or engine.n_cpu_moe):
            progress("-ngl and --n-cpu-moe have no effect without a GPU; --llama selects a build that has one")

        trunk_steps, draft_steps = ([step for step in steps if step.graph == graph] for graph in ("trunk", "draft"))
        if draft_steps and not shim.hidden_symbol:
            raise BadInput("this build of llama.cpp has a draft, but gives its hidden rows by no call known to tapgate")
        self._drafting = bool(draft_steps)
        trunk = draft = self._load(model.path, with_draft=self._drafting and model.draft_path is None)
        if self._drafting and model.draft_path is not None:
            draft = self._load(model.draft_path, with_draft=True)
        self._contexts = {
            taken[0].graph: LlamaContext(shim, handle, taken, threads, engine.flash_attention)
            for handle, taken in ((trunk, trunk_steps), (draft, draft_steps))
            if taken
        }

    def take(self, step: Step, fed: np.ndarray | None, offer: Offer) -> np.ndarray | None:
        context = self._contexts[step.graph]

        def visit(node: GgmlNode) -> None:
            for name, read in taps_of(node, step, self._spec, context.sequences):
                offer(name, read)

        context.take(step, fed, visit)
        return context.hidden_rows(step.rows, self._spec.width) if self._drafting else None

    def _load(self, path: Path, with_draft: bool) -> int:
        on_host = "|".join(map(str, range(min(self._n_cpu_moe, self._spec.layers + 1))))
        pattern = rf"blk\.({on_host})\.ffn_(up|down|gate|gate_up)_exps" if on_host else ""
        devices = np.array([*(gpu.handle for gpu in self._gpus), 0], np.uintp).tobytes()
        arguments = (os.fsencode(path), pattern.encode(), devices, self._n_gpu_layers, with_draft)
        if not (model := self._shim.call(Command.LOAD_MODEL, *arguments)):
            raise BadInput(f"llama.cpp cannot load {path}: {self._shim.errors()}")
        return model

    def _producer(self, build: Build, flash_attention: bool, threads: int) -> Producer:
        backend = self._gpus[0].backend if self._gpus else "cpu"
        settings = {
            "cards": [gpu.description for gpu in self._gpus],
            "n_gpu_layers": self._n_gpu_layers,
            "n_cpu_moe": self._n_cpu_moe,
            "flash_attention": flash_attention,
            "kv_type": "f16",
            "repacked_weights": False,
            "threads": threads,
        }
        if backend == "cuda":
            settings["cublas_compute_type"] = self._shim.environment["GGML_CUDA_CUBLAS_COMPUTE_TYPE"]
        return Producer("llama.cpp", ", ".join(filter(None, [build.package, self._shim.version])), backend, settings)


class LlamaContext:
    """The trunk's or the draft's context, sized for the steps that it will take."""

    def __init__(self, shim: Shim, model: int, steps: Sequence[Step], threads: int, flash_attention: bool) -> None:
        self._shim = shim
        self._sequence_of = {slot: index for index, slot in enumerate(sorted({step.slot for step in steps}))}
        self.sequences = len(self._sequence_of)
        # Builds from before `h_nextn` compute the final norm only for rows that give logits.
        self._all_logits = "nextn" not in shim.hidden_symbol

        draft = steps[0].graph == "draft"
        rollback = 0 if draft else max(map(_snapshots, steps))
        batch = max(max(step.rows for step in steps) + 2, 2 * ALL_LOGITS, self.sequences)
        positions = max(batch, *(step.start + step.rows for step in steps))
        cells = self.sequences * (positions // 256 + 1) * 256
        outputs = batch if self._all_logits else max(ALL_LOGITS, self.sequences)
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
