"""The scratch buffers, shaped for a pass of a given number of rows."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tapgate.kernels.attention.rope_and_cache import AttentionRows
from tapgate.kernels.deltanet.chunked import SolvedTiles
from tapgate.kernels.deltanet.common import DeltaRows
from tapgate.kernels.moe.buffers import FfnBuffers
from tapgate.kernels.moe.routing import Routing
from tapgate.model.memory.scratch_plan import solved_shapes
from tapgate.model.spec import Spec


def shaped(buffer: Tensor, rows: int, columns: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """The start of a buffer as a contiguous matrix."""
    return buffer.view(-1).view(dtype)[: rows * columns].view(rows, columns)


class Scratch:
    """Views alone: making one allocates nothing."""

    def __init__(self, spec: Spec, buffers: Mapping[str, Tensor], count: int) -> None:
        def rows(name: str, columns: int | None = None) -> Tensor:
            return buffers[name][:count] if columns is None else shaped(buffers[name], count, columns)

        self.count, self.buffers = count, buffers
        self.stream = rows("stream")  # a block's input, and then its output
        self.middle = rows("middle")  # the stream between the mixer and the FFN
        self.mixer_normed, self.mixer_out = rows("mixer_normed"), rows("mixer_out")
        self.ffn_normed, self.ffn_out = rows("ffn_normed"), rows("ffn_out")
        self.projected, self.ffn_in = rows("projected"), rows("ffn_in")

        values, queries = spec.value_heads * spec.delta_dim, spec.heads * spec.head_dim
        self.delta = DeltaRows(
            self.projected, rows("convolved"), rows("unit"), rows("gates"), rows("mixed", values), rows("gated", values)
        )
        unit, matrices, factors = (shaped(buffers[name], *shape) for name, shape in solved_shapes(spec, count).items())
        self.solved = SolvedTiles(unit.view(torch.float16), matrices.view(torch.float16), factors)
        keys = spec.kv_heads * spec.head_dim
        q_and_gate, k_and_v = self.projected[:, : 2 * queries], self.projected[:, 2 * queries :]
        self.attention = AttentionRows(
            q_and_gate, k_and_v, rows("q_normed", queries), rows("q", queries), rows("k_normed"), rows("k", keys),
            rows("mixed", queries), rows("gated", queries),
        )  # fmt: skip

        width = spec.ffn_width
        down = rows("shared_down") if spec.experts else self.ffn_out
        gate, up = self.ffn_in[:, :width], self.ffn_in[:, width : 2 * width]
        self.ffn = FfnBuffers(gate, up, rows("swiglu"), buffers["shared_operand"], down)
        if spec.experts:
            logits, pairs = self.ffn_in[:, 2 * width : 2 * width + spec.experts + 1], count * spec.experts_used
            choice = (rows("probs"), rows("chosen"), rows("weights"), rows("shared_weight"))
            self.routing = Routing(logits, *choice, spec.expert_scale)
            gate, up, swiglu = (rows(f"expert_{name}").view(pairs, -1) for name in ("gate", "up", "swiglu"))
            self.routed = FfnBuffers(gate, up, swiglu, buffers["operand"], rows("expert_down").view(pairs, -1))
            self.routed_sum = rows("routed_sum")
