"""Sampling settings, and where each came from."""

import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from tapgate.model.errors import BadInput


@dataclass(frozen=True)
class _Setting:
    flag: str
    least: float
    most: float
    key: str | None = None  # under general.sampling


_SETTINGS = {
    "temperature": _Setting("--temp", 0, 1e6, "temp"),
    "top_k": _Setting("--top-k", -1, 2**31 - 1, "top_k"),
    "top_p": _Setting("--top-p", 0, 1, "top_p"),
    "min_p": _Setting("--min-p", 0, 1, "min_p"),
    "repeat_penalty": _Setting("--repeat-penalty", 1e-6, 1e6, "penalty_repeat"),
    "frequency_penalty": _Setting("--frequency-penalty", -1e6, 1e6),
    "presence_penalty": _Setting("--presence-penalty", -1e6, 1e6),
    "repeat_last_n": _Setting("--repeat-last-n", -1, 2**31 - 1, "penalty_last_n"),
    "seed": _Setting("--seed", 0, 2**63 - 1),
}
_PREFIX = "general.sampling."


@dataclass(frozen=True)
class Sampling:
    """llama.cpp's samplers in llama.cpp's order: penalties, top-k, top-p, min-p, temperature."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 and -1 are off
    top_p: float = 1.0
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repeat_last_n: int = 64  # tokens that the penalties look back on, the prompt's too; -1 is all
    seed: int = 0

    def __post_init__(self) -> None:
        for name, setting in _SETTINGS.items():
            _check(name, getattr(self, name), setting.flag)

    def __str__(self) -> str:
        """The flags that ask for these settings."""
        changed = (name for name in _SETTINGS if getattr(self, name) != getattr(Sampling, name))
        return " ".join(f"{_SETTINGS[name].flag} {getattr(self, name)}" for name in changed) or "--temp 0"

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    @property
    def penalises(self) -> bool:
        neutral = (self.repeat_penalty, self.frequency_penalty, self.presence_penalty) == (1, 0, 0)
        return self.repeat_last_n != 0 and not neutral


def _check(name: str, value: Any, origin: str) -> None:
    setting = _SETTINGS[name]
    whole = isinstance(getattr(Sampling, name), int)
    if isinstance(value, bool) or not isinstance(value, int if whole else int | float):
        raise BadInput(f"{origin} must be a {'whole ' * whole}number, not {repr(value)[:40]}")
    if not setting.least <= value <= setting.most:
        raise BadInput(f"{origin} must be from {setting.least} to {setting.most}, not {value}")


GREEDY = Sampling()
MODEL_CARD = Sampling(temperature=1.0, top_k=20, top_p=0.95, presence_penalty=1.5)


@dataclass(frozen=True)
class Resolved:
    """The settings in force."""

    sampling: Sampling
    sources: dict[str, str]  # for each field: "flag", "general.sampling.<key>" or "default"
    ignored: tuple[str, ...]  # the file's general.sampling keys that no sampler here reads

    def describe(self) -> str:
        values = ", ".join(
            f"{setting.flag[2:]} {getattr(self.sampling, name)} ({self.sources[name]})"
            for name, setting in _SETTINGS.items()
        )
        return f"{'greedy; ' * self.sampling.greedy}{values}"


def resolve(flags: Mapping[str, Any], metadata: Mapping[str, Any]) -> Resolved:
    """Take each setting from its flag, else from the file, else its default. A draw with no seed gets a fresh one."""
    values, sources = {}, dict.fromkeys((field.name for field in fields(Sampling)), "default")
    for name, setting in _SETTINGS.items():
        key = f"{_PREFIX}{setting.key}"
        if flags.get(name) is not None:
            values[name], sources[name] = flags[name], "flag"
        elif setting.key and key in metadata:
            value = metadata[key]
            if isinstance(value, float) and math.isfinite(value):
                value = float(f"{value:.7g}")  # stored as float32
            _check(name, value, f"the file's {key}, which {setting.flag} overrides,")
            values[name], sources[name] = value, key
    if "seed" not in values and values.get("temperature"):
        values["seed"] = secrets.randbits(32)
    known = {f"{_PREFIX}{setting.key}" for setting in _SETTINGS.values()}
    ignored = tuple(key for key in metadata if key.startswith(_PREFIX) and key not in known)
    return Resolved(Sampling(**values), sources, ignored)
