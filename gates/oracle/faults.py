"""Faults that have shipped in real engines, each as a change to the oracle's graph.

They serve to name a failure, and to tell which faults a pass does not rule out. They never decide a verdict.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tapgate.gates.oracle import delta, graph, history, ops
from tapgate.gates.oracle.estimate import Estimate
from tapgate.gates.oracle.nodes import Context, Node, Stage
from tapgate.gates.oracle.timeline import History, Piece, Rows
from tapgate.gates.oracle.weights import Weights
from tapgate.model.file import ModelFile

Change = Callable[[Node, Stage, ModelFile], Node | None]  # None where the model cannot have the fault


@dataclass(frozen=True)
class Fault:
    """One form of a known fault. Forms of the same fault share a title."""

    title: str
    ops: tuple[str, ...]
    change: Change
    graph: str | None = None  # only the trunk's ops, or only the draft's
    shows_at: str | None = None  # the op to name if it fails too, though an earlier one fails first

    def plant(self, model: ModelFile) -> tuple[tuple[Stage, ...], set[str]]:
        """The faulty graph, and the names of the nodes that differ."""
        stages, changed = [], set()
        for stage in graph.stages(model.spec):
            nodes = list(stage.nodes)
            for index, node in enumerate(nodes):
                if (
                    node.op in self.ops
                    and self.graph in (None, stage.graph)
                    and (new := self.change(node, stage, model))
                ):
                    nodes[index] = new
                    changed.add(node.name)
            stages.append(replace(stage, nodes=tuple(nodes)))
        return tuple(stages), changed


def _instead(wrong: Callable[..., Estimate], where: Callable[[ModelFile], object] = lambda model: True) -> Change:
    """Replace an op by wrong(the right op, context, *inputs)."""

    def change(node: Node, stage: Stage, model: ModelFile) -> Node | None:
        return replace(node, compute=lambda c, *xs: wrong(node.compute, c, *xs)) if where(model) else None

    return change


def _then(wrong: Callable[[Tensor], Tensor]) -> Change:
    """Spoil an op's result."""

    def spoilt(right: Callable[..., Estimate], c: Context, *inputs: Estimate) -> Estimate:
        y = right(c, *inputs)
        return Estimate(wrong(y.value), y.variance)

    return _instead(spoilt)


def _reconfigured(**fields: Callable[[ModelFile], object]) -> Change:
    """Give a history op other fields, and so other inputs."""

    def change(node: Node, stage: Stage, model: ModelFile) -> Node:
        op = replace(node.compute, **{name: value(model) for name, value in fields.items()})  # type: ignore[type-var]
        return replace(node, compute=op, reach=op.reach)  # type: ignore[attr-defined]

    return change


def _l2_norm(divisor: Callable[[Tensor, float], Tensor]) -> Change:
    def change(node: Node, stage: Stage, model: ModelFile) -> Node:
        spec, start = model.spec, model.spec.key_heads * node.op.startswith("k")

        def compute(c: Context, mixed: Estimate) -> Estimate:
            x, y = mixed.heads(spec.delta_dim).value[:, start : start + spec.key_heads], node.compute(c, mixed)
            factor = (x.square().sum(-1, keepdim=True) + spec.eps).sqrt() / divisor(x.square(), spec.eps)
            y = y.heads(spec.delta_dim)
            return Estimate(y.value * factor, y.variance * factor.square()).flat()

        return replace(node, compute=compute)

    return change


def _grouped_heads(right: Callable[..., Estimate], c: Context, state: Estimate, *rows: Estimate) -> Estimate:
    spec = c.spec
    q, k, mixed, gate, beta = rows
    q, k = (
        x.heads(spec.delta_dim).map(lambda t: t.repeat_interleave(spec.value_heads // spec.key_heads, 1))
        for x in (q, k)
    )
    return delta.delta_rule(state, q, k, mixed.heads(spec.delta_dim)[:, 2 * spec.key_heads :], gate, beta, c.precision)


def _shifted_gains(shift: float) -> Change:
    @dataclass(frozen=True)
    class Shifted(Context):
        def weight(self, name: str) -> Tensor:
            return super().weight(name) + shift

    return _instead(lambda right, c, *xs: right(Shifted(c.weights, c.layer, c.precision, c.pieces), *xs))


def _rope_with(where: Callable[[ModelFile], object], **fields: Callable[..., object]) -> Change:
    def wrong(right: Callable[..., Estimate], c: Context, x: Estimate) -> Estimate:
        return graph.rope(c, x, replace(c.spec, **{name: value(c.spec) for name, value in fields.items()}))  # type: ignore[arg-type]

    return _instead(wrong, where)


def _partly_rotary(model: ModelFile) -> bool:
    return model.spec.rope_dims < model.spec.head_dim


def _scaled_rope(model: ModelFile) -> bool:
    return bool(model.spec.yarn) or model.spec.rope_linear_factor != 1


def _bf16(x: Tensor) -> Tensor:
    return x.bfloat16().double()


def _rounded_at_every_row(right: Callable[..., Estimate], c: Context, *inputs: Estimate) -> Estimate:
    return history.scan(c, *inputs, update=lambda *row: _bf16(ops.delta_step(*row)))


def _as_q4_k(skipped: slice) -> Change:
    """Decode Q5_K blocks as Q4_K ones, which are 32 bytes shorter."""

    def change(node: Node, stage: Stage, model: ModelFile) -> Node | None:
        name = f"blk.{stage.layer}.ffn_{node.op.removeprefix('ffn_moe_')}_exps.weight"
        if model.tensors[name].type != "Q5_K":
            return None

        class Misread(Weights):
            def decode(self, packed: Tensor, stored: str) -> Tensor:
                kept = torch.from_numpy(np.delete(np.arange(176), skipped)).to(packed.device)
                return super().decode(packed.unflatten(-1, (-1, 176))[..., kept].flatten(-2), "Q4_K")

        return replace(
            node, compute=lambda c, *xs: node.compute(replace(c, weights=Misread(model, str(c.weights.device))), *xs)
        )

    return change


def _every_third_head_zero(right: Callable[..., Estimate], c: Context, x: Estimate) -> Estimate:
    spec, z = c.spec, right(c, x).heads(c.spec.delta_dim)
    written = torch.arange(spec.value_heads, device=z.value.device) % 3 != 2
    return z.map(lambda t: t * written[:, None]).flat()


def _last_third_zero(z: Tensor) -> Tensor:
    return z * (torch.arange(z.shape[1], device=z.device) < z.shape[1] * 2 // 3)


def _three_to_one(change: Change) -> Change:
    return lambda node, stage, model: (
        change(node, stage, model) if model.spec.value_heads == 3 * model.spec.key_heads else None
    )


def _without_prompt(piece: Piece) -> History:
    """The cache without its first step's rows, or without those that no step wrote."""
    unwritten = any(rows.piece.step is None for rows in piece.earlier)
    prompt = None if unwritten or not piece.earlier else piece.earlier[0].piece.step
    kept = (rows for rows in piece.earlier if rows.piece.step != prompt or prompt == piece.step)
    return (*kept, Rows(piece, 0, piece.rows))


def _before(pick: Callable[[Rows], Rows | None]) -> Change:
    """A step starts from the state after other rows than those last kept."""

    def before(piece: Piece) -> Rows | None:
        rows = history.committed(piece)
        return pick(rows) if rows and piece.offset == 0 else rows

    return _reconfigured(before=lambda model: before)


def _all_rows(rows: Rows) -> Rows:
    return Rows(rows.piece, 0, rows.piece.rows)


def _verified(rows: Rows) -> bool:
    """Whether these rows may be a verified pass's: several, and not the prompt's first."""
    return rows.piece.rows > 1 and rows.piece.start > 0 and rows.piece.offset == 0


def _inherited(piece: Piece) -> Rows | None:
    return history.committed(piece) or piece.replaces


_STATES = ("conv_states", "state_predelta")
_L2, _ROPE = ("q_conv_predelta", "k_conv_predelta"), ("Qcur", "Kcur")
_DRAFT_NORMS = ("mtp_enorm", "mtp_hnorm")
_NORMS = ("attn_norm", "attn_post_norm", "Qcur_normed", "Kcur_normed", "h_nextn", *_DRAFT_NORMS)
_EXPERTS = ("ffn_moe_gate", "ffn_moe_up", "ffn_moe_down")
_BF16_STATE = "recurrent state held in bf16"
_MISREAD = "Q5_K experts decoded as Q4_K"
_NO_Z = "every third value head's z never written"
_NO_GAIN = "draft norm gains lack their +1"
_NO_CARRY = "second prompt chunk ignores the carried state"

FAULTS = (
    Fault(
        "L2 norm clamps by epsilon instead of adding it",
        _L2,
        _l2_norm(lambda x2, eps: x2.sum(-1, keepdim=True).sqrt().clamp(min=eps)),
    ),
    Fault(
        "L2 norm takes the mean, not the sum", _L2, _l2_norm(lambda x2, eps: (x2.mean(-1, keepdim=True) + eps).sqrt())
    ),
    Fault(
        "tiled value heads read as grouped",
        ("delta_rule",),
        _instead(_grouped_heads, lambda m: 1 < m.spec.key_heads < m.spec.value_heads),
    ),
    Fault("+1 added to norm gains twice", _NORMS, _shifted_gains(1)),
    Fault(
        "RoPE frequencies from the head width, not the rotary width",
        _ROPE,
        _rope_with(_partly_rotary, rope_base=lambda s: s.rope_base ** (s.rope_dims / s.head_dim)),
    ),
    Fault("RoPE turns the whole head", _ROPE, _rope_with(_partly_rotary, rope_dims=lambda s: s.head_dim)),
    Fault(
        "delta output held in f16",
        ("attn_output",),
        lambda node, stage, model: _then(lambda x: x.half().double())(node, stage, model) if node.reach else None,
    ),
    Fault(_BF16_STATE, ("new_state",), _then(_bf16)),
    Fault(_BF16_STATE, ("state_predelta",), _then(_bf16)),
    Fault(_BF16_STATE, ("delta_rule",), _instead(_rounded_at_every_row), shows_at="new_state"),
    Fault(_MISREAD, _EXPERTS, _as_q4_k(slice(16, 48))),
    Fault(_MISREAD, _EXPERTS, _as_q4_k(slice(144, 176))),
    Fault(_NO_Z, ("z",), _three_to_one(_instead(_every_third_head_zero))),
    Fault(_NO_Z, ("z",), _three_to_one(_then(_last_third_zero))),
    Fault(
        "draft fed the hidden row before the final norm",
        ("mtp_h_input",),
        _reconfigured(trunk=lambda m: f"l_out-{m.spec.layers - 1}"),
    ),
    Fault(
        "chained step fed the draft's un-normed output",
        ("mtp_h_input",),
        _reconfigured(chain=lambda m: f"mtp_post_ffn-{m.spec.layers}"),
    ),
    Fault(
        "hidden and embedding concatenated in the wrong order",
        ("mtp_concat",),
        _instead(lambda right, c, e, h: right(c, h, e)),
    ),
    Fault(_NO_GAIN, _DRAFT_NORMS, _shifted_gains(-1)),
    Fault(_NO_GAIN, _NORMS, _shifted_gains(-1), "draft"),
    Fault(
        "RoPE scaling applied to the trunk only",
        _ROPE,
        _rope_with(_scaled_rope, yarn=lambda s: None, rope_linear_factor=lambda s: 1.0),
        "draft",
    ),
    Fault("draft's shared expert never loaded", ("ffn_shexp",), _then(torch.zeros_like), "draft"),
    Fault(
        "draft cache never sees the prompt", ("attn_pregate",), _reconfigured(cache=lambda m: _without_prompt), "draft"
    ),
    Fault("rejected rows stay in the recurrent state", ("state_predelta",), _before(_all_rows)),
    Fault("rejected rows stay in the recurrent state", _STATES, _before(_all_rows)),
    Fault("state rolled back, conv window not", ("conv_states",), _before(_all_rows)),
    Fault(
        "plain pass after a multi-row keep reads the first snapshot",
        ("state_predelta",),
        _before(lambda rows: Rows(rows.piece, 0, 1) if _verified(rows) else rows),
    ),
    Fault(
        "plain pass after a multi-row keep reads the first snapshot",
        _STATES,
        _before(lambda rows: Rows(rows.piece, 0, 1) if _verified(rows) else rows),
    ),
    Fault(
        "verified state never committed",
        ("state_predelta",),
        _before(lambda rows: history.committed(rows.piece) if _verified(rows) else rows),
    ),
    Fault(
        "verified state never committed",
        _STATES,
        _before(lambda rows: history.committed(rows.piece) if _verified(rows) else rows),
    ),
    Fault(
        _NO_CARRY,
        _STATES,
        _reconfigured(before=lambda m: lambda p: None if p.rows > 1 and p.offset == 0 else history.committed(p)),
    ),
    Fault("a reused slot inherits its old state", _STATES, _reconfigured(before=lambda m: _inherited)),
)

WRONG_TOKEN = "a chunk's last draft row takes a predicted token, not the known one"
