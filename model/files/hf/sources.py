"""How to make each canonical tensor from a checkpoint's weights."""

from dataclasses import dataclass
from itertools import count, takewhile
from typing import Literal

import numpy as np

from tapgate.model.arch.architecture import Rows
from tapgate.model.arch.registry import ARCHITECTURES
from tapgate.model.files.hf.checkpoint import Checkpoint
from tapgate.model.files.hf.schemes import Weight
from tapgate.model.spec import Spec

_HALVES = {"gate_proj": 0, "up_proj": 1}


@dataclass(frozen=True)
class Tiling:
    """An axis that ends with the value heads, which a checkpoint groups by key head and GGUF tiles."""

    key_heads: int
    value_heads: int
    head_size: int

    def order(self, length: int) -> np.ndarray:
        """The checkpoint's position for each of GGUF's."""
        start = length - self.value_heads * self.head_size
        heads = np.arange(start, length).reshape(self.key_heads, -1, self.head_size)
        return np.concatenate([np.arange(start), heads.swapaxes(0, 1).ravel()])


@dataclass(frozen=True)
class Source:
    """The weights that a tensor of `shape` comes from, and what is done to them on the way."""

    names: tuple[str, ...]  # one, one for each expert, or those that are joined
    shape: tuple[int, ...]
    by_expert: bool = False
    half: int | None = None  # of each expert's rows, in a fused gate and up
    rows: Tiling | None = None
    columns: Tiling | None = None
    plus: float = 0.0
    negative_exp: bool = False
    picked: Rows | None = None  # of a matrix that holds other tensors too
    join: Literal["rows", "columns"] | None = None  # a table's shards, which may end with padding; or equal matrices

    @property
    def label(self) -> str:
        return self.names[0] + (f" and {len(self.names) - 1} more" if len(self.names) > 1 else "")

    def misfit(self, checkpoint: Checkpoint) -> str | None:
        """Why the checkpoint cannot supply this tensor."""
        shape = list(self.shape[1:] if self.by_expert else self.shape)
        if self.half is not None:
            shape[1] *= 2
        if self.picked:
            shape[0] = self.picked.height
        if self.join == "columns":
            shape[1] //= len(self.names)
        rows = 0
        for name in self.names:
            if name not in checkpoint.weights:
                return f"the checkpoint has no {name}"
            saved = list(checkpoint.weights[name].shape)
            if self.join == "rows":
                shape[0] = saved[0] if saved else 0
            if saved != shape:
                return f"{name} is {saved} in the checkpoint, and should be {shape}"
            rows += saved[0]
        if self.join == "rows" and rows < self.shape[0]:
            return f"{self.label} hold {rows:,} rows, and the table needs {self.shape[0]:,}"
        return None

    def locate(self, checkpoint: Checkpoint, expert: int) -> tuple[Weight, int | None]:
        """The weight that holds an expert, and its place there if that is a stack. Other tensors have expert 0."""
        if self.by_expert:
            return checkpoint.weights[self.names[expert]], None
        return checkpoint.weights[self.names[0]], expert if len(self.shape) == 3 else None

    def saved_rows(self, rows: np.ndarray) -> np.ndarray:
        """The rows of the saved matrix that hold these rows of ours."""
        if self.picked:
            return self.picked.indices()[rows]
        if self.rows:
            return self.rows.order(self.shape[-2])[rows]
        return rows + self.shape[-2] if self.half else rows


def source_of(name: str, shape: tuple[int, ...], spec: Spec, checkpoint: Checkpoint) -> Source:
    """The source of the canonical tensor `name`."""
    origin = ARCHITECTURES[spec.architecture].origin(name, spec)
    if len(shape) == 3:
        return _experts(origin.name, shape, checkpoint)
    if origin.sharded:
        return Source(_shards(origin.name, checkpoint), shape, join="rows")
    if origin.beside:
        return Source((origin.name, origin.beside), shape, join="columns")
    saved = next((name for name in (origin.name, *origin.otherwise) if name in checkpoint.weights), origin.name)
    tiling = Tiling(spec.key_heads, spec.value_heads, 1 if origin.per_head else spec.delta_dim)
    return Source(
        (saved,),
        shape,
        rows=tiling if origin.value_heads == "rows" else None,
        columns=tiling if origin.value_heads == "columns" else None,
        plus=1.0 if origin.plus_one and checkpoint.format != "mlx" else 0.0,
        negative_exp=origin.negative_exp,
        picked=origin.rows,
    )


def _shards(name: str, checkpoint: Checkpoint) -> tuple[str, ...]:
    names = (f"{name.removesuffix('.weight')}.shard_{index}.weight" for index in count())
    return tuple(takewhile(checkpoint.weights.__contains__, names)) or (name,)


def _experts(name: str, shape: tuple[int, ...], checkpoint: Checkpoint) -> Source:
    """Each layer may keep its experts one by one, stacked as MLX does, or stacked with gate and up fused."""
    prefix, _, part = name.rpartition(".")
    if f"{prefix}.0.{part}.weight" in checkpoint.weights:
        return Source(tuple(f"{prefix}.{expert}.{part}.weight" for expert in range(shape[0])), shape, by_expert=True)
    if (stacked := f"{prefix.removesuffix('experts')}switch_mlp.{part}.weight") in checkpoint.weights:
        return Source((stacked,), shape)
    return Source((f"{prefix}.{'gate_up_proj' if part in _HALVES else part}.weight",), shape, half=_HALVES.get(part))
