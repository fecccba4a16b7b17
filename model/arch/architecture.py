"""What the readers of model files need to know of an architecture."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tapgate.model.arch.keys import Keys
from tapgate.model.spec import Spec

Shapes = dict[str, tuple[int, ...]]  # by canonical name, which is GGUF's; rows first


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
class Origin:
    """Where a Hugging Face checkpoint keeps a tensor, and what llama.cpp's converter does to it."""

    name: str  # of routed experts, the name that they would have as one stack, such as `mlp.experts.up_proj`
    otherwise: tuple[str, ...] = ()  # names to take, in order, if the checkpoint lacks that one
    plus_one: bool = False  # a norm's gains are saved less 1
    negative_exp: bool = False
    # The axis that ends with the value heads, which a checkpoint groups by key head and GGUF tiles.
    value_heads: Literal["rows", "columns"] | None = None
    per_head: bool = False  # that axis has one entry for each head, not one for each channel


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
