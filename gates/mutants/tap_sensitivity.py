"""A change at each tap that no known fault reaches, so that every tap has been seen to fail.

An op with weights or a scale gets a fault in those. Any other op's recorded tap is edited, which is counted apart.
"""

from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

from tapgate.gates.mutants.gate_parts import FIRST_CHUNK, FIRST_DECODE, RECORDED, TapsPart
from tapgate.gates.mutants.inject import Injection, Original, add_one, corrupt_weights, misread_model, wrap_method
from tapgate.gates.mutants.models import MODELS, two_layers, with_spec
from tapgate.gates.mutants.mutant import Mutant
from tapgate.gates.oracle.graph.nodes import Node, OpKind, Role
from tapgate.gates.oracle.taps import tap_nodes
from tapgate.gates.taps.replay import Spool
from tapgate.gates.taps.required import engine_taps
from tapgate.model.spec import Spec
from tapgate.refsets.steps import Graph

STRAY_SHARE = 1e-3
MATMULS = (OpKind.PROJECTION, OpKind.ROUTER, OpKind.EXPERTS)


def _repeat_the_last_but_one(raw: np.ndarray) -> np.ndarray:
    raw[..., -1, :] = raw[..., -2, :]
    return raw


def _round_to_eight_bits(raw: np.ndarray) -> np.ndarray:
    return ((raw.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.uint8)


def edit_tap(tap: str, edit: Callable[[Tensor, Mapping[str, Tensor]], None]) -> Injection:
    """Call `edit(the tap's last row, the step's taps)` on a copy of the tap, whenever it is read."""

    def read(original: Original, spool: Spool, step: int, name: str) -> Tensor:
        values: Tensor = original(spool, step, name)
        if name == tap:
            values = values.clone()
            edit(values[-1], spool.taps[step])
        return values

    return wrap_method(Spool, "read", read)


def stray_value(tap: str, share: float) -> Injection:
    """The last row's largest value is off by a share of itself."""

    def edit(row: Tensor, taps: Mapping[str, Tensor]) -> None:
        row[torch.unravel_index(row.abs().argmax(), row.shape)] *= 1 + share

    return edit_tap(tap, edit)


def _runner_up(tap: str) -> Injection:
    def edit(chosen: Tensor, taps: Mapping[str, Tensor]) -> None:
        chosen[-1] = taps[tap.replace("topk", "probs")][-1].topk(len(chosen) + 1).indices[-1]

    return edit_tap(tap, edit)


def _mutant_at(node: Node) -> Mutant:
    tap, weight = node.name, f"blk.{node.name.partition('-')[2]}.{node.weight}"

    def mutant(ending: str, fault: str, inject: Injection, part: TapsPart) -> Mutant:
        name = f"{tap.replace('-', '_').replace('.', '_')}_{ending}"
        return Mutant(name, fault, tap, inject, part, model="two layers", edits_a_tap=part is RECORDED)

    if weight in two_layers().tensors and node.kind is OpKind.NORM:
        gain = two_layers().raw(weight)
        if np.array_equal(_round_to_eight_bits(gain), gain):
            return mutant("plus_one", "a plain gain gets a +1", corrupt_weights(add_one, weight), FIRST_CHUNK)
        inject = corrupt_weights(_round_to_eight_bits, weight)
        return mutant("bf16_gain", "a norm's gain is rounded to bf16", inject, FIRST_DECODE)
    if weight in two_layers().tensors and node.kind in MATMULS:
        if node.shape == (1,):
            return mutant(
                "zeros", "a gate's weights are never loaded", corrupt_weights(np.zeros_like, weight), FIRST_CHUNK
            )
        inject = corrupt_weights(_repeat_the_last_but_one, weight)
        return mutant("short_tile", "a matmul's last output repeats the one before it", inject, FIRST_CHUNK)
    if node.kind is OpKind.ATTENTION:
        inject = misread_model(lambda model: with_spec(model, attention_scale=model.spec.rope_dims**-0.5))
        return mutant("rotary_scale", "scores are scaled by the rotary width, not the head width", inject, FIRST_CHUNK)
    if node.role is Role.CHOICE:
        return mutant("runner_up", "one row's last choice is the next best expert", _runner_up(tap), RECORDED)
    fault = f"one value of one row is off by {STRAY_SHARE:.1%}"
    return mutant("stray_value", fault, stray_value(tap, STRAY_SHARE), RECORDED)


def op_of(tap: str, spec: Spec) -> tuple[str, str]:
    """A tap without its layer's number. Delta and attention layers give one name to two ops."""
    stem, _, layer = tap.partition("-")
    if layer == str(spec.layers):
        return "draft", stem
    return "delta" if stem == "attn_output" and spec.recurrent[int(layer)] else "trunk", stem


def mutants(others: Collection[Mutant]) -> Iterator[Mutant]:
    """One at the first tap of each op, unless one of the others is expected at that op."""
    spec, seen = two_layers().spec, {op_of(other.expected, MODELS[other.model]().spec) for other in others}
    graphs: tuple[Graph, ...] = ("trunk", "draft")
    for graph in graphs:
        given = engine_taps(spec, graph)
        for node in tap_nodes(spec, graph):
            if node.name in given and op_of(node.name, spec) not in seen:
                seen.add(op_of(node.name, spec))
                yield _mutant_at(node)
