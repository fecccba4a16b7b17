"""libllama and its ggml, as llama-cpp-python loads them."""

import ctypes
import functools
import importlib
import os
from collections import deque
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any

from tapgate.model.errors import Absent

_LOG_ERROR = 4
_GPU_TYPES = (1, 2)  # ggml's GPU and integrated GPU

# Looked up through libllama's own handle, so that they are the ggml that it was linked with.
_GGML: dict[str, tuple[Any, list[Any]]] = {
    "ggml_version": (c_char_p, []),
    "ggml_commit": (c_char_p, []),
    "ggml_op_name": (c_char_p, [c_int]),
    "ggml_backend_tensor_get": (None, [c_void_p, c_void_p, c_size_t, c_size_t]),
    "ggml_backend_cpu_buffer_type": (c_void_p, []),
    "ggml_backend_dev_count": (c_size_t, []),
    "ggml_backend_dev_get": (c_void_p, [c_size_t]),
    "ggml_backend_dev_type": (c_int, [c_void_p]),
    "ggml_backend_dev_description": (c_char_p, [c_void_p]),
    "ggml_backend_dev_backend_reg": (c_void_p, [c_void_p]),
    "ggml_backend_reg_name": (c_char_p, [c_void_p]),
}


@dataclass(frozen=True)
class Gpu:
    """A GPU that this build of llama.cpp can use."""

    handle: int
    backend: str  # "cuda"
    description: str


class Library:
    """`llama` and `ext` are llama-cpp-python's bindings; `ggml` has what they leave out."""

    def __init__(self) -> None:
        # A CUDA graph for each single node would only cost time.
        os.environ.setdefault("GGML_CUDA_DISABLE_GRAPHS", "1")
        # By default cuBLAS would add up attention's values in f16, which blunts a reference on a long prompt.
        self.cublas_compute_type = os.environ.setdefault("GGML_CUDA_CUBLAS_COMPUTE_TYPE", "f32")
        try:
            self.llama: Any = importlib.import_module("llama_cpp")
            self.ext: Any = importlib.import_module("llama_cpp.llama_cpp_ext")
            self.ggml: Any = self.ext._lib
            for name, (result, arguments) in _GGML.items():
                function = getattr(self.ggml, name)
                function.restype, function.argtypes = result, arguments
        except (ImportError, OSError, RuntimeError, AttributeError) as error:
            chosen = os.environ.get("LLAMA_CPP_LIB_PATH")
            advice = f"LLAMA_CPP_LIB_PATH is {chosen!r}" if chosen else "pip install llama-cpp-python==0.3.36"
            raise Absent(f"cannot load llama.cpp: {error} ({advice})") from None
        self._errors: deque[str] = deque(maxlen=4)
        self._log = self.llama.llama_log_callback(self._note)
        self.llama.llama_log_set(self._log, None)
        self.llama.llama_backend_init()

    def _note(self, level: int, text: bytes, _: object) -> None:
        if level == _LOG_ERROR:
            self._errors.append(text.decode(errors="replace").strip())

    def complaint(self) -> str:
        """The errors that llama.cpp has logged since this was last called."""
        text = "; ".join(filter(None, self._errors))
        self._errors.clear()
        return text or "it gave no reason"

    @property
    def build(self) -> str:
        version, commit = self.ggml.ggml_version().decode(), self.ggml.ggml_commit().decode()
        return f"llama-cpp-python {self.llama.__version__}, ggml {version} ({commit})"

    def cards(self) -> list[Gpu]:
        ggml = self.ggml
        devices = [ggml.ggml_backend_dev_get(index) for index in range(ggml.ggml_backend_dev_count())]
        return [
            Gpu(
                device,
                ggml.ggml_backend_reg_name(ggml.ggml_backend_dev_backend_reg(device)).decode().lower(),
                ggml.ggml_backend_dev_description(device).decode(),
            )
            for device in devices
            if ggml.ggml_backend_dev_type(device) in _GPU_TYPES
        ]


@functools.cache
def load_library() -> Library:
    return Library()


class BufferOverride(ctypes.Structure):
    """`llama_model_tensor_buft_override`."""

    _fields_ = (("pattern", c_char_p), ("buffer_type", c_void_p))
