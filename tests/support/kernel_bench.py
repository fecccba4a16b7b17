"""What the kernel tests share: random operands, poisoned outputs and a row-wise comparison."""

import math

import numpy as np
import torch

from tapgate.gates.oracle.weights.dequant import dequantize
from tapgate.kernels.batch import Batch
from tapgate.kernels.deltanet.chunked import SolvedTiles
from tapgate.kernels.formats.packed import pack
from tapgate.kernels.linear.operand import STEP_COLUMNS, Operand
from tapgate.kernels.moe.routing import Routing
from tapgate.kernels.pointwise.deferred_norm import Normed, enter
from tapgate.kernels.runtime.launch import cdiv
from tapgate.kernels.runtime.tiles import DELTA_ROWS
from tapgate.tools.fixture import random_rows

EPS = 1e-6
F32 = 1e-5
F16 = 2e-3


class Bench:
    def __init__(self, device):
        self.device, self.rng = device.name, np.random.default_rng(0)

    def normal(self, *shape):
        return torch.from_numpy(self.rng.standard_normal(shape, dtype=np.float32)).to(self.device)

    def poison(self, *shape, dtype=torch.float32):
        return torch.full(shape, torch.nan if dtype.is_floating_point else -1, dtype=dtype, device=self.device)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def matrix(self, kind, rows, columns):
        """Packed, and in float64."""
        raw = torch.from_numpy(random_rows(kind, (rows, columns), self.rng, columns**-0.5)).to(self.device)
        return pack(raw, kind, columns), dequantize(raw, kind).double()

    def normed(self, rows, width):
        return Normed(self.poison(rows, width), self.poison(rows, width), EPS)

    def entered(self, x, gain):
        normed = self.normed(*x.shape)
        enter(x, gain, normed)
        return normed

    def operand(self, rows, columns, dtype):
        return Operand(self.poison(rows, columns, dtype=dtype), self.poison(rows))

    def solved(self, rows):
        """The chunked delta rule's buffers for these `DeltaRows`."""
        padded, heads = cdiv(len(rows.unit), DELTA_ROWS) * DELTA_ROWS, rows.gates.shape[1] // 2
        halves = (self.poison(padded, n, dtype=torch.float16) for n in (2 * rows.unit.shape[1], 4 * heads * DELTA_ROWS))
        return SolvedTiles(*halves, self.poison(padded, 3 * heads))

    def routing(self, logits, used, scale=1.0):
        rows, experts = len(logits), logits.shape[1] - 1
        chosen = self.poison(rows, used, dtype=torch.int32)
        return Routing(logits, self.poison(rows, experts), chosen, self.poison(rows, used), self.poison(rows, 1), scale)

    def batch(self, *runs):
        """Each run is (slot, first position, rows)."""
        rows = [(slot, offset, start + offset) for slot, start, count in runs for offset in range(count)]
        starts = np.cumsum([0] + [count for _, _, count in runs]).tolist()
        return Batch(*(self.ints(column) for column in zip(*rows, strict=True)), self.ints(starts))


def to_planes(x):
    return x.unflatten(1, (-1, 8)).transpose(1, 2).flatten(1).contiguous()


def from_planes(x):
    return x.unflatten(1, (8, -1)).transpose(1, 2).flatten(1)


def from_pairs(x):
    step = math.gcd(x.shape[1], STEP_COLUMNS.value)
    return x.unflatten(1, (-1, 16, step // 32, 2)).transpose(2, 3).flatten(1)


def read(operand):
    values = operand.values
    return (
        from_pairs(values).double() * operand.scales[:, None] if values.dtype == torch.float16 else from_planes(values)
    )


def assert_close(actual, expected, limit=F32):
    """Each row's relative L2 error."""
    actual, expected = actual.double().reshape(len(expected), -1), expected.reshape(len(expected), -1)
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-30)
    assert (errors <= limit).all(), f"rows {(~(errors <= limit)).nonzero().flatten().tolist()}: {errors.max():.1e}"
