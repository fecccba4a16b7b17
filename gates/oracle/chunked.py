"""The delta rule a block of rows at a time, as matmuls. It gives `ops.delta_rule`'s values, many times faster.

Row i decays the state and then writes u_i k_i', so the state after it is the decayed sum of all the writes so far. Each
write depends linearly on those before it, and one triangular solve finds them all.
Shapes: H heads, R rows, V and K a head's value and key channels.
"""

import math

import torch
from torch import Tensor

BLOCK_ROWS = 64
_FORGOTTEN = -700.0  # a log of the decay that leaves nothing in float64, and keeps running sums precise


class DeltaBlock:
    """From a state [H, V, K], with q, k and v [H, R, D], and gate and beta [H, R]. q is not yet scaled."""

    def __init__(self, state: Tensor, q: Tensor, k: Tensor, v: Tensor, gate: Tensor, beta: Tensor) -> None:
        self.start, self.q, self.k, self.beta = state, q, k, beta[..., None]
        total = gate.clamp(min=_FORGOTTEN).cumsum(1)[..., None]
        self.kept = total.exp()  # [H, R, 1]: the share of the incoming state that is left after each row
        self.decays = (total - total.mT).tril().exp().tril()  # [H, R, R]: the same of row j's write after row i
        self.overlap = (self.beta * self.decays * (k @ k.mT)).tril(-1)  # how row j's write lessens row i's
        self.scores = self.decays * (q @ k.mT)  # how row j's write shows in row i's output
        self.writes = self.solve(self.beta * (v - self.kept * (k @ state.mT)))
        self.out = self.kept * (q @ state.mT) + self.scores @ self.writes
        self.state = self.kept[:, -1:] * state + (self.last * self.writes).mT @ k

    @property
    def last(self) -> Tensor:
        """[H, R, 1]: the share of each row's write that is left at the end."""
        return self.decays[:, -1, :, None]

    def solve(self, x: Tensor, left: bool = True) -> Tensor:
        """(I + overlap)^-1 x, or x (I + overlap)^-1."""
        return torch.linalg.solve_triangular(self.overlap, x, upper=False, left=left, unitriangular=True)


def delta_rule(state: Tensor, *rows: Tensor) -> tuple[Tensor, Tensor]:
    """The output [R, H, V] and the last state. The rows are q, k, v, the gate and beta, each [R, H, ...]."""
    outputs = []
    for parts in zip(*(x.split(BLOCK_ROWS) for x in rows), strict=True):
        block = DeltaBlock(state, *(x.transpose(0, 1) for x in parts))
        state = block.state
        outputs.append(block.out.transpose(0, 1))
    return torch.cat(outputs) / math.sqrt(state.shape[-1]), state
