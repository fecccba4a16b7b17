"""The qwen35 and qwen35moe models: each tap as a function of earlier taps, weights and earlier rows.

Read it from the top. Tap names are llama.cpp's, weight names are GGUF's, and `ops.py` has the formulas. A `Node` stands
for one row of a tap, and an `Estimate` for the values of many rows. `c` is the `Context` that an op runs in.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor

from tapgate.gates.oracle import ops
from tapgate.gates.oracle.error.estimate import Estimate
from tapgate.gates.oracle.graph.builder import Layer
from tapgate.gates.oracle.graph.history import DeltaRule, Feed
from tapgate.gates.oracle.graph.nodes import Context, Node, OpKind, Role, Stage
from tapgate.model.spec import Spec


@cache
def stages(spec: Spec) -> tuple[Stage, ...]:
    """The trunk is an embedding, a stack of blocks and a head. The draft is one more block, with a head of its own."""
    layer = Layer(spec, -1)
    x = layer.embed("model.input_embed", "token_embd.weight", role=Role.OUTPUT)
    found = [layer.stage("the embedding", x)]

    for index in range(spec.layers):
        layer = Layer(spec, index)
        x = block(layer, x)
        found.append(layer.stage(f"layer {index}", x))

    layer = Layer(spec, -1)
    hidden, logits = head(layer, x, "output_norm.weight", "output.weight")
    found.append(layer.stage("the head", hidden, logits))

    if spec.has_draft:
        layer = Layer(spec, spec.layers)
        x = block(layer, draft_input(layer, hidden))
        outputs = head(layer, x, "nextn.shared_head_norm.weight", "nextn.shared_head_head.weight")
        found.append(layer.stage("the draft", x, *outputs))
    return tuple(found)


def block(layer: Layer, x: Node) -> Node:
    """A mixer and an FFN. Each reads the normed residual stream, and adds its result to it."""
    spec = layer.spec
    normed = layer.norm("attn_norm", x, "attn_norm.weight")
    if layer.is_draft or not spec.recurrent[layer.index]:
        mixed = layer.part("attention", gated_attention, normed)
    else:
        mixed = layer.part("deltanet", gated_deltanet, normed)
    x = layer.add("attn_residual", x, mixed)

    normed = layer.norm("attn_post_norm", x, "post_attention_norm.weight")
    out = layer.part("ffn", mixture_of_experts if spec.experts else mlp, normed)
    return layer.add("l_out", x, out, role=Role.PLAIN if layer.is_draft else Role.OUTPUT)


def head(layer: Layer, x: Node, gain: str, matrix: str) -> tuple[Node, Node]:
    hidden = layer.norm("h_nextn", x, gain, role=Role.OUTPUT)
    return hidden, layer.linear("result_output", hidden, matrix, layer.spec.vocab, role=Role.HEAD)


def draft_input(layer: Layer, trunk_hidden: Node) -> Node:
    """A token's embedding, joined with the hidden row that predicted it. That row is taken after the final norm."""
    width = layer.spec.width
    embedded = layer.embed("mtp_tok_embd", "nextn.embed_tokens.weight")
    embedded = layer.norm("mtp_enorm", embedded, "nextn.enorm.weight")
    feed = Feed(width, trunk=trunk_hidden.name, chain=layer.name("h_nextn"))
    hidden = layer.tap("mtp_h_input", feed, shape=width, role=Role.CARRIED, kind=OpKind.COPY)
    hidden = layer.norm("mtp_hnorm", hidden, "nextn.hnorm.weight")
    both = layer.tap(
        "mtp_concat", lambda c, *parts: c.math.join(parts), embedded, hidden, shape=2 * width, kind=OpKind.COPY
    )
    return layer.linear("mtp_eh_proj", both, "nextn.eh_proj.weight", width)


def gated_deltanet(layer: Layer, x: Node) -> Node:
    """Linear attention. Each value head keeps a matrix that maps keys to values, and corrects it at every token."""
    spec = layer.spec
    heads, dim, keys = spec.value_heads, spec.delta_dim, spec.key_heads * spec.delta_dim

    def softplus(c: Context, alpha: Estimate) -> Estimate:
        return c.math.softplus(c.math.add(alpha, Estimate.exact(c.weight("ssm_dt.bias"))))

    def log_decay(c: Context, step: Estimate) -> Estimate:
        return c.math.multiply(step, c.math.parameter(c.weight("ssm_a")))  # ssm_a is -exp(A_log)

    def unit_heads(c: Context, x: Estimate) -> Estimate:
        return c.math.l2_norm(x.heads(dim), spec.eps).flat()

    def gated_norm(c: Context, x: Estimate, z: Estimate) -> Estimate:
        activation = {"silu": c.math.silu, "sigmoid": c.math.sigmoid}[spec.delta_gate]
        return c.math.multiply(c.norm(x, c.weight("ssm_norm.weight")), activation(z))

    qkv = layer.linear("linear_attn_qkv_mixed", x, "attn_qkv.weight", spec.conv_channels, head_dim=dim)
    z = layer.linear("z", x, "attn_gate.weight", heads * dim, head_dim=dim)

    # For each head, beta is how strongly this token is written, and exp(gate) is how much of the state is kept.
    beta = layer.sigmoid("beta_sigmoid", layer.linear("beta", x, "ssm_beta.weight", heads, head_dim=1))
    alpha = layer.linear("alpha", x, "ssm_alpha.weight", heads, head_dim=1)
    step = layer.tap("a_softplus", softplus, alpha, weight="ssm_dt.bias")
    gate = layer.tap("gate", log_decay, step, kind=OpKind.DECAY, weight="ssm_a")

    # A short conv mixes each channel of q, k and v with the rows before it. Then q and k get unit length.
    windows = ("conv_states", "conv_state_last")
    qkv = layer.conv("conv_output_raw", qkv, "ssm_conv1d.weight", spec.conv_width, windows)
    qkv = layer.silu("conv_output_silu", qkv)
    unit: dict[str, Any] = {"shape": keys, "head_dim": dim, "kind": OpKind.L2_NORM}
    q = layer.tap("q_conv_predelta", lambda c, qkv: unit_heads(c, qkv[:, :keys]), qkv, **unit)
    k = layer.tap("k_conv_predelta", lambda c, qkv: unit_heads(c, qkv[:, keys : 2 * keys]), qkv, **unit)

    # v is the rest of qkv. There are more value heads than key heads, and GGUF tiles them, except in qwen3next.
    rule = DeltaRule(share_heads=ops.group_heads if spec.grouped_value_heads else ops.tile_heads)
    out = layer.delta_rule("attn_output", rule, q, k, qkv, gate, beta, state_in="state_predelta", state_out="new_state")
    out = layer.tap("final_output", gated_norm, out, z, kind=OpKind.NORM, weight="ssm_norm.weight")
    return layer.linear("linear_attn_out", out, "ssm_out.weight", spec.width)


def dense_attention(layer: Layer, x: Node, q: Node, k: Node, v: Node) -> Node:
    return layer.attention("attn_pregate", q, k, v)


def gated_attention(layer: Layer, x: Node, attend: Callable[..., Node] = dense_attention) -> Node:
    """Grouped-query attention, with normed queries and keys, partial RoPE, and a sigmoid gate on the output."""
    spec = layer.spec
    dim, queries, cached = spec.head_dim, spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim

    # Each head of the query projection holds its query, then its gate.
    def normed_query(c: Context, full: Estimate) -> Estimate:
        return c.norm(full.heads(dim)[:, 0::2].flat(), c.weight("attn_q_norm.weight"))

    def output_gate(c: Context, full: Estimate) -> Estimate:
        return c.math.sigmoid(full.heads(dim)[:, 1::2].flat())

    full = layer.linear("Qcur_full", x, "attn_q.weight", 2 * queries, head_dim=dim)
    k = layer.linear("Kcur_proj", x, "attn_k.weight", cached, head_dim=dim)
    v = layer.linear("Vcur", x, "attn_v.weight", cached, head_dim=dim, cached=True)
    q = layer.tap(
        "Qcur_normed", normed_query, full, shape=queries, head_dim=dim, kind=OpKind.NORM, weight="attn_q_norm.weight"
    )
    k = layer.norm("Kcur_normed", k, "attn_k_norm.weight")
    q = layer.rope("Qcur", q)
    k = layer.rope("Kcur", k, cached=True)
    out = attend(layer, x, q, k, v)
    gate = layer.tap("gate_sigmoid", output_gate, full, shape=queries, head_dim=dim)
    out = layer.multiply("attn_gated", out, gate)
    return layer.linear("attn_output", out, "attn_output.weight", spec.width)


def mlp(layer: Layer, x: Node, op: str = "ffn_out", suffix: str = "") -> Node:
    """SwiGLU: a dense model's FFN, or the shared expert."""
    gate = layer.linear("ffn_gate", x, f"ffn_gate{suffix}.weight", layer.spec.ffn_width)
    up = layer.linear("ffn_up", x, f"ffn_up{suffix}.weight", layer.spec.ffn_width)
    return layer.linear(op, layer.swiglu("ffn_swiglu", gate, up), f"ffn_down{suffix}.weight", layer.spec.width)


def mixture_of_experts(layer: Layer, x: Node) -> Node:
    """The routed experts, plus a shared one that every token uses, behind a gate of one number."""
    routed = routed_experts(layer, x)
    shared = mlp(layer, x, "ffn_shexp", "_shexp")
    gate = layer.linear("shared_expert_gate", x, "ffn_gate_inp_shexp.weight", 1)
    shared = layer.multiply("ffn_shexp_gated", shared, layer.sigmoid("shared_expert_gate_sigmoid", gate))
    return layer.add("ffn_out", routed, shared)


def routed_experts(layer: Layer, x: Node) -> Node:
    """Each token takes its likeliest experts, weighted by their renormalised probabilities."""
    spec = layer.spec
    used, scale = spec.experts_used, spec.expert_scale

    def renormalised(c: Context, probs: Estimate, chosen: Estimate) -> Estimate:
        return c.math.routing_weights(probs, chosen.value)

    def mix(c: Context, down: Estimate, weights: Estimate, chosen: Estimate, logits: Estimate, x: Estimate) -> Estimate:
        def other_experts(rows: Tensor, experts: Tensor) -> Estimate:  # only the band asks, and only on a near-tie
            gate, up = (c.routed(x[rows], experts, f"ffn_{part}_exps.weight") for part in ("gate", "up"))
            return c.routed(c.math.swiglu(gate, up), experts, "ffn_down_exps.weight")

        return c.math.allow_swaps(c.math.mix(down, weights, scale), chosen, logits, other_experts, scale)

    logits = layer.linear("ffn_moe_logits", x, "ffn_gate_inp.weight", spec.experts, kind=OpKind.ROUTER)
    probs = layer.tap("ffn_moe_probs", lambda c, x: c.math.softmax(x), logits, kind=OpKind.ROUTER)
    router: dict[str, Any] = {"shape": used, "kind": OpKind.ROUTER}
    chosen = layer.tap("ffn_moe_topk", lambda c, x: c.math.choose(x, used), logits, role=Role.CHOICE, **router)
    weights = layer.tap("ffn_moe_weights_norm", renormalised, probs, chosen, role=Role.PER_EXPERT, **router)

    gate = layer.experts("ffn_moe_gate", x, chosen, "ffn_gate_exps.weight", spec.expert_width)
    up = layer.experts("ffn_moe_up", x, chosen, "ffn_up_exps.weight", spec.expert_width)
    inner = layer.swiglu("ffn_moe_swiglu", gate, up)
    down = layer.experts("ffn_moe_down", inner, chosen, "ffn_down_exps.weight", spec.width)
    return layer.tap(
        "ffn_moe_out", mix, down, weights, chosen, logits, x, shape=spec.width, kind=OpKind.EXPERTS, for_band=2
    )
