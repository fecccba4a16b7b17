"""Which taps a node of llama.cpp's graph gives. Its names repeat or are missing, so some are told apart by op."""

from collections.abc import Callable, Iterator

import numpy as np

from tapgate.model.spec import Spec
from tapgate.refsets.steps import Step
from tapgate.tools.dump.node import Node

Found = tuple[str, Callable[[], np.ndarray]]  # a tap's name, and a way to read it in any shape that keeps its order

# The draft's nodes that have no name: their op, part of their first operand's name, and their tap.
_UNNAMED = (
    ("MUL_MAT", ".attn_k.weight", "mtp_Kcur_proj"),
    ("ROPE", "mtp_Qcur_normed-", "mtp_Qcur"),
    ("ROPE", "mtp_Kcur_normed-", "mtp_Kcur"),
    ("MUL", "mtp_attn_pregate-", "mtp_attn_gated"),
    ("MUL_MAT", ".ffn_gate_inp_shexp.weight", "shared_expert_gate"),
)


def taps_of(node: Node, step: Step, spec: Spec) -> Iterator[Found]:
    """The taps that this node could give. Most nodes give a name that nobody asks for."""
    return _draft_taps(node, step, spec) if step.graph == "draft" else _trunk_taps(node, step, spec)


def _trunk_taps(node: Node, step: Step, spec: Spec) -> Iterator[Found]:
    stem, layer, window = node.stem, node.layer, spec.conv_width - 1
    if stem == "Kcur" and node.op != "ROPE":
        yield f"Kcur_proj-{layer}", node.read
    elif stem == "Vcur" and node.op != "RESHAPE":
        return  # the same values come again, split by head
    elif stem == "conv_states":
        yield node.name, lambda: node.read().reshape(-1, window).T
    elif stem == "conv_input":
        yield f"conv_state_last-{layer}", lambda: node.read().reshape(-1, window + step.rows)[:, -window:].T
    elif stem not in ("new_state", "conv_state_last"):
        yield node.name, node.read
    # With rollback on, the outgoing state and conv window have no nodes of their own. The delta rule's result holds
    # the output rows and then the states, newest first.
    if stem == "attn_output" and (rule := node.viewed) and rule.op == "GATED_DELTA_NET":
        row = spec.value_heads * spec.delta_dim
        yield f"new_state-{layer}", lambda: rule.read_flat(step.rows * row, row * spec.delta_dim)


def _draft_taps(node: Node, step: Step, spec: Spec) -> Iterator[Found]:
    if node.name in ("h_nextn", "result_output"):
        yield f"draft.{node.name}", node.read
    elif node.stem == "wqkv":
        first, width = 2 * spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        yield f"mtp_Kcur_proj-{spec.layers}", lambda: node.read().reshape(step.rows, -1)[:, first : first + width]
    elif node.layer is not None:
        yield node.name, node.read
    else:
        for op, operand, stem in _UNNAMED:
            if node.op == op and operand in node.operand:
                yield f"{stem}-{spec.layers}", node.read
