"""Faults in qwen4exp's own ops. A comment names the public report of each that has one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tapgate.gates.judge.diagnose.signatures.fault import STREAM_NORMS, Change, Fault, instead, rewired
from tapgate.gates.judge.diagnose.signatures.state import after_rejected_rows
from tapgate.gates.oracle import ops
from tapgate.gates.oracle.error.estimate import Estimate
from tapgate.gates.oracle.graph.history import committed
from tapgate.gates.oracle.graph.nodes import Context, Node, Op, Stage
from tapgate.gates.oracle.graph.sparse import SparseAttention
from tapgate.gates.oracle.graph.timeline import History, RowChunk
from tapgate.model.file import ModelFile
from tapgate.model.spec import Ngram


def _normed_together(node: Node, stage: Stage, model: ModelFile) -> Node:
    return replace(node, compute=lambda c, x: c.norm(x, c.weight(str(node.weight))))


def _undivided(right: Op, c: Context, x: Estimate) -> Estimate:
    return right(c, c.scaled(x, c.spec.stream_count))


def _oldest_first(windows: Tensor, ngram: Ngram) -> Tensor:
    """The first multiplier goes to the oldest token of each n-gram."""
    heads = []
    for size in range(2, ngram.size + 1):
        rows = ops.ngram_rows(torch.cat([windows[:, :size].flip(1), windows[:, size:]], 1), ngram)
        heads.append(rows.split(ngram.heads_per_size, 1)[size - 2])
    return torch.cat(heads, 1)


def _with_rejected_rows(chunk: RowChunk) -> History:
    last = after_rejected_rows(chunk)
    return (*chunk.earlier[:-1], last) if last else ()


def _lost_on_a_rewind(chunk: RowChunk) -> History:
    return chunk.earlier if committed(chunk) == after_rejected_rows(chunk) else ()


def _plain_sigmoid(right: Op, c: Context, key: Estimate, query: Estimate) -> Estimate:
    score = c.math.total(c.math.multiply(key, query).heads(c.spec.width))
    return c.math.sigmoid(c.scaled(score, c.spec.width**-0.5))


def _undilated(right: Op, c: Context, window: Estimate, x: Estimate) -> Estimate:
    weight = c.weight("ple_conv1d.weight")
    return c.math.conv(window[len(window.value) + 1 - weight.shape[1] :], x, weight)


def _only_own_row(positions: Tensor, size: int) -> Tensor:
    """Where a row is in the tail at all, the tail is that row alone."""
    return positions + (positions % size == size - 1)


def _tail_from(start: Callable[[Tensor, int], Tensor]) -> Change:
    change = rewired(lambda spec: {"tail_start": start})
    return lambda node, stage, model: change(node, stage, model) if isinstance(node.compute, SparseAttention) else None


def _rotated_at_the_end(node: Node, stage: Stage, model: ModelFile) -> Node:
    right: Any = node.compute
    wrong = replace(right, key=lambda c, keys, first: right.key(c, keys, first + right.size - 1))
    return replace(node, compute=wrong)


def _summed_heads(right: Op, c: Context, q: Estimate, *keys: Estimate) -> Estimate:
    return right(c, c.mean(q.heads(keys[0].value.shape[1])), *keys)


FAULTS = (
    Fault(  # Avarok-Cybersecurity/atlas#753
        "delta_gate_is_silu",
        ("final_output",),
        instead(lambda right, c, x, z: c.math.multiply(right(c, x, z), z)),
        possible=lambda spec: spec.delta_gate == "sigmoid",
    ),
    Fault("streams_normed_together", STREAM_NORMS, _normed_together),
    Fault(
        "stream_gates_not_divided",
        ("hc_attn_gate", "hc_ffn_gate", "hc_head_gate", "hc_attn_inject", "hc_ffn_inject"),
        instead(_undivided),
    ),
    Fault(  # local-inference-lab/b12x#332
        "ngram_multipliers_oldest_first", ("ple_embd",), rewired(lambda spec: {"rows": _oldest_first})
    ),
    Fault(  # ikawrakow/ik_llama.cpp#2460
        "ngram_tokens_lost_on_a_rewind", ("ple_embd",), rewired(lambda spec: {"earlier": _lost_on_a_rewind})
    ),
    Fault(  # jundot/omlx#3232
        "ngram_tokens_not_rolled_back", ("ple_embd",), rewired(lambda spec: {"earlier": _with_rejected_rows})
    ),
    Fault(  # jundot/omlx#3232 too
        "ngram_conv_not_rolled_back", ("ple_conv_states",), rewired(lambda spec: {"before": after_rejected_rows})
    ),
    Fault("ngram_gate_lacks_its_root", ("ple_gate",), instead(_plain_sigmoid)),
    Fault("ngram_conv_not_dilated", ("ple_conv_raw",), instead(_undilated)),
    *(
        replace(fault, selects=True)
        for fault in (
            Fault("attention_stays_dense", ("attn_pregate",), _tail_from(lambda positions, size: 0 * positions)),
            Fault("attention_drops_the_tail", ("attn_pregate",), _tail_from(_only_own_row)),
            Fault("block_keys_rotated_at_their_end", ("indexer_pool_k_new",), _rotated_at_the_end),
            Fault(  # Atlas-Inf/atlas#23
                "indexer_cache_not_rolled_back",
                ("indexer_pool_k_new",),
                rewired(lambda spec: {"earlier": _with_rejected_rows}),
            ),
            Fault("indexer_heads_summed_before_relu", ("indexer_top_k",), instead(_summed_heads)),
        )
    ),
)
