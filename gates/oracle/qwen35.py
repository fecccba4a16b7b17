"""The model, written once: each tap as a function of earlier taps, weights and history."""

from collections.abc import Callable
from functools import cache
from typing import Any

from tapgate.gates import pins
from tapgate.gates.oracle import ops
from tapgate.gates.oracle.error import estimate, routing
from tapgate.gates.oracle.error.delta_rule import Scan
from tapgate.gates.oracle.error.estimate import Estimate, concat
from tapgate.gates.oracle.graph import history
from tapgate.gates.oracle.graph.nodes import Context, Node, Op, Role, Stage
from tapgate.model.spec import Spec

# The draft's layer is a trunk layer under other names. Those not listed are the trunk's.
_MTP_PREFIXED = (
    *("attn_norm", "Qcur_full", "Kcur_proj", "Vcur", "Qcur_normed", "Kcur_normed", "Qcur", "Kcur", "attn_pregate"),
    *("attn_gated", "attn_residual", "attn_post_norm", "ffn_moe_out", "ffn_shexp", "shared_expert_gate_sigmoid"),
    *("ffn_shexp_gated", "ffn_out"),
)
_DRAFT_NAMES = {op: f"mtp_{op}" for op in _MTP_PREFIXED} | {"attn_output": "mtp_attn_out", "l_out": "mtp_post_ffn"}


class _Layer:
    """Collects one layer's nodes, and gives them their full names."""

    def __init__(self, spec: Spec, index: int) -> None:
        self.spec, self.index = spec, index
        self.nodes: list[Node] = []

    def name(self, op: str) -> str:
        if self.index < 0:
            return op
        if self.index < self.spec.layers:
            return f"{op}-{self.index}"
        return f"draft.{op}" if op in ("h_nextn", "result_output") else f"{_DRAFT_NAMES.get(op, op)}-{self.index}"

    def tap(self, op: str, shape: int | tuple[int, ...], compute: Op, *inputs: str, **options: Any) -> str:
        shape = (shape,) if isinstance(shape, int) else shape
        reach = getattr(compute, "reach", options.pop("reach", None))
        self.nodes.append(Node(self.name(op), op, shape, compute, inputs, reach, **options))
        return self.name(op)

    def norm(self, op: str, width: int, gain: str, x: str, **options: Any) -> str:
        return self.tap(op, width, lambda c, x: c.norm(x, c.weight(gain)), x, **options)

    def linear(self, op: str, width: int, matrix: str, x: str, **options: Any) -> str:
        return self.tap(op, width, lambda c, x: c.linear(x, matrix), x, **options)

    def apply(self, op: str, width: int, function: Callable[..., Estimate], *inputs: str, **options: Any) -> str:
        return self.tap(op, width, lambda c, *xs: function(*xs, c.precision), *inputs, **options)


def _own_rows(piece: object) -> list:
    """The reach of a node that needs no other rows, but must not run across steps."""
    return []


def _delta(layer: _Layer, x: str) -> str:
    spec, name = layer.spec, layer.name
    heads, width, channels = spec.value_heads, spec.delta_dim, spec.conv_channels
    keys, values = spec.key_heads * width, heads * width

    mixed = layer.linear("linear_attn_qkv_mixed", channels, "attn_qkv.weight", x)
    z = layer.linear("z", values, "attn_gate.weight", x)
    beta = layer.apply("beta_sigmoid", heads, estimate.sigmoid, layer.linear("beta", heads, "ssm_beta.weight", x))
    alpha = layer.linear("alpha", heads, "ssm_alpha.weight", x)
    softplus = layer.tap("a_softplus", heads, _biased_softplus, alpha)
    gate = layer.tap("gate", heads, _log_decay, softplus)

    shape: tuple[int, ...] = (spec.conv_width - 1, channels)
    kept = history.Carried(shape, name("conv_states"), name("conv_state_last"), (mixed,), history.slide)
    window = layer.tap("conv_states", shape, kept, role=Role.CARRIED, state=True)
    raw = layer.tap("conv_output_raw", channels, _conv, window, mixed, reach=_own_rows)
    layer.tap("conv_state_last", shape, history.slide, window, mixed, reach=_own_rows, state=True)
    qkv = layer.apply("conv_output_silu", channels, estimate.silu, raw)
    q = layer.tap("q_conv_predelta", keys, lambda c, x: _l2_norm(c, x[:, :keys]), qkv)
    k = layer.tap("k_conv_predelta", keys, lambda c, x: _l2_norm(c, x[:, keys : 2 * keys]), qkv)

    shape, rows = (heads, width, width), (q, k, qkv, gate, beta)
    kept = history.Carried(shape, name("state_predelta"), name("new_state"), rows, lambda *a: history.scan(*a).state)
    state = layer.tap("state_predelta", shape, kept, role=Role.CARRIED, state=True)
    scan = layer.tap("delta_rule", values, history.scan, state, *rows, reach=_own_rows, role=Role.HIDDEN)
    out = layer.tap("attn_output", values, lambda c, scan: scan.flat(), scan, reach=_own_rows)
    layer.tap("new_state", shape, _state_after, scan, reach=_own_rows, state=True)

    gated = layer.tap("final_output", values, _gated_norm, out, z)
    return layer.linear("linear_attn_out", spec.width, "ssm_out.weight", gated)


def _biased_softplus(c: Context, alpha: Estimate) -> Estimate:
    return estimate.softplus(estimate.add(alpha, Estimate.exact(c.weight("ssm_dt.bias")), c.precision), c.precision)


def _log_decay(c: Context, softplus: Estimate) -> Estimate:
    """An engine may take `ssm_a` from its logarithm again, or keep that in its own type."""
    a = c.weight("ssm_a")
    of_a = c.precision.result(a.square(), f32_units=pins.FUNCTION_UNITS)
    return estimate.multiply(softplus, Estimate(a, of_a), c.precision)


def _conv(c: Context, window: Estimate, mixed: Estimate) -> Estimate:
    return estimate.conv(window, mixed, c.weight("ssm_conv1d.weight"), c.precision)


def _l2_norm(c: Context, x: Estimate) -> Estimate:
    return estimate.l2_norm(x.heads(c.spec.delta_dim), c.spec.eps, c.precision).flat()


def _state_after(c: Context, scan: Scan) -> Estimate:
    return scan.state


def _gated_norm(c: Context, x: Estimate, z: Estimate) -> Estimate:
    return estimate.multiply(c.norm(x, c.weight("ssm_norm.weight")), estimate.silu(z, c.precision), c.precision)


def _attention(layer: _Layer, x: str) -> str:
    spec = layer.spec
    queries, cached = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim

    def half(full: Estimate, index: int) -> Estimate:  # each head holds its query, then its gate
        return full.heads(spec.head_dim)[:, index::2].flat()

    full = layer.linear("Qcur_full", 2 * queries, "attn_q.weight", x)
    k = layer.linear("Kcur_proj", cached, "attn_k.weight", x)
    v = layer.linear("Vcur", cached, "attn_v.weight", x)
    q = layer.tap("Qcur_normed", queries, lambda c, x: c.norm(half(x, 0), c.weight("attn_q_norm.weight")), full)
    k = layer.norm("Kcur_normed", cached, "attn_k_norm.weight", k)
    q = layer.tap("Qcur", queries, rope, q)
    k = layer.tap("Kcur", cached, rope, k)
    out = layer.tap("attn_pregate", queries, history.Attention(k, v), q)
    gate = layer.tap("gate_sigmoid", queries, lambda c, x: estimate.sigmoid(half(x, 1), c.precision), full)
    gated = layer.apply("attn_gated", queries, estimate.multiply, out, gate)
    return layer.linear("attn_output", spec.width, "attn_output.weight", gated)


def rope(c: Context, x: Estimate, spec: Spec | None = None) -> Estimate:
    return estimate.rope(x.heads(c.spec.head_dim), c.positions, spec or c.spec, c.precision).flat()


def _swiglu(c: Context, gate: Estimate, up: Estimate) -> Estimate:
    return estimate.multiply(estimate.silu(gate, c.precision), up, c.precision)


def _mlp(layer: _Layer, x: str, op: str, suffix: str) -> str:
    inner = layer.spec.ffn_width
    gate = layer.linear("ffn_gate", inner, f"ffn_gate{suffix}.weight", x)
    up = layer.linear("ffn_up", inner, f"ffn_up{suffix}.weight", x)
    return layer.linear(
        op, layer.spec.width, f"ffn_down{suffix}.weight", layer.tap("ffn_swiglu", inner, _swiglu, gate, up)
    )


def _moe(layer: _Layer, x: str) -> str:
    spec = layer.spec
    used, each = spec.experts_used, Role.PER_EXPERT

    def experts(op: str, width: int, matrices: str, x: str) -> str:
        return layer.tap(op, (used, width), lambda c, x, top: c.routed(x, top.value, matrices), x, top, role=each)

    logits = layer.linear("ffn_moe_logits", spec.experts, "ffn_gate_inp.weight", x)
    probs = layer.apply("ffn_moe_probs", spec.experts, estimate.softmax, logits)
    top = layer.tap("ffn_moe_topk", used, lambda c, x: routing.choose(x, used, c.precision), logits, role=Role.CHOICE)
    weights = layer.tap("ffn_moe_weights_norm", used, _routing_weights, probs, top, role=each)
    gate = experts("ffn_moe_gate", spec.expert_width, "ffn_gate_exps.weight", x)
    up = experts("ffn_moe_up", spec.expert_width, "ffn_up_exps.weight", x)
    inner = layer.tap("ffn_moe_swiglu", (used, spec.expert_width), _swiglu, gate, up, role=each)
    down = experts("ffn_moe_down", spec.width, "ffn_down_exps.weight", inner)
    mixed = layer.tap("ffn_moe_out", spec.width, _mix, down, weights, top, logits, x, for_band=2)

    shared = _mlp(layer, x, "ffn_shexp", "_shexp")
    share = layer.linear("shared_expert_gate", 1, "ffn_gate_inp_shexp.weight", x)
    share = layer.apply("shared_expert_gate_sigmoid", 1, estimate.sigmoid, share)
    shared = layer.apply("ffn_shexp_gated", spec.width, estimate.multiply, shared, share)
    return layer.apply("ffn_out", spec.width, estimate.add, mixed, shared)


def _routing_weights(c: Context, probs: Estimate, top: Estimate) -> Estimate:
    return routing.weights(probs, top.value, c.precision)


def _mix(c: Context, down: Estimate, weights: Estimate, top: Estimate, logits: Estimate, x: Estimate) -> Estimate:
    scale = c.spec.expert_scale
    scaled = Estimate(scale * weights.value, scale**2 * weights.variance)[..., None]
    out = estimate.weighted_sum(estimate.multiply(down, scaled, c.precision), 1, c.precision)
    return _allow_swaps(c, out, top, logits, x) if top.variance.any() else out


def _allow_swaps(c: Context, out: Estimate, top: Estimate, logits: Estimate, x: Estimate) -> Estimate:
    """The engine's routing was not tapped: widen the rows on which it may have taken other experts."""
    ranked = routing.scores(logits, c.precision)
    doubted = routing.in_doubt(ranked, top.value)
    rows = doubted.any(1).nonzero()[:, 0]
    if not len(rows):
        return out
    x, doubted, probs = x[rows], doubted[rows], ranked.value[rows].exp()
    count = min(int(doubted.sum(1).max()), 2 * c.spec.experts_used)
    experts = ops.top_k(probs * doubted, count)
    gate, up = (c.routed(x, experts, f"ffn_{part}_exps.weight") for part in ("gate", "up"))
    outputs = c.routed(_swiglu(c, gate, up), experts, "ffn_down_exps.weight").value
    chosen = probs.gather(1, top.value[rows])
    shares = probs.maximum(chosen[:, -1:]).gather(1, experts) * doubted.gather(1, experts) / chosen.sum(1, keepdim=True)
    swaps = (pins.ROUTING_SWAP_SHARE * c.spec.expert_scale * shares[..., None] * outputs).square().sum(1)
    return Estimate(out.value, out.variance.index_add(0, rows, swaps))


def _block(layer: _Layer, x: str, role: Role) -> str:
    spec, width = layer.spec, layer.spec.width
    mixer = _delta if layer.index < spec.layers and spec.recurrent[layer.index] else _attention
    mixed = mixer(layer, layer.norm("attn_norm", width, "attn_norm.weight", x))
    x = layer.apply("attn_residual", width, estimate.add, x, mixed)
    normed = layer.norm("attn_post_norm", width, "post_attention_norm.weight", x)
    out = _moe(layer, normed) if spec.experts else _mlp(layer, normed, "ffn_out", "")
    return layer.apply("l_out", width, estimate.add, x, out, role=role)


def _head(layer: _Layer, x: str, gain: str, matrix: str) -> None:
    hidden = layer.norm("h_nextn", layer.spec.width, gain, x, role=Role.OUTPUT)
    layer.linear("result_output", layer.spec.vocab, matrix, hidden, role=Role.HEAD)


def _draft(layer: _Layer) -> None:
    width = layer.spec.width
    embedded = layer.tap("mtp_tok_embd", width, lambda c: c.embed("nextn.embed_tokens.weight"))
    embedded = layer.norm("mtp_enorm", width, "nextn.enorm.weight", embedded)
    hidden = layer.tap("mtp_h_input", width, history.Feed(), role=Role.CARRIED)
    hidden = layer.norm("mtp_hnorm", width, "nextn.hnorm.weight", hidden)
    both = layer.tap("mtp_concat", 2 * width, _join, embedded, hidden)
    x = _block(layer, layer.linear("mtp_eh_proj", width, "nextn.eh_proj.weight", both), Role.PLAIN)
    _head(layer, x, "nextn.shared_head_norm.weight", "nextn.shared_head_head.weight")


def _join(c: Context, embedded: Estimate, hidden: Estimate) -> Estimate:
    both = concat([embedded, hidden], 1)
    return both.widened(c.precision.result(both.value.square()))


@cache
def stages(spec: Spec) -> tuple[Stage, ...]:
    """The whole graph, in order."""
    layer = _Layer(spec, -1)
    x = layer.tap("model.input_embed", spec.width, lambda c: c.embed("token_embd.weight"), role=Role.OUTPUT)
    found = [Stage("the embedding", "trunk", -1, tuple(layer.nodes))]
    for index in range(spec.layers):
        layer = _Layer(spec, index)
        x = _block(layer, x, Role.OUTPUT)
        found.append(Stage(f"layer {index}", "trunk", index, tuple(layer.nodes)))
    layer = _Layer(spec, -1)
    _head(layer, x, "output_norm.weight", "output.weight")
    found.append(Stage("the head", "trunk", -1, tuple(layer.nodes)))
    if spec.has_draft:
        layer = _Layer(spec, spec.layers)
        _draft(layer)
        found.append(Stage("the draft", "draft", spec.layers, tuple(layer.nodes)))
    return tuple(found)


def tap_names(spec: Spec, graph: str) -> list[str]:
    """Every tap of the trunk or of the draft, in graph order."""
    nodes = (node for stage in stages(spec) if stage.graph == graph for node in stage.nodes)
    return [node.name for node in nodes if node.role is not Role.HIDDEN]
