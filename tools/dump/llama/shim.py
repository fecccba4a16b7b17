"""The child process that runs llama.cpp. shim.c describes the protocol.

A process of its own keeps a build's libraries apart from torch's and from another build's, turns a failed assertion
into an error message, and gives all GPU memory back before the taps are judged.
"""

import os
import signal
import struct
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from tapgate.model.errors import Absent, BadInput
from tapgate.tools.dump.llama.build import Build, compiled_shim

Command = IntEnum(
    "Command", "LOAD_MODEL NEW_CONTEXT DECODE HIDDEN_ROWS REMOVE_ROWS SAVE_STATE RESTORE_STATE READ NEXT_NODE", start=0
)

_DEFAULTS = {
    "GGML_CUDA_DISABLE_GRAPHS": "1",  # a CUDA graph for each single node would only cost time
    "GGML_CUDA_CUBLAS_COMPUTE_TYPE": "f32",  # attention summed in f16 would blunt a reference on a long prompt
    "GGML_NO_BACKTRACE": "1",
}
_LOG_LINES = 4


@dataclass(frozen=True)
class LlamaGpu:
    """A GPU that the build can use."""

    handle: int
    backend: str  # "cuda", "vulkan" and so on
    description: str


@dataclass(frozen=True)
class Settings:
    """Where and how llama.cpp runs a model."""

    gpus: list[LlamaGpu]
    n_gpu_layers: int
    n_cpu_moe: int
    flash_attention: bool
    threads: int


class Shim:
    """A running shim. Handles of models, contexts and tensors are addresses in its memory."""

    def __init__(self, build: Build) -> None:
        executable = compiled_shim(build)
        self.environment = _DEFAULTS | dict(os.environ)
        for name in ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH"):  # or they could bring in another build's libraries
            self.environment[name] = os.pathsep.join(filter(None, [str(build.libraries), os.environ.get(name)]))
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        self._process = subprocess.Popen(
            [executable, build.backends],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=self.environment,
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout
        self.version = ""
        self.hidden_symbol = ""  # the function that turns on the hidden rows for the draft, if the build has one
        self.gpus: list[LlamaGpu] = []
        try:
            self.result(self._note_fact)
        except BadInput as error:
            self.close()
            raise Absent(f"cannot load llama.cpp from {build.libraries}: {error}") from None

    def _note_fact(self, fields: list[str]) -> None:
        match fields:
            case ["version", version]:
                self.version = version
            case ["hidden", symbol]:
                self.hidden_symbol = symbol
            case ["gpu", handle, backend, description]:
                self.gpus.append(LlamaGpu(int(handle), backend.lower(), description))

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for stream in (self._requests, self._replies, self._log):
            with suppress(BrokenPipeError):
                stream.close()

    def call(self, command: Command, *arguments: int | bytes) -> int:
        self.send(command, *arguments)
        return self.result()

    def send(self, command: Command, *arguments: int | bytes) -> None:
        parts = (
            struct.pack("q", len(argument)) + argument if isinstance(argument, bytes) else struct.pack("q", argument)
            for argument in (command, *arguments)
        )
        try:
            self._requests.write(b"".join(parts))
            self._requests.flush()
        except BrokenPipeError:
            raise self._stopped() from None

    def result(self, on_line: Callable[[list[str]], None] = lambda fields: None) -> int:
        """The number that ends a reply. `on_line` takes the fields of each line before it."""
        while line := self._replies.readline():
            fields = line.decode(errors="replace").removesuffix("\n").split("\t")
            if fields[0] == "ok":
                return int(fields[1])
            on_line(fields)
        raise self._stopped()

    def receive(self, count: int, dtype: np.dtype) -> np.ndarray:
        data = self._replies.read(count * dtype.itemsize)
        if len(data) != count * dtype.itemsize:
            raise self._stopped()
        return np.frombuffer(data, dtype)

    def errors(self) -> str:
        """The last errors that llama.cpp logged."""
        self._log.seek(0)
        lines = filter(None, map(str.strip, self._log.read().decode(errors="replace").splitlines()))
        return "; ".join(list(lines)[-_LOG_LINES:]) or "it gave no reason"

    def _stopped(self) -> BadInput:
        status = self._process.wait()
        cause = signal.strsignal(-status) if status < 0 else f"exit {status}"
        return BadInput(f"llama.cpp stopped ({cause}): {self.errors()}")
