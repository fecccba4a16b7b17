"""Putting another engine's heads, states and windows in llama.cpp's order."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tapgate.refsets.errors import TapSetError
from tapgate.refsets.foreign.widths import (
    MIXED,
    PER_KEY_CHANNEL,
    PER_VALUE_CHANNEL,
    PER_VALUE_HEAD,
    Dimensions,
    in_delta_layer,
    row_width,
)
from tapgate.refsets.source import STATES, WINDOWS, stem_of

if TYPE_CHECKING:
    from torch import Tensor

CHOICES = {  # ours first
    "value_heads": ("tiled", "grouped"),
    "state": ("vk", "kv"),
    "conv_window": ("rows-first", "channels-first"),
    "query_gate": ("interleaved", "split"),
}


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

    def rows_first(self, tap: Tensor, name: str, spec: Dimensions, ranks: int = 1) -> Tensor:
        """One rank's array with its rows, or a conv window's inputs, before its heads and channels."""
        stem = stem_of(name)
        if stem in WINDOWS and self.conv_window == "channels-first" and in_delta_layer(name, spec):
            channels = row_width(name, spec, ranks)
            for inputs in (spec.conv_width - 1, spec.conv_width):
                if tap.numel() == channels * inputs or tap.shape[-2:] == (channels, inputs):
                    return tap.reshape(-1, channels, inputs).transpose(1, 2)
        if (stem in self.heads_first or name in self.heads_first) and tap.ndim >= 3:
            return tap.transpose(-3, -2)
        return tap

    def gates_interleaved(self, tap: Tensor, name: str, rows: int, spec: Dimensions, ranks: int = 1) -> Tensor:
        """One rank's array with each head's gate after its query."""
        split = self.query_gate == "split" and stem_of(name) in ("Qcur_full", "mtp_Qcur_full")
        if split and tap.numel() in (rows * row_width(name, spec), rows * row_width(name, spec, ranks)) and tap.numel():
            return tap.reshape(rows, 2, -1, spec.head_dim).transpose(1, 2).reshape(rows, -1)
        return tap

    def reordered(self, tap: Tensor, name: str, rows: int, spec: Dimensions) -> Tensor:
        """One step's whole tap, with its value heads, state and window in our order."""
        return self._delta(tap, stem_of(name), rows, spec) if in_delta_layer(name, spec) else tap

    def _delta(self, tap: Tensor, stem: str, rows: int, spec: Dimensions) -> Tensor:
        heads, dim, channels = spec.value_heads, spec.delta_dim, spec.conv_channels
        if stem in STATES and tap.numel() == heads * dim * dim:
            state = self._as_in_gguf(tap.reshape(1, -1), spec).reshape(heads, dim, dim)
            return state.transpose(1, 2).contiguous() if self.state == "kv" else state
        if stem in WINDOWS:
            rows = spec.conv_width - 1
            if tap.numel() in (rows * channels, (rows + 1) * channels):  # some engines keep one input more than needed
                tap = tap.reshape(-1, channels)[-rows:].contiguous()
        if stem in PER_KEY_CHANNEL and tap.numel() == rows * heads * dim:
            grouped = self.value_heads == "grouped" or spec.grouped_value_heads
            flat = tap.reshape(rows, -1)
            copies = (_tiled(flat, spec) if grouped else flat).reshape(rows, heads // spec.key_heads, -1)
            return copies[:, 0].contiguous() if bool((copies == copies[:, :1]).all()) else tap
        if self.value_heads == "tiled":
            return tap
        if stem in MIXED and tap.numel() == rows * channels:
            mixed = tap.reshape(rows, -1).clone()
            mixed[:, -heads * dim :] = self._as_in_gguf(mixed[:, -heads * dim :], spec).clone()
            return mixed
        if (stem in PER_VALUE_HEAD and tap.numel() == rows * heads) or (
            stem in PER_VALUE_CHANNEL and tap.numel() == rows * heads * dim
        ):
            return self._as_in_gguf(tap.reshape(rows, -1), spec)
        return tap

    def _as_in_gguf(self, flat: Tensor, spec: Dimensions) -> Tensor:
        """Where GGUF itself groups the value heads, so does every engine."""
        return flat if self.value_heads == "tiled" or spec.grouped_value_heads else _tiled(flat, spec)


def _tiled(flat: Tensor, spec: Dimensions) -> Tensor:
    """Grouped, value head h uses key head h div the ratio. Tiled, it uses h mod the key heads."""
    grouped = flat.reshape(len(flat), spec.key_heads, spec.value_heads // spec.key_heads, -1)
    return grouped.transpose(1, 2).reshape(len(flat), -1)
