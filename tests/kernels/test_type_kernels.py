"""Every quantized type, in each kernel that reads weights, against the same kernel on the `gguf` package's floats."""

import gguf
import pytest
import torch
from kernel_bench import EPS, assert_close

from tapgate.kernels.formats.layouts import LAYOUTS
from tapgate.kernels.formats.packed import pack
from tapgate.kernels.linear.gemm import Groups, matmul
from tapgate.kernels.linear.gemv import project
from tapgate.kernels.moe.buffers import FfnBuffers
from tapgate.kernels.moe.down import experts_down
from tapgate.kernels.moe.gate_up import experts_up
from tapgate.kernels.moe.routing import group, route
from tapgate.kernels.pointwise.norms import norm
from tapgate.model.files.gguf.types import FLOAT_TYPES
from tapgate.tools.fixture import random_rows

pytestmark = pytest.mark.parametrize("kind", [kind for kind in LAYOUTS if kind not in FLOAT_TYPES])
WIDTH, EXPERTS, USED = 256, 3, 2


def twins(b, kind, rows, columns):
    raw = random_rows(kind, (rows, columns), b.rng, columns**-0.5)
    floats = gguf.dequantize(raw, gguf.GGMLQuantizationType[kind]).view("uint8")
    return [pack(torch.from_numpy(data).to(b.device), name, columns) for data, name in ((raw, kind), (floats, "F32"))]


def assert_same(b, packed, floats):
    """On a GPU the compiler may give the two their own layouts, and so their own order of sums."""
    assert packed.abs().sum() > 0
    assert_close(packed, floats.double(), 0 if b.device == "cpu" else 1e-5)


def test_decode_matmul(b, kind):
    width = 3 * LAYOUTS[kind].block
    x, outs = b.entered(b.normal(2, width), b.normal(width)), b.poison(2, 2, 19)
    for matrix, out in zip(twins(b, kind, 19, width), outs, strict=True):
        project([matrix], x, out)
    assert_same(b, *outs)


def test_prefill_matmul_of_experts(b, kind):
    rows = 5
    r, groups = b.routing(b.normal(rows, EXPERTS + 1), USED), Groups(b.ints([-1] * rows * USED), b.ints([-1] * EXPERTS))
    operand, outs = b.operand(rows, WIDTH, torch.float16), b.poison(2, rows * USED, 19)
    norm(b.normal(rows, WIDTH), b.normal(WIDTH), EPS, b.poison(rows, WIDTH), operand)
    route(r)
    group(r.chosen, groups)
    for matrix, out in zip(twins(b, kind, EXPERTS * 19, WIDTH), outs, strict=True):
        matmul(matrix, operand, out, groups)
    assert_same(b, *outs)


def test_decode_experts(b, kind):
    x, gain, scores = b.normal(1, WIDTH), b.normal(WIDTH), b.normal(1, 2 * WIDTH + EXPERTS + 1)
    r, outs = b.routing(scores[:, 2 * WIDTH :], USED), b.poison(2, 1, WIDTH)
    matrices = [twins(b, kind, rows, WIDTH) for rows in (*[EXPERTS * WIDTH] * 3, WIDTH)]
    for gate, up, down, shared_down, out in zip(*matrices, outs, strict=True):
        routed = FfnBuffers(*b.poison(5, USED, WIDTH))
        shared = FfnBuffers(scores[:, :WIDTH], scores[:, WIDTH : 2 * WIDTH], *b.poison(3, 1, WIDTH))
        experts_up(gate, up, down, b.entered(x, gain), r, routed, shared)
        routed_sum, stream = b.poison(2, 1, WIDTH)
        experts_down(down, shared_down, r, routed, shared, routed_sum, out, x, stream, gain, b.normed(1, WIDTH))
    assert_same(b, *outs)
