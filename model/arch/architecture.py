"""What the readers of model files need to know of an architecture."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

import numpy as np

from tapgate.model.arch.keys import Keys
from tapgate.model.spec import Spec

Shapes = dict[str, tuple[int, ...]]  # by canonical name, which is GGUF's; rows first
Labelled = dict[str, tuple[str, Any]]


def split_name(name: str) -> tuple[int | None, str]:
    """`blk.3.attn_q.weight` is `(3, "attn_q")`, and `output.weight` is `(None, "output")`."""
    stem = name.removesuffix(".weight").removesuffix(".bias")
    if not stem.startswith("blk."):
        return None, stem
    _, layer, role = stem.split(".", 2)
    return int(layer), role


def in_block(layer: int, parts: Shapes) -> Shapes:
    return {f"blk.{layer}.{part}": shape for part, shape in parts.items()}


@dataclass(frozen=True)
class Rows:
    """The rows that a tensor takes, in order, from a fused matrix of `height` rows."""

    height: int
    runs: tuple[range, ...]

    def indices(self) -> np.ndarray:
        return np.concatenate([np.arange(run.start, run.stop) for run in self.runs])


def rows_of(sizes: tuple[int, ...], taken: tuple[int, ...], groups: int = 1) -> Rows:
    """A matrix has `groups` groups, each with parts of `sizes` rows. Take some parts, each from every group."""
    *starts, step = (0, *accumulate(sizes))
    firsts = [(group * step + starts[part], sizes[part]) for part in taken for group in range(groups)]
    return Rows(groups * step, tuple(range(first, first + size) for first, size in firsts))


@dataclass(frozen=True)
class Origin:
    """Where a Hugging Face checkpoint keeps a tensor, and what llama.cpp's converter does to it."""

    name: str  # of routed experts, the name that they would have as one stack, such as `mlp.experts.up_proj`
    otherwise: tuple[str, ...] = ()  # names to take, in order, if the checkpoint lacks that one
    plus_one: bool = False  # a norm's gains are saved less 1
    negative_exp: bool = False
    # The axis that ends with the value heads, which a checkpoint groups by key head and GGUF tiles.
    value_heads: Literal["rows", "columns"] | None = None
    per_head: bool = False  # that axis has one entry for each head, not one for each channel
    rows: Rows | None = None  # if the saved matrix holds other tensors too
    beside: str | None = None  # a second saved matrix, whose columns follow the first's
    sharded: bool = False  # `NAME.weight` may be saved in runs of rows, as `NAME.shard_0.weight` and so on


@dataclass(frozen=True)
class Architecture:
    """One value of `general.architecture`."""

    name: str
    model_types: tuple[str, ...]  # its names in config.json
    read_spec: Callable[[Keys], Spec]  # `has_draft` is false: that depends on the tensors
    outer_shapes: Callable[[Spec], Shapes]
    layer_shapes: Callable[[Spec], Shapes]
    draft_shapes: Callable[[Spec], Shapes]
    draft_fallbacks: Callable[[Spec], dict[str, str]]
    origin: Callable[[str, Spec], Origin]
    padded: tuple[str, ...] = ()  # tables that may end with rows that nothing reads
    # GGUF tensors of a block whose rows alternate between roles, and the rows of each role.
    interleaved: Callable[[Spec], dict[str, dict[str, Rows]]] = lambda spec: {}
    # Its own GGUF keys, from config.json and a checkpoint's integer tensors: what each is called there, and its value.
    config_keys: Callable[[Mapping[str, Any], Mapping[str, list[int]]], Labelled] = lambda config, integers: {}
    pre_tokenizer: str = "qwen35"
    has_rope_sections: bool = True  # its header gives M-RoPE's, which change nothing for text
