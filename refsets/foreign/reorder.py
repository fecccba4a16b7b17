"""Putting another engine's heads, states and windows in llama.cpp's order."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from tapgate.refsets.errors import TapSetError

if TYPE_CHECKING:
    from torch import Tensor

CHOICES = {  # ours first
    "value_heads": ("tiled", "grouped"),
    "state": ("vk", "kv"),
    "conv_window": ("rows-first", "channels-first"),
    "query_gate": ("interleaved", "split"),
}

_STATES = ("state_predelta", "new_state")
_WINDOWS = ("conv_states", "conv_state_last")
_MIXED = ("linear_attn_qkv_mixed", "conv_output_raw", "conv_output_silu", *_WINDOWS)  # q, k, then v
_PER_HEAD = ("beta", "alpha", "beta_sigmoid", "a_softplus", "gate")
_PER_CHANNEL = ("z", "attn_output", "final_output")
_KEYS = ("q_conv_predelta", "k_conv_predelta")


class Dimensions(Protocol):
    """What this package needs to know of a model."""

    @property
    def width(self) -> int: ...
    @property
    def layers(self) -> int: ...
    @property
    def recurrent(self) -> tuple[bool, ...]: ...
    @property
    def heads(self) -> int: ...
    @property
    def head_dim(self) -> int: ...
    @property
    def key_heads(self) -> int: ...
    @property
    def value_heads(self) -> int: ...
    @property
    def delta_dim(self) -> int: ...
    @property
    def conv_width(self) -> int: ...
    @property
    def conv_channels(self) -> int: ...


@dataclass(frozen=True)
class Orders:
    """How an engine lays its taps out. A tap of the wrong size is passed on as it is, for the judge to refuse."""

    value_heads: str = "tiled"
    state: str = "vk"
    conv_window: str = "rows-first"
    query_gate: str = "interleaved"
    heads_first: tuple[str, ...] = ()  # stems of taps saved as [heads, rows, n]

    def __post_init__(self) -> None:
        for key, choices in CHOICES.items():
            if getattr(self, key) not in choices:
                raise TapSetError(f"{key!r} is {getattr(self, key)!r}, not one of {', '.join(choices)}")

    def read(self, read: Callable[[], Tensor], name: str, rows: int, spec: Dimensions) -> Tensor:
        """Read a tap, and reorder it."""
        tap, (stem, _, layer) = read(), name.partition("-")
        if (stem in self.heads_first or name in self.heads_first) and tap.ndim >= 3:
            tap = tap.transpose(-3, -2)
        if stem in ("Qcur_full", "mtp_Qcur_full"):
            split = self.query_gate == "split" and tap.numel() == rows * 2 * spec.heads * spec.head_dim
            return tap.reshape(rows, 2, spec.heads, -1).transpose(1, 2).reshape(rows, -1) if split else tap
        if layer in map(str, range(spec.layers)) and spec.recurrent[int(layer)]:
            return self._delta(tap, stem, rows, spec)
        return tap

    def _delta(self, tap: Tensor, stem: str, rows: int, spec: Dimensions) -> Tensor:
        heads, dim, channels = spec.value_heads, spec.delta_dim, spec.conv_channels
        if stem in _STATES and tap.numel() == heads * dim * dim:
            state = self._tiled(tap.reshape(1, -1), spec).reshape(heads, dim, dim)
            return state.transpose(1, 2).contiguous() if self.state == "kv" else state
        if stem in _WINDOWS:
            rows = spec.conv_width - 1
            if tap.numel() in (rows * channels, (rows + 1) * channels):  # some engines keep one input more than needed
                by_channel = self.conv_window == "channels-first"
                tap = (tap.reshape(channels, -1).T if by_channel else tap.reshape(-1, channels))[-rows:].contiguous()
        if stem in _KEYS and tap.numel() == rows * heads * dim:
            copies = self._tiled(tap.reshape(rows, -1), spec).reshape(rows, heads // spec.key_heads, -1)
            return copies[:, 0].contiguous() if bool((copies == copies[:, :1]).all()) else tap
        if self.value_heads == "tiled":
            return tap
        if stem in _MIXED and tap.numel() == rows * channels:
            mixed = tap.reshape(rows, -1).clone()
            mixed[:, -heads * dim :] = self._tiled(mixed[:, -heads * dim :], spec).clone()
            return mixed
        if (stem in _PER_HEAD and tap.numel() == rows * heads) or (
            stem in _PER_CHANNEL and tap.numel() == rows * heads * dim
        ):
            return self._tiled(tap.reshape(rows, -1), spec)
        return tap

    def _tiled(self, flat: Tensor, spec: Dimensions) -> Tensor:
        """Grouped, value head h uses key head h div the ratio. Tiled, it uses h mod the key heads."""
        if self.value_heads == "tiled":
            return flat
        grouped = flat.reshape(len(flat), spec.key_heads, spec.value_heads // spec.key_heads, -1)
        return grouped.transpose(1, 2).reshape(len(flat), -1)
