"""An adapter as an engine that the dumper can drive."""

import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from tapgate.model.errors import Absent, BadInput
from tapgate.model.file import ModelFile
from tapgate.model.spec import Spec
from tapgate.refsets.steps import Step
from tapgate.tools.adapters.adapter import Adapter
from tapgate.tools.dump.engine import Offer, Progress, cuda_index

_ADAPTERS = {
    "transformers": "tapgate.tools.adapters.transformers:TransformersAdapter",
    "mlx": "tapgate.tools.adapters.mlx:MlxAdapter",
}


def adapter_named(framework: str) -> type[Adapter]:
    """Each adapter imports its framework, so only the one that is needed is imported."""
    try:
        adapter: type[Adapter] = pkgutil.resolve_name(_ADAPTERS[framework])
    except ImportError as error:
        raise Absent(f"cannot load {framework}: {error} (pip install 'tapgate[{framework}]')") from None
    return adapter


def framework_of(network: Any) -> str:
    return "transformers" if isinstance(network, torch.nn.Module) else "mlx"


@dataclass(frozen=True)
class PythonEngine:
    """transformers or mlx. It loads the checkpoint, unless it is given a `network` that is already loaded."""

    framework: str
    device: str = "auto"
    dtype: str | None = None
    network: Any = None

    def __post_init__(self) -> None:
        cuda_index(self.device)

    @property
    def name(self) -> str:
        return adapter_named(self.framework).name

    @property
    def rolls_back(self) -> bool:
        return adapter_named(self.framework).rolls_back

    def drafts(self, spec: Spec) -> bool:
        return False

    def replays(self, spec: Spec) -> bool:
        return False

    @contextmanager
    def start(self, model: ModelFile, steps: Sequence[Step], progress: Progress) -> Iterator["AdapterSession"]:
        kind, network = adapter_named(self.framework), self.network
        if network is None:
            if not model.is_checkpoint:
                raise BadInput(f"{self.name} runs a checkpoint, and {model.path} is a GGUF file: give -m DIR")
            network = kind.load(model, self.device, self.dtype, progress)
        session = AdapterSession(kind(network, model.spec))
        progress(f"{session.producer.build}, in {session.precision.activations} on {session.producer.backend}")
        yield session


class AdapterSession:
    """A loaded model, with a cache for each slot."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._caches: dict[int, Any] = {}
        self.producer, self.precision = adapter.declare()

    def take(self, step: Step, fed: np.ndarray | None, offer: Offer) -> None:
        def emit(name: str, read: Callable[[], torch.Tensor]) -> None:
            offer(name, lambda: _to_numpy(read()))

        if step.start == 0:
            self._caches[step.slot] = self._adapter.new_cache()
        with self._adapter.hooks(emit):
            self._adapter.run(step, self._caches[step.slot])


def _to_numpy(tap: torch.Tensor) -> np.ndarray:
    return (tap.float() if tap.is_floating_point() else tap).numpy()
