"""Measurements, as every engine reports them."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

OURS, LLAMA_BENCH, LLAMA_SERVER = "tapgate", "llama-bench", "llama-server"
CACHED_SERVER = "llama-server, cached"  # with its own expert cache
SHARING_SERVER = "llama-server, cached, with CPU"  # and with some of that cache's misses computed on the CPU


@dataclass(frozen=True)
class Figure:
    """The median of some samples, with their range."""

    median: float
    low: float
    high: float
    samples: int

    @staticmethod
    def of(samples: Iterable[float]) -> "Figure":
        values = list(samples)
        return Figure(statistics.median(values), min(values), max(values), len(values))


@dataclass(frozen=True)
class Decode:
    """One case of decoding. The rate is the total over its slots."""

    engine: str
    context: int
    depth: int
    tokens_per_s: Figure
    pass_ms: Figure | None = None
    drafted: int = 0
    accepted: int = 0
    slots: int = 1
    sampled: bool = False  # with the model card's settings, or else greedy
    step_bytes: int | None = None  # the least that a plain step must move
    auto: bool = False  # each pass chose its own depth, up to `depth`
    cache_hit_rate: float | None = None  # of our expert cache

    @property
    def acceptance(self) -> float | None:
        return self.accepted / self.drafted if self.drafted else None


@dataclass(frozen=True)
class Prefill:
    """One whole prompt from position 0. `depth` is 0 without the draft."""

    engine: str
    tokens: int
    depth: int
    tokens_per_s: Figure


@dataclass(frozen=True)
class Load:
    """One engine's start."""

    setup: str
    n_cpu_moe: int
    chunk: int
    card_bytes: int
    host_bytes: int
    load_s: float
    warm_up_s: float  # compiling kernels or reading them from the cache, and capturing the first graph


@dataclass(frozen=True)
class KernelTime:
    """All launches of one kernel in one pass."""

    name: str
    launches: float
    us: float
    bytes: float | None  # None for a kernel that declares none


@dataclass(frozen=True)
class Profile:
    title: str
    kernels: list[KernelTime]  # slowest first


@dataclass(frozen=True)
class TypeRate:
    """One type's decode matmul, for one row."""

    type: str
    shape: tuple[int, int]
    bytes: int
    us: Figure


@dataclass
class Results:
    """Everything that one run measured."""

    model: str
    device: str
    prompts: str
    versions: dict[str, str] = field(default_factory=dict)
    copy_bytes_per_s: float = 0.0  # read plus written
    loads: list[Load] = field(default_factory=list)
    decode: list[Decode] = field(default_factory=list)
    prefill: list[Prefill] = field(default_factory=list)
    profiles: list[Profile] = field(default_factory=list)
    types: list[TypeRate] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def decodes(self, engine: str = OURS, **wanted: Any) -> list[Decode]:
        """The cases with these fields. Unless asked otherwise, they are greedy, with one slot and one depth."""
        wanted = {"engine": engine, "slots": 1, "sampled": False, "auto": False} | wanted
        return [case for case in self.decode if all(getattr(case, key) == value for key, value in wanted.items())]

    def one(self, engine: str = OURS, **wanted: Any) -> Decode | None:
        return next(iter(self.decodes(engine, **wanted)), None)

    def best_drafted(self, engine: str, context: int) -> Decode | None:
        drafted = [case for case in self.decodes(engine, context=context) if case.depth]
        return max(drafted, key=lambda case: case.tokens_per_s.median, default=None)

    def best_prefill(self, engine: str, tokens: int, draft: bool) -> Prefill | None:
        cases = [p for p in self.prefill if (p.engine, p.tokens, p.depth > 0) == (engine, tokens, draft)]
        return max(cases, key=lambda case: case.tokens_per_s.median, default=None)
