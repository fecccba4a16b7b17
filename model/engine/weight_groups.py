"""Which tensors the engine keeps together. No torch: the plan and the loader both read this.

Matrices that share an input form a *stack*, and neighbours of one type in a stack are one *segment* of packed rows,
so that a single launch computes them all.
"""

import math
from dataclasses import dataclass
from itertools import groupby

from tapgate.kernels.formats.layouts import LAYOUTS
from tapgate.model.file import ModelFile
from tapgate.model.spec import Spec

ROUTED = ("gate_experts", "up_experts", "down_experts")


@dataclass(frozen=True)
class Segment:
    """Tensors of one type and width, row after row. Tensors that alias the same bytes get the same `key`."""

    key: str
    names: tuple[str, ...]
    type: str
    rows: int
    columns: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, LAYOUTS[self.type].row_words(self.columns)


@dataclass(frozen=True)
class Part:
    """A block's tensors, or those outside the blocks, under the names that the engine uses."""

    stacks: dict[str, tuple[Segment, ...]]
    vectors: dict[str, str]  # kept as float32


def is_recurrent(spec: Spec, index: int) -> bool:
    return index < spec.layers and spec.recurrent[index]


def _part(model: ModelFile, prefix: str, stacks: dict[str, str], vectors: dict[str, str]) -> Part:
    def segments(names: str) -> tuple[Segment, ...]:
        found = []
        for kind, run in groupby((f"{prefix}{name}.weight" for name in names.split()), lambda n: model.tensors[n].type):
            members = tuple(run)
            stored = [model.tensors[name] for name in members]
            rows = sum(math.prod(tensor.shape[:-1]) for tensor in stored)
            found.append(Segment("+".join(tensor.name for tensor in stored), members, kind, rows, stored[0].shape[-1]))
        return tuple(found)

    return Part({key: segments(names) for key, names in stacks.items()}, {k: prefix + v for k, v in vectors.items()})


def outer_part(model: ModelFile) -> Part:
    return _part(model, "", {"embedding": "token_embd", "head": "output"}, {"gain": "output_norm.weight"})


def draft_part(model: ModelFile) -> Part:
    stacks = {"embedding": "embed_tokens", "head": "shared_head_head", "fuse": "eh_proj"}
    vectors = {"gain": "shared_head_norm.weight", "embedding_gain": "enorm.weight", "hidden_gain": "hnorm.weight"}
    return _part(model, f"blk.{model.spec.layers}.nextn.", stacks, vectors)


def block_part(model: ModelFile, index: int) -> Part:
    vectors = {"mixer_gain": "attn_norm.weight", "ffn_gain": "post_attention_norm.weight"}
    if is_recurrent(model.spec, index):
        stacks = {"mixer_in": "attn_qkv attn_gate ssm_beta ssm_alpha", "mixer_out": "ssm_out"}
        vectors |= {"conv": "ssm_conv1d.weight", "dt": "ssm_dt.bias", "a": "ssm_a", "gain": "ssm_norm.weight"}
    else:
        stacks = {"mixer_in": "attn_q attn_k attn_v", "mixer_out": "attn_output"}
        vectors |= {"q_gain": "attn_q_norm.weight", "k_gain": "attn_k_norm.weight"}
    if model.spec.experts:
        stacks |= {"ffn_in": "ffn_gate_shexp ffn_up_shexp ffn_gate_inp ffn_gate_inp_shexp", "ffn_out": "ffn_down_shexp"}
        stacks |= dict(zip(ROUTED, ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"), strict=True))
    else:
        stacks |= {"ffn_in": "ffn_gate ffn_up", "ffn_out": "ffn_down"}
    return _part(model, f"blk.{index}.", stacks, vectors)
