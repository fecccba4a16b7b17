"""Which node of llama.cpp's graph gives which tap, for each architecture.

Most nodes have their tap's name, and need no rule. The rest have no name, share one, or change it between builds.
"""

import numpy as np

from tapgate.tools.dump.llama.naming import GraphRules, NodeRule, NodeSizes
from tapgate.tools.dump.llama.node import GgmlNode, GgmlTensor


def _first_operand(node: GgmlNode, sizes: NodeSizes) -> np.ndarray:
    return node.first.read()


def _second_operand(node: GgmlNode, sizes: NodeSizes) -> np.ndarray:
    return node.second.read()


def _window_before(joined: GgmlTensor, sizes: NodeSizes) -> np.ndarray:
    """A conv's input holds, for each channel, the window that came in and then the step's rows."""
    return joined.read()[0, 0, :, : -sizes.rows].T


def _window_after(joined: GgmlTensor, sizes: NodeSizes) -> np.ndarray:
    return joined.read()[0, 0, :, sizes.rows :].T


def _state_size(sizes: NodeSizes) -> int:
    return sizes.spec.value_heads * sizes.spec.delta_dim**2


def _stores_newest_state(node: GgmlNode, sizes: NodeSizes) -> bool:
    """The cache holds each sequence's newest state first, and then the older ones that a rollback returns to."""
    return node.viewed.stem == "cache_s" and node.offset < sizes.sequences * _state_size(sizes)


def _newest_state(node: GgmlNode, sizes: NodeSizes) -> np.ndarray:
    return node.read_first(_state_size(sizes))


def _fused_keys(node: GgmlNode, sizes: NodeSizes) -> np.ndarray:
    first, width = 2 * sizes.spec.heads * sizes.spec.head_dim, sizes.spec.kv_heads * sizes.spec.head_dim
    return node.read().reshape(sizes.rows, -1)[:, first : first + width]


_DELTA = (
    NodeRule(None, name="conv_states|conv_state_last|new_state|final_output"),
    NodeRule("conv_states", ggml_op="SSM_CONV", read=lambda node, sizes: _window_before(node.first, sizes)),
    NodeRule("conv_state_last", ggml_op="SSM_CONV", read=lambda node, sizes: _window_after(node.first, sizes)),
    # An earlier copy into the cache moves other sequences' states.
    NodeRule("new_state", ggml_op="CPY", after="conv_output_silu", when=_stores_newest_state, read=_newest_state),
    NodeRule("final_output", ggml_op="MUL_MAT", first="ssm_out", read=_second_operand),
)
_ATTENTION = (
    NodeRule("Kcur_proj", name="Kcur", when=lambda node, sizes: node.op != "ROPE"),
    NodeRule(None, name="Vcur", when=lambda node, sizes: node.op != "RESHAPE"),  # it comes again, split by head
)

# qwen35 and qwen35moe

_QWEN35_TRUNK = (
    *_DELTA,
    *_ATTENTION,
    # A backend with no fused delta rule repeats q and k for each value head.
    *(NodeRule(op, name=op, ggml_op="REPEAT", read=_first_operand) for op in ("q_conv_predelta", "k_conv_predelta")),
    NodeRule("l_out", name="h_pre_norm"),
    NodeRule("h_nextn", name="result_norm", ggml_op="MUL"),  # newer builds give this name to a selection of its rows
)
_QWEN35_DRAFT = (
    NodeRule("Kcur_proj", ggml_op="MUL_MAT", first="attn_k"),
    NodeRule("Kcur_proj", name="wqkv", read=_fused_keys),
    NodeRule(None, name="mtp_Qcur|mtp_Kcur|[QKV]cur"),
    NodeRule("Qcur", ggml_op="ROPE", first="mtp_Qcur_normed"),
    NodeRule("Kcur", ggml_op="ROPE", first="mtp_Kcur_normed"),
    NodeRule("attn_gated", ggml_op="MUL", first="mtp_attn_pregate"),
    NodeRule("shared_expert_gate", ggml_op="MUL_MAT", first="ffn_gate_inp_shexp"),
    NodeRule("l_out", name="h_pre_norm"),
    NodeRule("h_nextn", name="mtp_shared_head_norm", ggml_op="MUL"),
)

# qwen3next


def _once_for_each_key_head(node: GgmlNode, sizes: NodeSizes) -> np.ndarray:
    return node.read().reshape(sizes.rows, sizes.spec.key_heads, -1, sizes.spec.delta_dim)[:, :, 0]


_QWEN3NEXT_TRUNK = (
    *_DELTA,
    *_ATTENTION,
    NodeRule("model.input_embed", name=r"model\.embed_tokens"),
    NodeRule("linear_attn_qkv_mixed", name="qkv_mixed"),  # in a file with `ssm_in`
    NodeRule("beta", name="b"),
    NodeRule("beta_sigmoid", ggml_op="UNARY", first=r"b|b-\d+ \(cont\)"),
    NodeRule("alpha", name="a"),
    *(NodeRule(op, name=op, read=_once_for_each_key_head) for op in ("q_conv_predelta", "k_conv_predelta")),
    NodeRule("h_nextn", name="result_norm", ggml_op="MUL"),
)

# qwen4exp

_UNNAMED = r"node_\d+"


def _down(product: GgmlNode, sizes: NodeSizes) -> np.ndarray:
    """The converter may stack a mixer's `down` and `inject` matrices."""
    assert sizes.spec.streams
    return product.read()[..., : sizes.spec.streams.rank]


def _inject(product: GgmlNode, sizes: NodeSizes) -> np.ndarray:
    """Builds differ on whether the node `hc_inject` is before this division or after it."""
    return product.read()[..., -sizes.spec.stream_count :] / sizes.spec.stream_count


def _stream_mixer(op: str, weights: str) -> tuple[NodeRule, ...]:
    return (
        NodeRule(f"{op}_norm", ggml_op="MUL", second=f"{weights}_norm"),
        NodeRule(f"{op}_down", ggml_op="MUL_MAT", first=f"{weights}_down(_inject)?", read=_down),
        NodeRule(f"{op}_inject", ggml_op="MUL_MAT", first=f"{weights}(_down)?_inject", read=_inject),
        NodeRule(f"{op}_gate", ggml_op="MUL_MAT", first=f"{weights}_up"),
    )


def _keys_of_completed_blocks(rope: GgmlNode, sizes: NodeSizes) -> np.ndarray:
    """llama.cpp pools a padded list of blocks, and rotates each to its first position."""
    block, keys = max(*sizes.spec.key_blocks, sizes.spec.draft_key_block), rope.read()[0, :, 0]
    tap = np.zeros((sizes.rows, keys.shape[1]), keys.dtype)
    last_rows = rope.second.read().ravel()[: len(keys)] + block - 1 - sizes.start
    rows, first = np.unique(last_rows, return_index=True)
    in_step = (rows >= 0) & (rows < sizes.rows)
    tap[rows[in_step]] = keys[first[in_step]]
    return tap


def _chosen_blocks(top_k: GgmlNode, sizes: NodeSizes) -> np.ndarray:
    """llama.cpp numbers the blocks of all sequences together. Those that a row cannot see score minus infinity."""
    assert sizes.spec.indexer
    visible = ~np.isneginf(top_k.first.read().reshape(sizes.rows, -1))
    numbers = np.where(visible, visible.cumsum(1, np.int32) - 1, -1)
    chosen = np.take_along_axis(numbers, top_k.read().reshape(sizes.rows, -1), 1)
    most = sizes.spec.indexer.budget // max(*sizes.spec.key_blocks, sizes.spec.draft_key_block)
    return np.pad(chosen, ((0, 0), (0, most - chosen.shape[1])), constant_values=-1)


_QWEN4EXP_BLOCK = (
    *_ATTENTION,
    *_stream_mixer("hc_attn", "hc_attn"),
    *_stream_mixer("hc_ffn", "hc_ffn"),
    NodeRule("hc_attn_mixed", name="hc_mixed", nth=0),
    NodeRule("hc_ffn_mixed", name="hc_mixed", nth=1),
    NodeRule("attn_residual", name="hc_combine", nth=0),
    NodeRule("indexer_q_proj", ggml_op="MUL_MAT", first=r"indexer\.q_proj"),
    NodeRule("indexer_q_normed", ggml_op="MUL", second=r"indexer\.q_norm"),
    NodeRule(None, name="indexer_pool_k_new|indexer_top_k"),  # an older graph chooses single keys under the second name
    NodeRule("indexer_pool_k_new", name=_UNNAMED, ggml_op="ROPE", read=_keys_of_completed_blocks),
    NodeRule("indexer_top_k", name="indexer_top_k", ggml_op="TOP_K", first="indexer_score", read=_chosen_blocks),
)
_QWEN4EXP_TRUNK = (
    *_DELTA,
    *_QWEN4EXP_BLOCK,
    *_stream_mixer("hc_head", "output_hc"),
    NodeRule("l_out", name="l_last"),
    NodeRule("ple_key", ggml_op="MUL_MAT", first="ple_key"),
    NodeRule("ple_value", ggml_op="MUL_MAT", first="ple_value"),
    *(NodeRule(f"ple_{part}_normed", ggml_op="MUL", second=f"ple_norm_{part}") for part in ("key", "query", "conv")),
    # The layer's second such node is the delta mixer's.
    NodeRule("ple_conv_states", ggml_op="CONCAT", first="conv_state_at", nth=0, read=_window_before),
    NodeRule("ple_conv_state_last", ggml_op="CONCAT", first="conv_state_at", nth=0, read=_window_after),
    NodeRule("ple_out", ggml_op="ADD", second="ple_conv_out"),
    NodeRule("ple_residual", name=_UNNAMED, ggml_op="ADD", first="l_last|hc_init"),
)
_QWEN4EXP_DRAFT = (
    *_QWEN4EXP_BLOCK,
    *_stream_mixer("hc_head", r"nextn\.hc_head"),
    NodeRule("l_out", name="hc_combine", nth=1),
    NodeRule("mtp_enorm", name="mtp_enorm", read=lambda node, sizes: node.read()[0, :, 0]),  # repeated for each stream
    NodeRule("mtp_concat", ggml_op="MUL_MAT", first=r"nextn\.eh_proj", read=_second_operand),
)

_QWEN35 = {"trunk": GraphRules(_QWEN35_TRUNK), "draft": GraphRules(_QWEN35_DRAFT)}
RULES: dict[str, dict[str, GraphRules]] = {
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35,
    "qwen3next": {"trunk": GraphRules(_QWEN3NEXT_TRUNK), "draft": GraphRules(_QWEN35_DRAFT, all_logits=True)},
    "qwen4exp": {
        "trunk": GraphRules(_QWEN4EXP_TRUNK, all_logits=True),
        "draft": GraphRules(_QWEN4EXP_DRAFT, all_logits=True),
    },
}
