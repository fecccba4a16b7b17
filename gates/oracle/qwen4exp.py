"""The qwen4exp model: qwen35moe's mixers and experts, with residual streams, an indexer and an n-gram embedding.

Read it from the top, after `qwen35.py`. The S residual streams lie side by side in one row.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import Tensor

from tapgate.gates.oracle import qwen35
from tapgate.gates.oracle.error.estimate import Estimate, concat
from tapgate.gates.oracle.graph.builder import Layer
from tapgate.gates.oracle.graph.history import Feed, Ngrams
from tapgate.gates.oracle.graph.nodes import Context, Node, OpKind, Role, Stage
from tapgate.gates.oracle.graph.sparse import BestBlocks, BlockKeys, SparseAttention
from tapgate.model.spec import Ngram, Spec


@cache
def stages(spec: Spec) -> tuple[Stage, ...]:
    """The trunk is two embeddings, a stack of blocks and a head. The draft is one more block, with its own head."""
    layer = Layer(spec, -1)
    embedded = layer.embed("model.input_embed", "token_embd.weight")
    x = layer.tap("hc_init", repeated, embedded, **as_streams(spec), role=Role.OUTPUT, kind=OpKind.EMBEDDING)
    ngrams = {spec.ngram.layer: ngram_embedding(layer, spec.ngram)} if spec.ngram else {}
    found = [layer.stage("the embedding", x, *ngrams.values())]

    for index in range(spec.layers):
        layer = Layer(spec, index)
        if index in ngrams:
            x = layer.add("ple_residual", x, layer.part("ngram", partial(ngram_update, embedded=ngrams[index]), x))
        x = block(layer, x)
        found.append(layer.stage(f"layer {index}", x))

    layer = Layer(spec, -1)
    hidden, logits = head(layer, x, "output_hc", "output.weight")
    found.append(layer.stage("the head", hidden, logits))

    if spec.has_draft:
        layer = Layer(spec, spec.layers)
        x = block(layer, draft_input(layer, hidden))
        found.append(layer.stage("the draft", x, *head(layer, x, "nextn.hc_head", "nextn.shared_head_head.weight")))
    return tuple(found)


def as_streams(spec: Spec) -> dict[str, Any]:
    """A tap's shape. Tests that go by head then go by stream."""
    return {"shape": spec.residual_width, "head_dim": spec.width}


def repeated(c: Context, x: Estimate) -> Estimate:
    """Every stream starts as the token's embedding."""
    return x.map(lambda row: row.repeat(1, c.spec.stream_count))


def block(layer: Layer, x: Node) -> Node:
    """A mixer and an FFN, each behind a hyper-connection."""
    spec = layer.spec
    if layer.is_draft or not spec.recurrent[layer.index]:
        attend = sparse_attention if spec.key_block(layer.index) else qwen35.dense_attention
        update = hyper_connection(layer, x, "hc_attn", "attention", partial(qwen35.gated_attention, attend=attend))
    else:
        update = hyper_connection(layer, x, "hc_attn", "deltanet", qwen35.gated_deltanet)  # its gate is a sigmoid here
    x = layer.add("attn_residual", x, update)
    update = hyper_connection(layer, x, "hc_ffn", "ffn", qwen35.mixture_of_experts)
    return layer.add("l_out", x, update, role=Role.PLAIN if layer.is_draft else Role.OUTPUT)


def hyper_connection(layer: Layer, x: Node, name: str, part: str, build: Callable[[Layer, Node], Node]) -> Node:
    """A part reads one mix of the streams. Each stream gains its result, times a weight between 0 and 2."""
    count, matrix = layer.spec.stream_count, f"{name}_inject.weight"

    def logits(c: Context, normed: Estimate) -> Estimate:
        return c.scaled(c.linear(normed, matrix), 1 / count)

    def update(c: Context, result: Estimate, inject: Estimate) -> Estimate:
        return c.math.multiply(result[:, None], c.scaled(c.math.sigmoid(inject), 2)[..., None]).flat()

    normed, mixed = mix_streams(layer, x, name, name, f"{name}_mixed")
    inject = layer.tap(f"{name}_inject", logits, normed, shape=count, head_dim=1, kind=OpKind.PROJECTION, weight=matrix)
    result = layer.part(part, build, mixed)
    return layer.tap(f"{name}_update", update, result, inject, shape=x.shape, role=Role.HIDDEN, part=part)


def mix_streams(layer: Layer, x: Node, name: str, weights: str, op: str) -> tuple[Node, Node]:
    """The normed streams, and their mean behind a sigmoid gate of low rank."""
    spec, up = layer.spec, f"{weights}_up.weight"
    assert spec.streams

    def gate_logits(c: Context, down: Estimate) -> Estimate:
        return c.linear(c.math.silu(c.scaled(down, 1 / spec.stream_count)), up)

    def gated_mean(c: Context, normed: Estimate, gate: Estimate) -> Estimate:
        return c.mean(c.math.multiply(normed, c.math.sigmoid(gate)).heads(spec.width))

    normed = stream_norm(layer, f"{name}_norm", x, f"{weights}_norm.weight")
    down = layer.linear(f"{name}_down", normed, f"{weights}_down.weight", spec.streams.rank)
    gate = layer.tap(f"{name}_gate", gate_logits, down, **as_streams(spec), kind=OpKind.PROJECTION, weight=up)
    return normed, layer.tap(op, gated_mean, normed, gate, shape=spec.width, kind=OpKind.STREAM_MIX)


def stream_norm(layer: Layer, op: str, x: Node, gain: str) -> Node:
    """Each stream is normed alone, and has gains of its own."""
    width = layer.spec.width
    fields: dict[str, Any] = {"head_dim": width, "kind": OpKind.NORM, "weight": gain}
    return layer.tap(op, lambda c, x: c.norm(x, c.weight(gain).unflatten(0, (-1, width))), x, **fields)


def head(layer: Layer, x: Node, weights: str, matrix: str) -> tuple[Node, Node]:
    """A last mix of the streams stands in for the final norm. The draft is fed the streams before it."""
    hidden = layer.tap("h_nextn", lambda c, x: c.math.handed_over(x), x, role=Role.OUTPUT, kind=OpKind.COPY)
    _, mixed = mix_streams(layer, hidden, "hc_head", weights, "result_norm")
    return hidden, layer.linear("result_output", mixed, matrix, layer.spec.vocab, role=Role.HEAD)


def draft_input(layer: Layer, trunk_hidden: Node) -> Node:
    """Each hidden stream is joined with the token's embedding, and one matrix projects them all."""
    spec, matrix = layer.spec, "nextn.eh_proj.weight"
    width, wide = spec.width, spec.residual_width

    def joined(c: Context, *parts: Estimate) -> Estimate:
        streams = [part.map(lambda x: x.unflatten(1, (-1, width)).expand(-1, spec.stream_count, -1)) for part in parts]
        return c.math.cast(concat(streams, 2)).flat()

    def projected(c: Context, both: Estimate) -> Estimate:
        return c.linear(both.map(lambda x: x.reshape(-1, 2 * width)), matrix).map(lambda y: y.reshape(-1, wide))

    embedded = layer.embed("mtp_tok_embd", "nextn.embed_tokens.weight")
    embedded = layer.norm("mtp_enorm", embedded, "nextn.enorm.weight")
    feed = Feed(wide, trunk=trunk_hidden.name, chain=layer.name("h_nextn"))
    hidden = layer.tap("mtp_h_input", feed, shape=wide, role=Role.CARRIED, kind=OpKind.COPY)
    if spec.conventions.draft_norm == "joint":  # the references disagree
        hidden = layer.norm("mtp_hnorm", hidden, "nextn.hnorm.weight")
    else:
        hidden = stream_norm(layer, "mtp_hnorm", hidden, "nextn.hnorm.weight")
    both = layer.tap("mtp_concat", joined, embedded, hidden, shape=2 * wide, kind=OpKind.COPY)
    return layer.tap("mtp_eh_proj", projected, both, **as_streams(spec), kind=OpKind.PROJECTION, weight=matrix)


def sparse_attention(layer: Layer, x: Node, q: Node, k: Node, v: Node) -> Node:
    """An indexer scores each whole block of keys. A row attends to its best blocks, and to the incomplete last one."""
    spec, size = layer.spec, layer.spec.key_block(layer.index)
    assert spec.indexer
    heads, dim, used = spec.indexer.heads, spec.indexer.dim, spec.indexer.budget // size

    def block_key(c: Context, keys: Estimate, first_position: Tensor) -> Estimate:
        normed = c.norm(c.mean(keys), c.weight("indexer.k_norm.weight"))
        return c.math.rope(normed.heads(dim), first_position, spec).flat()

    def rotated(c: Context, query: Estimate) -> Estimate:
        return c.math.rope(query.heads(dim), c.positions, spec).flat()

    query = layer.linear("indexer_q_proj", x, "indexer.q_proj.weight", heads * dim, head_dim=dim)
    query = layer.norm("indexer_q_normed", query, "indexer.q_norm.weight")
    query = layer.tap("indexer_q", rotated, query, kind=OpKind.ROPE)
    raw = layer.linear("indexer_k_raw", x, "indexer.k_proj.weight", dim, cached=True)
    pool = BlockKeys(raw.name, size, block_key)
    keys = layer.tap("indexer_pool_k_new", pool, raw, kind=OpKind.INDEXER, weight="indexer.k_norm.weight", cached=True)
    best = BestBlocks(keys.name, size, used)
    chosen = layer.tap("indexer_top_k", best, query, shape=used, role=Role.BLOCKS, kind=OpKind.INDEXER)
    reuses = spec.conventions.chain_blocks == "reused"
    attend = SparseAttention(k.name, v.name, blocks=chosen.name, size=size, chain_reuses=reuses)
    return layer.tap("attn_pregate", attend, q, kind=OpKind.ATTENTION)


def ngram_embedding(layer: Layer, ngram: Ngram) -> Node:
    """Each head hashes the last few tokens to one row of a huge table."""
    table = "per_layer_token_embd.weight"
    fields: dict[str, Any] = {"head_dim": ngram.dim, "role": Role.OUTPUT, "kind": OpKind.EMBEDDING, "weight": table}
    return layer.tap("ple_embd", Ngrams(ngram, table), shape=ngram.width, **fields)


def ngram_update(layer: Layer, x: Node, embedded: Node) -> Node:
    """The n-grams give one value, and a key for each stream. A stream takes as much of the value as its key fits."""
    spec, width = layer.spec, layer.spec.width
    assert spec.ngram

    def fit(c: Context, key: Estimate, query: Estimate) -> Estimate:
        score = c.scaled(c.math.total(c.math.multiply(key, query).heads(width)), width**-0.5)
        return c.math.sigmoid(c.math.signed_root(score))

    def gated_value(c: Context, value: Estimate, gate: Estimate) -> Estimate:
        return c.math.multiply(value[:, None], gate[..., None]).flat()

    key = layer.linear("ple_key", embedded, "ple_key.weight", spec.residual_width, head_dim=width)
    value = layer.linear("ple_value", embedded, "ple_value.weight", width)
    key = stream_norm(layer, "ple_key_normed", key, "ple_norm_key.weight")
    query = stream_norm(layer, "ple_query_normed", x, "ple_norm_query.weight")
    gate = layer.tap("ple_gate", fit, key, query, shape=spec.stream_count, head_dim=1)
    gated = layer.tap("ple_gated_value", gated_value, value, gate, **as_streams(spec))

    # A dilated conv adds what the rows before took.
    normed = stream_norm(layer, "ple_conv_normed", gated, "ple_norm_conv.weight")
    windows = ("ple_conv_states", "ple_conv_state_last")
    recent = layer.conv("ple_conv_raw", normed, "ple_conv1d.weight", spec.ngram.conv_width, windows, spec.ngram.size)
    return layer.add("ple_out", gated, layer.silu("ple_conv_out", recent))
