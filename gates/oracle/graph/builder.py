"""Writing a layer as a list of named ops. Each method adds one node, and returns it."""

from collections.abc import Callable
from typing import Any

from tapgate.gates.oracle import ops
from tapgate.gates.oracle.graph import history
from tapgate.gates.oracle.graph.nodes import Matmul, Node, Op, OpKind, Role, Stage
from tapgate.model.spec import Spec

# llama.cpp gives some of the draft's taps other names than the trunk's.
_MTP_PREFIXED = (
    *("attn_norm", "Qcur_full", "Kcur_proj", "Vcur", "Qcur_normed", "Kcur_normed", "Qcur", "Kcur", "attn_pregate"),
    *("attn_gated", "attn_residual", "attn_post_norm", "ffn_moe_out", "ffn_shexp", "shared_expert_gate_sigmoid"),
    *("ffn_shexp_gated", "ffn_out"),
)
_DRAFT_NAMES = {op: f"mtp_{op}" for op in _MTP_PREFIXED} | {"attn_output": "mtp_attn_out", "l_out": "mtp_post_ffn"}
_DRAFT_HEAD = ("h_nextn", "result_norm", "result_output")

# The ops whose taps split a layer most evenly, the best first. A failure's advice suggests them.
_WAYPOINTS = (
    ("attn_residual", "ple_residual", "mtp_eh_proj", "h_nextn"),
    ("conv_output_silu", "attn_output", "Qcur", "Kcur", "Vcur", "attn_pregate", "mtp_enorm", "mtp_hnorm"),
    ("attn_post_norm", "ffn_moe_topk", "ffn_moe_out", "ffn_shexp", "ffn_swiglu"),
    ("indexer_top_k", "hc_attn_mixed", "hc_ffn_mixed", "ple_gated_value", "result_norm"),
)


class Layer:
    """Collects a stage's nodes. The index is -1 outside the layers, and `spec.layers` for the draft."""

    def __init__(self, spec: Spec, index: int) -> None:
        self.spec, self.index = spec, index
        self.is_draft = index == spec.layers
        self._nodes: list[Node] = []
        self._part = ""

    def name(self, op: str) -> str:
        if self.index < 0:
            return op
        if not self.is_draft:
            return f"{op}-{self.index}"
        return f"draft.{op}" if op in _DRAFT_HEAD else f"{_DRAFT_NAMES.get(op, op)}-{self.index}"

    def stage(self, title: str, *outputs: Node) -> Stage:
        own = {node.name for node in self._nodes}
        inputs = tuple(dict.fromkeys(name for node in self._nodes for name in node.inputs if name not in own))
        graph = "draft" if self.is_draft else "trunk"
        return Stage(title, graph, self.index, tuple(self._nodes), inputs, tuple(node.name for node in outputs))

    def part(self, title: str, build: Callable[["Layer", Node], Node], x: Node) -> Node:
        """Add a mixer or an FFN, and mark its nodes as that part's."""
        self._part = title
        y = build(self, x)
        self._part = ""
        return y

    def tap(self, op: str, compute: Op, *inputs: Node, shape: int | tuple[int, ...] = (), **fields: Any) -> Node:
        """Any op. With no `shape`, it has the shape and the heads of its first input."""
        if not shape:
            shape, fields = inputs[0].shape, {"head_dim": inputs[0].head_dim} | fields
        node = Node(
            name=self.name(op),
            op=op,
            shape=(shape,) if isinstance(shape, int) else shape,
            compute=compute,
            inputs=tuple(x.name for x in inputs),
            reach=getattr(compute, "reach", fields.pop("reach", None)),
            part=fields.pop("part", self._part),
            waypoint=next((rank for rank, own in enumerate(_WAYPOINTS, 1) if op in own), 0),
            **fields,
        )
        self._nodes.append(node)
        return node

    def embed(self, op: str, table: str, **fields: Any) -> Node:
        return self.tap(
            op, lambda c: c.embed(table), shape=self.spec.width, kind=OpKind.EMBEDDING, weight=table, **fields
        )

    def norm(self, op: str, x: Node, gain: str, **fields: Any) -> Node:
        return self.tap(op, lambda c, x: c.norm(x, c.weight(gain)), x, kind=OpKind.NORM, weight=gain, **fields)

    def linear(self, op: str, x: Node, matrix: str, width: int, **fields: Any) -> Node:
        fields = {"kind": OpKind.PROJECTION, "weight": matrix} | fields
        return self.tap(op, Matmul(matrix), x, shape=width, **fields)

    def experts(self, op: str, x: Node, chosen: Node, matrices: str, width: int) -> Node:
        """A matmul with the matrix of each chosen expert."""
        fields = {"shape": (*chosen.shape, width), "role": Role.PER_EXPERT, "kind": OpKind.EXPERTS, "weight": matrices}
        return self.tap(op, Matmul(matrices), x, chosen, **fields)  # type: ignore[arg-type]

    def add(self, op: str, a: Node, b: Node, **fields: Any) -> Node:
        return self.tap(op, lambda c, a, b: c.math.add(a, b), a, b, kind=OpKind.SUM, **fields)

    def multiply(self, op: str, a: Node, b: Node) -> Node:
        return self.tap(op, lambda c, a, b: c.math.multiply(a, b), a, b)

    def sigmoid(self, op: str, x: Node) -> Node:
        return self.tap(op, lambda c, x: c.math.sigmoid(x), x)

    def silu(self, op: str, x: Node) -> Node:
        return self.tap(op, lambda c, x: c.math.silu(x), x)

    def swiglu(self, op: str, gate: Node, up: Node) -> Node:
        return self.tap(op, lambda c, gate, up: c.math.swiglu(gate, up), gate, up, role=gate.role)

    def rope(self, op: str, x: Node, **fields: Any) -> Node:
        return self.tap(op, lambda c, x: c.rope(x), x, kind=OpKind.ROPE, **fields)

    def attention(self, op: str, q: Node, k: Node, v: Node) -> Node:
        """Over the keys and values of these rows and of all before them."""
        return self.tap(op, history.Attention(k.name, v.name), q, kind=OpKind.ATTENTION)

    def conv(self, op: str, x: Node, weight: str, width: int, windows: tuple[str, str], dilation: int = 1) -> Node:
        """A causal depthwise conv, with taps for the window of earlier rows that it takes over and hands on."""
        shape, (window_in, window_out) = ((width - 1) * dilation, *x.shape), windows
        window = self._carried(window_in, window_out, shape, history.slide, x)
        y = self._in_step(
            op,
            lambda c, window, x: c.math.conv(window, x, ops.dilated(c.weight(weight), dilation)),
            window,
            x,
            shape=x.shape,
            head_dim=x.head_dim,
            kind=OpKind.CONV,
            weight=weight,
        )
        self._in_step(window_out, history.slide, window, x, state=True, kind=OpKind.COPY)
        return y

    def delta_rule(self, op: str, rule: history.DeltaRule, *rows: Node, state_in: str, state_out: str) -> Node:
        """The delta rule on these rows, with taps for the state that it takes over and hands on."""
        heads, width = self.spec.value_heads, self.spec.delta_dim
        shape, aliases = (heads, width, width), (self.name(op), self.name(state_out))
        state = self._carried(state_in, state_out, shape, lambda *inputs: rule(*inputs).state, *rows, aliases=aliases)
        shared: dict[str, Any] = {"kind": OpKind.DELTA_RULE, "aliases": aliases}
        scan = self._in_step(
            "delta_rule", rule, state, *rows, shape=heads * width, head_dim=width, role=Role.HIDDEN, **shared
        )
        y = self._in_step(op, lambda c, scan: scan.flat(), scan, **shared)
        self._in_step(state_out, lambda c, scan: scan.state, scan, shape=shape, state=True, **shared)
        return y

    def _carried(self, op: str, outgoing: str, shape: tuple[int, ...], advance: Op, *rows: Node, **fields: Any) -> Node:
        carried = history.Carried(shape, self.name(op), self.name(outgoing), tuple(x.name for x in rows), advance)
        return self.tap(op, carried, shape=shape, role=Role.CARRIED, state=True, kind=OpKind.COPY, **fields)

    def _in_step(self, op: str, compute: Op, *inputs: Node, **fields: Any) -> Node:
        """An op that reads no other rows itself, but must not run across steps."""
        return self.tap(op, compute, *inputs, reach=lambda chunk: [], **fields)
