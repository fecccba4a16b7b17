"""Taps as the gates see them, wherever they are kept."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, Protocol

from tapgate.refsets.errors import TapSetError
from tapgate.refsets.steps import ACTIVATION_PRECISIONS, Step

if TYPE_CHECKING:
    import torch

STATE_PRECISIONS = ("f32", "f16", "bf16")
KV_PRECISIONS = ("f32", "f16", "bf16", "fp8", "q8_0", "q4_0")
ACCUMULATIONS = ("f32", "f16")
OP_PRECISIONS = ACTIVATION_PRECISIONS
PAIRINGS = ("zero-row", "shifted")

STATES = ("state_predelta", "new_state")  # the stems of a delta layer's state, before a step and after it
WINDOWS = ("conv_states", "conv_state_last")  # and of its conv window
LOGITS = {"trunk": "result_output", "draft": "draft.result_output"}  # by graph

OpPrecisions = Mapping[str, str] | Iterable[str | tuple[str, str]]


def _check_choice(what: str, value: str | None, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise TapSetError(f"{what} is {value!r}, not one of {', '.join(choices)}")


def stem_of(tap: str) -> str:
    """A tap's name without its layer."""
    return tap.partition("-")[0]


def op_precisions(given: OpPrecisions | None) -> tuple[tuple[str, str], ...]:
    """(pattern, type) pairs, from a mapping, from pairs, or from `PATTERN=TYPE` strings."""
    items = given.items() if isinstance(given, Mapping) else [given] if isinstance(given, str) else given or ()
    pairs = []
    for item in items:
        pattern, kind = item.rpartition("=")[::2] if isinstance(item, str) else item
        if not pattern or not kind:
            raise TapSetError(f"an op's precision is written PATTERN=TYPE, such as ffn_moe_*=f16, not {item!r}")
        _check_choice(f"the precision of {pattern!r}", kind, OP_PRECISIONS)
        pairs.append((pattern, kind))
    return tuple(pairs)


def precision_of_op(ops: Iterable[tuple[str, str]], name: str) -> str | None:
    """The type of the first pattern that matches a tap's name, with or without its layer."""
    stem = stem_of(name)
    return next((kind for pattern, kind in ops if fnmatchcase(name, pattern) or fnmatchcase(stem, pattern)), None)


@dataclass(frozen=True)
class DeclaredPrecision:
    """What the producer rounds to. `None` is undeclared."""

    activations: str | None = None
    state: str | None = None
    kv: str | None = None
    accumulation: str | None = None  # of the sums in matmuls
    ops: tuple[tuple[str, str], ...] = ()  # (pattern, type) for ops whose activations differ from the rest

    def __post_init__(self) -> None:
        _check_choice("the activations' precision", self.activations, ACTIVATION_PRECISIONS)
        _check_choice("the state's precision", self.state, STATE_PRECISIONS)
        _check_choice("the KV cache's precision", self.kv, KV_PRECISIONS)
        _check_choice("the precision of accumulation", self.accumulation, ACCUMULATIONS)
        object.__setattr__(self, "ops", op_precisions(self.ops))


Precision = DeclaredPrecision  # its name in the first release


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
    precision: DeclaredPrecision = field(default_factory=DeclaredPrecision)
    pairing: str | None = None
    layers: tuple[int, ...] | None = None  # only these were tapped; a tap of another layer is there as an input
    conventions: tuple[str, ...] = ()  # `NAME=VALUE`, for points on which the model's references disagree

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


@dataclass(frozen=True)
class Edited:
    """A source with some taps hidden, read under other names, or scaled."""

    source: TapSource
    renamed: Mapping[str, str | None]  # None hides a tap
    edit: Callable[[str, torch.Tensor], torch.Tensor] = lambda name, tap: tap

    @property
    def info(self) -> Info:
        return self.source.info

    @property
    def steps(self) -> Sequence[Step]:
        return self.source.steps

    def names(self, step: int) -> Collection[str]:
        return set(filter(None, (self.renamed.get(name, name) for name in self.source.names(step))))

    def read(self, step: int, name: str) -> torch.Tensor:
        held = self.source.names(step)
        saved = next((old for old, new in self.renamed.items() if new == name and old in held), name)
        return self.edit(name, self.source.read(step, saved))
