"""What a gate is asked to do."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tapgate.gates.server.target import ServerTarget
from tapgate.model.device import Device
from tapgate.model.file import ModelFile


def _silent(message: str) -> None:
    """Drop a progress line."""


@dataclass(frozen=True)
class Request:
    """The model, the device and the user's flags. `None` leaves a choice to the gate."""

    model: ModelFile
    device: Device
    refset: Path | None = None
    checkpoint: Path | None = None
    ctx: int | None = None
    parallel: int | None = None
    depth: int | None = None
    gpu_memory: int | None = None
    host_memory: int | None = None
    n_cpu_moe: int | None = None
    seed: int = 0
    progress: Callable[[str], None] = _silent
    server: ServerTarget | None = None
    awkward: Path | None = None  # a generated model with awkward sizes, for taps, schedule and mutants
    expert_cache: bool = False
