"""Taps as the gates see them, wherever they are kept."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from tapgate.refsets.errors import TapSetError
from tapgate.refsets.steps import ACTIVATION_PRECISIONS, Step

if TYPE_CHECKING:
    import torch

STATE_PRECISIONS = ("f32", "f16", "bf16")
KV_PRECISIONS = ("f32", "f16", "bf16", "q8_0")
PAIRINGS = ("zero-row", "shifted")


def _check_choice(what: str, value: str | None, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise TapSetError(f"{what} is {value!r}, not one of {', '.join(choices)}")


@dataclass(frozen=True)
class Precision:
    """What the producer rounds to. `None` is undeclared."""

    activations: str | None = None
    state: str | None = None
    kv: str | None = None

    def __post_init__(self) -> None:
        _check_choice("the activations' precision", self.activations, ACTIVATION_PRECISIONS)
        _check_choice("the state's precision", self.state, STATE_PRECISIONS)
        _check_choice("the KV cache's precision", self.kv, KV_PRECISIONS)


@dataclass(frozen=True)
class Producer:
    """The engine that made the taps."""

    name: str = "unknown"
    build: str = ""
    backend: str = ""  # for llama.cpp, "cpu" or "cuda"
    settings: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Info:
    """What taps declare about themselves. `None` is undeclared."""

    model: str | None = None  # the model's identity by content
    producer: Producer = field(default_factory=Producer)
    precision: Precision = field(default_factory=Precision)
    pairing: str | None = None
    layers: tuple[int, ...] | None = None  # only these were tapped; a tap of another layer is there as an input

    def __post_init__(self) -> None:
        _check_choice("pairing", self.pairing, PAIRINGS)


class TapSource(Protocol):
    """Steps and their taps, on disk and in memory alike."""

    @property
    def info(self) -> Info: ...

    @property
    def steps(self) -> Sequence[Step]: ...

    def names(self, step: int) -> Collection[str]:
        """The taps that this step holds."""

    def read(self, step: int, name: str) -> torch.Tensor:
        """One tap, rows first, in the type and on the device where it is kept. Do not write to it."""


def no_such_tap(step: int, name: str) -> TapSetError:
    return TapSetError(f"step {step} has no tap {name}")


class MemoryTaps:
    """A tap source that holds the tensors it is given, without copying them."""

    def __init__(self, info: Info | None = None) -> None:
        self.info = info or Info()
        self.steps: list[Step] = []
        self.taps: list[dict[str, torch.Tensor]] = []

    def add(self, step: Step, taps: Mapping[str, torch.Tensor]) -> int:
        """Append a step and return its index."""
        self.steps.append(step)
        self.taps.append(dict(taps))
        return len(self.steps) - 1

    def names(self, step: int) -> Collection[str]:
        return self.taps[step].keys()

    def read(self, step: int, name: str) -> torch.Tensor:
        if name not in self.taps[step]:
            raise no_such_tap(step, name)
        return self.taps[step][name]
