"""Which taps a node of llama.cpp's graph gives. Names repeat, are missing or differ by build, so some go by op."""

import re
from collections.abc import Callable, Iterator

import numpy as np

from tapgate.model.spec import Spec
from tapgate.refsets.steps import Step
from tapgate.tools.dump.llama.node import GgmlNode

Found = tuple[str, Callable[[], np.ndarray]]  # a tap's name, and a way to read it in any shape that keeps its order

# The draft's nodes that have no name: their op, part of their first operand's name, and their tap.
_UNNAMED = (
    ("MUL_MAT", ".attn_k.weight", "mtp_Kcur_proj"),
    ("ROPE", "mtp_Qcur_normed-", "mtp_Qcur"),
    ("ROPE", "mtp_Kcur_normed-", "mtp_Kcur"),
    ("MUL", "mtp_attn_pregate-", "mtp_attn_gated"),
    ("MUL_MAT", ".ffn_gate_inp_shexp.weight", "shared_expert_gate"),
)
_STATE_CACHE = re.compile(r"cache_s_l(\d+)")
_OUTPUT_PROJECTION = re.compile(r"blk\.(\d+)\.ssm_out\.weight")


def taps_of(node: GgmlNode, step: Step, spec: Spec, sequences: int) -> Iterator[Found]:
    """The taps that this node could give. Most nodes give a name that nobody asks for."""
    if step.graph == "draft":
        yield from _draft_taps(node, step, spec)
    else:
        yield from _trunk_taps(node, step, spec)
        yield from _unnamed_delta_taps(node, spec, sequences)


def _trunk_taps(node: GgmlNode, step: Step, spec: Spec) -> Iterator[Found]:
    stem, layer, window = node.stem, node.layer, spec.conv_width - 1
    if stem == "Kcur" and node.op != "ROPE":
        yield f"Kcur_proj-{layer}", node.read
    elif stem == "Vcur" and node.op != "RESHAPE":
        return  # the same values come again, split by head
    elif stem == "conv_states":
        yield node.name, lambda: node.read().reshape(-1, window).T
    elif stem == "conv_input":
        yield f"conv_state_last-{layer}", lambda: node.read().reshape(-1, window + step.rows)[:, -window:].T
    elif stem in ("q_conv_predelta", "k_conv_predelta") and node.op == "REPEAT":
        yield node.name, node.first.read  # a backend with no fused delta rule repeats them for each value head
    elif stem == "h_pre_norm":
        yield f"l_out-{spec.layers - 1}", node.read
    elif stem == "result_norm" and node.op == "MUL":
        yield "h_nextn", node.read  # a build that names `h_nextn` gives this name to a selection of its rows
    elif stem not in ("new_state", "conv_state_last"):
        yield node.name, node.read


def _unnamed_delta_taps(node: GgmlNode, spec: Spec, sequences: int) -> Iterator[Found]:
    if node.op == "CPY" and node.first.op != "GET_ROWS" and (cache := _STATE_CACHE.fullmatch(node.viewed.name)):
        # The cache holds each sequence's newest state first, and then the older ones that a rollback returns to.
        size = spec.value_heads * spec.delta_dim**2
        if node.offset < sequences * size:
            yield f"new_state-{cache[1]}", lambda: node.read_first(size)
    projection = _OUTPUT_PROJECTION.search(node.first.name)
    if node.op == "MUL_MAT" and projection and "final_output" not in node.second.name:
        yield f"final_output-{projection[1]}", node.second.read


def _draft_taps(node: GgmlNode, step: Step, spec: Spec) -> Iterator[Found]:
    if node.name in ("h_nextn", "result_output"):
        yield f"draft.{node.name}", node.read
    elif node.name == "mtp_shared_head_norm" and node.op == "MUL":
        yield "draft.h_nextn", node.read
    elif node.stem == "h_pre_norm":
        yield f"mtp_post_ffn-{spec.layers}", node.read
    elif node.stem == "wqkv":
        first, width = 2 * spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        yield f"mtp_Kcur_proj-{spec.layers}", lambda: node.read().reshape(step.rows, -1)[:, first : first + width]
    elif node.layer is not None:
        yield node.name, node.read
    else:
        for op, operand, stem in _UNNAMED:
            if node.op == op and operand in node.first.name:
                yield f"{stem}-{spec.layers}", node.read
