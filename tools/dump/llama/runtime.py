"""llama.cpp as an engine that the dumper can drive."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import joblib

from tapgate.model.errors import Absent, BadInput
from tapgate.model.file import ModelFile
from tapgate.model.spec import Spec
from tapgate.refsets.source import Producer
from tapgate.refsets.steps import Step
from tapgate.tools.dump.engine import Progress, Session, cuda_index
from tapgate.tools.dump.llama.build import Build, find_build
from tapgate.tools.dump.llama.shim import LlamaGpu, Settings, Shim
from tapgate.tools.dump.llama.trunk_file import declares_draft, write_trunk

_MAX_THREADS = 16
_WITHOUT_SNAPSHOTS = ("qwen3next",)  # llama.cpp keeps no state for each row, so its server restores a saved one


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
    rolls_back = True

    def __post_init__(self) -> None:
        cuda_index(self.device)
        layers = self.n_gpu_layers
        if layers is not None and self.device != "auto" and (layers == 0) != (self.device == "cpu"):
            raise BadInput(f"-ngl {layers} contradicts --device {self.device}")

    def drafts(self, spec: Spec) -> bool:
        return self._found is None or self._found.has_draft_graph(spec.architecture)

    def replays(self, spec: Spec) -> bool:
        too_old = self._found is not None and "n_rs_seq" not in self._found.fields
        return too_old or spec.architecture in _WITHOUT_SNAPSHOTS

    @cached_property
    def _found(self) -> Build | None:
        """None without llama-cpp-python, so that steps can be listed where it is not installed."""
        with suppress(Absent):
            return find_build(self.folder)
        return None

    @contextmanager
    def start(self, model: ModelFile, steps: Sequence[Step], progress: Progress) -> Iterator[Session]:
        from tapgate.tools.dump.llama.session import LlamaSession  # imports torch

        model.require_gguf(self.name)
        build = find_build(self.folder)
        with closing(Shim(build)) as shim, tempfile.TemporaryDirectory(prefix="tapgate-") as scratch:
            if not self.drafts(model.spec) and declares_draft(model):
                progress("copying the trunk to a temporary file, because this build cannot load the MTP layer")
                model = replace(model, path=write_trunk(model, Path(scratch) / "trunk.gguf"))
            settings = self._settings(shim.gpus)
            producer = _producer(build, shim, settings)
            gpus = ", ".join(gpu.description for gpu in settings.gpus)
            progress(f"llama.cpp ({producer.build}) on {gpus or 'the CPU'}")
            if not gpus and (self.n_gpu_layers or self.n_cpu_moe):
                progress("-ngl and --n-cpu-moe have no effect without a GPU; --llama selects a build that has one")
            yield LlamaSession(shim, settings, producer, model, steps)

    def _settings(self, available: Sequence[LlamaGpu]) -> Settings:
        gpus = self._choose_gpus(available)
        return Settings(
            gpus=gpus,
            n_gpu_layers=(-1 if self.n_gpu_layers is None else self.n_gpu_layers) if gpus else 0,
            n_cpu_moe=self.n_cpu_moe if gpus else 0,
            flash_attention=self.flash_attention,
            threads=self.threads or min(joblib.cpu_count(), _MAX_THREADS),
        )

    def _choose_gpus(self, gpus: Sequence[LlamaGpu]) -> list[LlamaGpu]:
        index = cuda_index(self.device)
        if index is None:
            return [] if self.device == "cpu" or self.n_gpu_layers == 0 else list(gpus)
        cuda = [gpu for gpu in gpus if gpu.backend == "cuda"]
        if index >= len(cuda):
            raise Absent(
                f"no GPU {self.device}: this build of llama.cpp sees {len(cuda)} CUDA GPUs. --llama selects another"
            )
        return [cuda[index]]


def _producer(build: Build, shim: Shim, settings: Settings) -> Producer:
    backend = settings.gpus[0].backend if settings.gpus else "cpu"
    recorded = {
        "cards": [gpu.description for gpu in settings.gpus],
        "n_gpu_layers": settings.n_gpu_layers,
        "n_cpu_moe": settings.n_cpu_moe,
        "flash_attention": settings.flash_attention,
        "kv_type": "f16",
        "repacked_weights": False,
        "threads": settings.threads,
    }
    if backend == "cuda":
        recorded["cublas_compute_type"] = shim.environment["GGML_CUDA_CUBLAS_COMPUTE_TYPE"]
    return Producer("llama.cpp", ", ".join(filter(None, [build.package, shim.version])), backend, recorded)
