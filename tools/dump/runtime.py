"""Loading a model into llama.cpp, and taking steps in one of its contexts."""

import ctypes
import os
import re
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tapgate.model.errors import Absent, BadInput
from tapgate.refsets.steps import Step
from tapgate.tools.dump.library import BufferOverride, Gpu, load_library
from tapgate.tools.dump.node import Node

ALL_LOGITS = 16  # a step of more rows gives only its last row's logits
MAX_ROLLBACK = 64  # llama.cpp keeps a whole recurrent state for each row that can be rejected

_MAX_LAYERS = 512
_DRAFT_CONTEXT = 1
_RECURRENT_ONLY = 1


@dataclass(frozen=True)
class Settings:
    """llama.cpp's flags. With no GPUs, nothing is offloaded."""

    cards: Sequence[Gpu] = ()
    n_gpu_layers: int = 0
    n_cpu_moe: int = 0
    flash_attention: bool = False
    threads: int = 1


def choose_settings(
    device: str, n_gpu_layers: int | None, n_cpu_moe: int, flash_attention: bool, threads: int | None
) -> Settings:
    """Resolve `--device` among llama.cpp's own GPUs. As in llama.cpp, a GPU takes every layer unless told not to."""
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d{1,9}))?", device)
    if not match:
        raise BadInput(f"unknown device {device!r}: use auto, cpu, cuda or cuda:N")
    if n_gpu_layers is not None and device != "auto" and (n_gpu_layers == 0) != (device == "cpu"):
        raise BadInput(f"-ngl {n_gpu_layers} contradicts --device {device}")
    cards = [] if device == "cpu" or n_gpu_layers == 0 else load_library().cards()
    if device.startswith("cuda"):
        cards, index = [card for card in cards if card.backend == "cuda"], int(match[1] or 0)
        if index >= len(cards):
            raise Absent(
                f"no GPU {device}: this build of llama.cpp sees {len(cards)} CUDA GPUs. "
                "LLAMA_CPP_LIB_PATH selects another build"
            )
        cards = [cards[index]]
    threads = threads or min(len(os.sched_getaffinity(0)), 16)
    if not cards:
        return Settings(flash_attention=flash_attention, threads=threads)
    return Settings(cards, -1 if n_gpu_layers is None else n_gpu_layers, n_cpu_moe, flash_attention, threads)


def logit_rows(step: Step) -> int:
    return step.rows if step.rows <= ALL_LOGITS else 1


class _Trap:
    """An exception cannot cross llama.cpp's frames, so it is kept until the call returns. So is Ctrl-C."""

    def __init__(self) -> None:
        self.error: BaseException | None = None

    def _interrupt(self, *_: object) -> None:
        self.error = KeyboardInterrupt()

    @contextmanager
    def armed(self) -> Iterator[None]:
        self.error = None
        usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        with ExitStack() as stack:
            if usual and threading.current_thread() is threading.main_thread():
                stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, self._interrupt))
            yield
        if self.error:
            raise self.error


@contextmanager
def loaded(path: Path, settings: Settings, draft: bool) -> Iterator[int]:
    """A model's handle. `draft` loads its NextN layer too."""
    library, trap = load_library(), _Trap()
    llama = library.llama
    devices = (ctypes.c_void_p * (len(settings.cards) + 1))(*(card.handle for card in settings.cards))
    on_host = "|".join(map(str, range(min(settings.n_cpu_moe, _MAX_LAYERS))))
    pattern = rf"blk\.({on_host})\.ffn_(up|down|gate|gate_up)_exps".encode()
    overrides = (BufferOverride * 2)(BufferOverride(pattern, library.ggml.ggml_backend_cpu_buffer_type()))
    go_on = llama.llama_progress_callback(lambda share, _: trap.error is None)

    params = llama.llama_model_default_params()
    params.devices = ctypes.addressof(devices)
    params.tensor_buft_overrides = ctypes.addressof(overrides) if on_host else None
    params.n_gpu_layers = settings.n_gpu_layers
    params.use_extra_bufts = False  # repacked weights take other kernels, with other rounding
    params.load_mtp = draft
    params.progress_callback = go_on
    with trap.armed():
        model = llama.llama_model_load_from_file(os.fsencode(path), params)
    if not model:
        raise BadInput(f"llama.cpp cannot load {path}: {library.complaint()}")
    try:
        yield model
    finally:
        llama.llama_model_free(model)


class Context:
    """The trunk's or the draft's context, sized for the steps that it will take."""

    def __init__(self, model: int, steps: Sequence[Step], settings: Settings) -> None:
        self._library = load_library()
        self._llama = llama = self._library.llama
        self._sequences = {slot: index for index, slot in enumerate(sorted({step.slot for step in steps}))}
        self._trap = _Trap()
        self._visit: Callable[[Node], None] = lambda node: None
        self._callback = llama.ggml_backend_sched_eval_callback(self._evaluated)

        draft = steps[0].graph == "draft"
        rollback = 0 if draft else max((step.rows - step.keep for step in steps if step.keep), default=0)
        if rollback > MAX_ROLLBACK:
            raise BadInput(f"a step rejects {rollback} rows, and a dump can roll back at most {MAX_ROLLBACK}")
        batch = max(max(step.rows for step in steps) + 2, 2 * ALL_LOGITS, len(self._sequences))
        positions = max(batch, *(step.start + step.rows for step in steps))

        params = llama.llama_context_default_params()
        params.n_seq_max = len(self._sequences)
        params.n_ctx = len(self._sequences) * (positions // 256 + 1) * 256
        params.n_batch = params.n_ubatch = batch
        params.n_outputs_max = max(ALL_LOGITS, len(self._sequences))
        params.n_rs_seq = rollback
        params.n_threads = params.n_threads_batch = settings.threads
        params.ctx_type = _DRAFT_CONTEXT if draft else 0
        params.flash_attn_type = int(settings.flash_attention)
        params.cb_eval = self._callback
        self._handle = llama.llama_init_from_model(model, params)
        if not self._handle:
            raise BadInput(f"llama.cpp cannot make the {steps[0].graph}'s context: {self._library.complaint()}")
        # Unmasked, the last layer computes every row, and not only those that give logits.
        self._library.ext.llama_set_embeddings_nextn(self._handle, True, False)
        self._memory = llama.llama_get_memory(self._handle)

    def close(self) -> None:
        self._llama.llama_free(self._handle)

    def take(self, step: Step, hidden: np.ndarray | None, visit: Callable[[Node], None]) -> None:
        """Run a step, calling `visit` on each computed node. Then drop the trunk rows that it does not keep."""
        sequence = self._sequences[step.slot]
        if step.graph == "draft" or step.start == 0:
            self._drop(sequence, step.start)
        # llama.cpp's snapshots reach back only to a step's first row.
        before = self._recurrent_state(sequence) if step.graph == "trunk" and step.start and not step.keep else None
        self._visit = visit
        with self._trap.armed():
            status = self._decode(step, sequence, hidden)
        if status != 0:
            raise BadInput(f"llama.cpp could not run it: {self._library.complaint()}")
        if before is not None:
            self._llama.llama_state_seq_set_data_ext(self._handle, before, len(before), sequence, _RECURRENT_ONLY)
        if step.graph == "trunk" and step.keep < step.rows:
            self._drop(sequence, step.start + step.keep)

    def _drop(self, sequence: int, position: int) -> None:
        if not self._llama.llama_memory_seq_rm(self._memory, sequence, position, -1):
            raise BadInput(f"llama.cpp could not roll back to position {position}")

    def _recurrent_state(self, sequence: int) -> Any:
        size = self._llama.llama_state_seq_get_size_ext(self._handle, sequence, _RECURRENT_ONLY)
        state = (ctypes.c_uint8 * size)()
        self._llama.llama_state_seq_get_data_ext(self._handle, state, size, sequence, _RECURRENT_ONLY)
        return state

    def _decode(self, step: Step, sequence: int, hidden: np.ndarray | None) -> int:
        rows, int32 = step.rows, ctypes.c_int32
        batch = self._llama.llama_batch()
        batch.n_tokens = rows
        batch.token = (int32 * rows)(*step.tokens)
        batch.pos = (int32 * (4 * rows))(*step.positions * 4)  # for each of M-RoPE's sections
        batch.n_seq_id = (int32 * rows)(*[1] * rows)
        batch.seq_id = (ctypes.POINTER(int32) * (rows + 1))(*[ctypes.pointer(int32(sequence))] * rows)
        batch.logits = (ctypes.c_int8 * rows)(*(row >= rows - logit_rows(step) for row in range(rows)))
        if hidden is not None:
            batch.embd = hidden.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        status = self._llama.llama_decode(self._handle, batch)
        self._llama.llama_synchronize(self._handle)
        return int(status)

    def _evaluated(self, address: int, asking: bool, _: object) -> bool:
        # Stopping at every node keeps llama.cpp from fusing, so values do not depend on which taps were chosen.
        if asking:
            return self._trap.error is None
        try:
            self._visit(Node(address))
        except BaseException as error:
            self._trap.error = self._trap.error or error
        return True  # stopping here would leave the graph's later parts to run on garbage
