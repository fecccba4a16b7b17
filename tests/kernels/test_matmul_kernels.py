import pytest
import torch
from kernel_bench import EPS, F16, assert_close, from_planes, read, to_planes

from tapgate.gates.oracle import ops
from tapgate.kernels.linear import gemv
from tapgate.kernels.linear.gemm import Groups, matmul, tile_for
from tapgate.kernels.linear.gemv import project, project_into_stream
from tapgate.kernels.moe.buffers import FfnBuffers
from tapgate.kernels.moe.down import experts_down
from tapgate.kernels.moe.gate_up import experts_up
from tapgate.kernels.moe.routing import group, route
from tapgate.kernels.pointwise.deferred_norm import Normed
from tapgate.kernels.pointwise.norms import norm
from tapgate.kernels.runtime import occupancy, tiles

SHAPES = [("F32", 96), ("F16", 160), ("BF16", 96), ("Q8_0", 1056), ("Q4_K", 768), ("Q5_K", 256), ("Q6_K", 2304)]


@pytest.mark.parametrize(("kind", "width"), SHAPES)
def test_project_norms_and_multiplies_a_stack(b, kind, width):
    stack = [b.matrix(kind, 37, width), b.matrix("F32", 3, width), b.matrix("Q8_0", 5, width)]
    x, gain = b.normal(5, width), b.normal(width)
    x[1, 7], x[2] = 1000.0, x[2] * 1e-6
    out, normed = b.poison(5, 48), b.poison(5, width)
    project([packed for packed, _ in stack], b.entered(x, gain), out[:, :45], normed)
    expected = ops.rms_norm(x.double(), gain.double(), EPS)
    assert_close(normed, expected)
    assert_close(out[:, :45], expected @ torch.cat([weights for _, weights in stack]).T)
    assert out[:, 45:].isnan().all()


def test_a_row_has_the_same_bits_beside_any_others(b):
    packed, _ = b.matrix("Q4_K", 2053, 2048)
    x, gain = b.normal(7, 2048), b.normal(2048)

    def last_row(count):
        out = b.poison(count, 2053)
        project([packed], b.entered(x[-count:], gain), out)
        return out[-1]

    alone = last_row(1)
    assert all(torch.equal(last_row(count), alone) for count in (2, 3, 4, 7))


def test_few_programs_give_the_bits_of_many(b, monkeypatch):
    """With three resident programs, each takes several iterations and goes on from one matrix to the next."""
    monkeypatch.setattr(gemv, "outputs_per_block", lambda matrix: 4)
    stack = [b.matrix("Q4_K", 29, 2048), b.matrix("Q8_0", 10, 2048)]
    x, gain = b.normal(3, 2048), b.normal(2048)

    def with_resident(programs):
        monkeypatch.setattr(occupancy, "resident", lambda warps, registers: programs)
        out, normed = b.poison(3, 39), b.poison(3, 2048)
        project([packed for packed, _ in stack], b.entered(x, gain), out, normed)
        return torch.cat([out, normed], 1)

    normed = ops.rms_norm(x.double(), gain.double(), EPS)
    assert_close(with_resident(3)[:, :39], normed @ torch.cat([weights for _, weights in stack]).T)
    assert torch.equal(with_resident(3), with_resident(1000))


@pytest.fixture(params=["spare", "crowded"])
def gpu_load(request, monkeypatch):
    """On a crowded GPU, each program takes many shares of the stream or blocks of an expert."""
    if request.param == "crowded":
        monkeypatch.setattr(occupancy, "resident", lambda warps, registers: 20)
        monkeypatch.setattr(Normed, "share", 4)


@pytest.mark.parametrize("with_residual", [True, False])
def test_project_into_stream_adds_and_starts_the_next_norm(b, with_residual, gpu_load):
    packed, weights = b.matrix("Q5_K", 96, 1280)
    x, residual, gain = b.normal(3, 1280), b.normal(3, 96), b.normal(96)
    out, stream, normed = b.poison(3, 96), b.poison(3, 96), b.normed(3, 96)
    project_into_stream(packed, to_planes(x), out, residual if with_residual else None, stream, gain, normed)
    expected = x.double() @ weights.T
    assert_close(out, expected)
    if with_residual:
        expected = expected + residual
        assert_close(stream, expected)
    finished = b.poison(3, 96)
    project([b.matrix("F32", 1, 96)[0]], normed, b.poison(3, 1), finished)
    assert_close(finished, ops.rms_norm(expected, gain.double(), EPS))


@pytest.mark.parametrize(("kind", "width"), SHAPES)
def test_matmul_survives_rows_outside_float16(b, kind, width):
    rows = tiles.MATMUL_ROWS + 3
    packed, weights = b.matrix(kind, 133, width)
    operand, out, normed = b.operand(rows, width, torch.float16), b.poison(rows, 133), b.poison(rows, width)
    norm(b.normal(rows, width), b.normal(width) * 1e6, EPS, normed, operand)
    matmul(packed, operand, out)
    assert_close(out, normed.double() @ weights.T, F16)
    assert_close(out, read(operand) @ weights.half().double().T)


@pytest.mark.parametrize("used", [1, 8, 10])
def test_pairs_are_sorted_by_expert_and_then_by_row(b, used):
    rows, experts = 2 * tiles.group_rows(used) + 3, 13
    chosen = b.normal(rows, experts).topk(used).indices.int()
    groups = Groups(b.ints([-1] * rows * used), b.ints([-1] * experts))
    group(chosen, groups)
    assert groups.pairs.tolist() == chosen.flatten().argsort(stable=True).tolist()
    assert groups.sizes.tolist() == chosen.flatten().bincount(minlength=experts).tolist()


def test_grouped_matmul_gives_each_pair_its_expert(b):
    rows, experts, used = tiles.MATMUL_ROWS + 9, 5, 2
    packed, weights = b.matrix("Q4_K", experts * 40, 256)
    logits = b.normal(rows, experts + 1)
    logits[:, 3], logits[:, 1] = 9.0, -9.0  # more than a tile of rows, and none
    r, groups = b.routing(logits, used), Groups(b.ints([-1] * rows * used), b.ints([-1] * experts))
    operand, out = b.operand(rows, 256, torch.float16), b.poison(rows * used, 40)
    norm(b.normal(rows, 256), b.normal(256), EPS, b.poison(rows, 256), operand)
    route(r)
    group(r.chosen, groups)
    matmul(packed, operand, out, groups)
    assert groups.sizes[1] == 0 and groups.sizes[3] == rows
    expected = torch.einsum("rknw,rw->rkn", weights.view(experts, 40, 256)[r.chosen.long()], read(operand))
    assert_close(out, expected.flatten(0, 1), F16)


def test_grouped_matmul_takes_experts_at_and_just_past_each_tile_height(b):
    heights = tile_for(b.matrix("Q4_K", 1, 256)[0]).heights(routed=True)
    sizes = [size for height in heights for size in (height, height + 1)]
    rows, (packed, weights) = sum(sizes), b.matrix("Q4_K", len(sizes) * 40, 256)
    pairs, operand, out = b.normal(rows).argsort().int(), b.operand(rows, 256, torch.float16), b.poison(rows, 40)
    norm(b.normal(rows, 256), b.normal(256), EPS, b.poison(rows, 256), operand)
    matmul(packed, operand, out, Groups(pairs, b.ints(sizes)))
    assert len(heights) > 1
    for own, matrix in zip(pairs.long().split(sizes), weights.split(40), strict=True):
        assert_close(out[own], read(operand)[own] @ matrix.half().double().T)


def test_routing_breaks_ties_low_and_never_leaves_the_experts(b):
    logits = b.normal(4, 12)
    logits[1], logits[2, 5:8], logits[3] = 0.0, 7.0, torch.nan
    logits[1, 0] = -0.0
    r = b.routing(logits, 3)
    route(r)
    scores = logits[:3, :11].double()
    assert r.chosen[:3].tolist() == ops.top_k(scores, 3).tolist()
    assert r.chosen[3].tolist() == [0, 1, 2]
    assert_close(r.probs[:3], scores.softmax(-1))
    assert_close(r.weights[:3], ops.routing_weights(scores.softmax(-1), r.chosen[:3].long()))
    assert_close(r.shared_weight[:3], logits[:3, 11:].double().sigmoid())


@pytest.mark.parametrize("offset", [-200.0, 200.0])
def test_routing_takes_logits_whose_exponentials_leave_float32(b, offset):
    logits = b.normal(2, 12) + offset
    r = b.routing(logits, 3)
    route(r)
    probs = logits[:, :11].double().softmax(-1)
    assert_close(r.probs, probs)
    assert_close(r.weights, ops.routing_weights(probs, r.chosen.long()))


@pytest.mark.parametrize(
    ("kinds", "width", "inner", "used"),
    [(("Q4_K", "Q6_K", "Q5_K"), 256, 768, 2), (("F16", "Q8_0", "BF16"), 96, 160, 3)],
)
def test_decode_experts(b, kinds, width, inner, used, gpu_load):
    rows, experts, shared_width = 2, 5, 96
    (gate, w_gate), (up, w_up) = (b.matrix(kind, experts * inner, width) for kind in kinds[:2])
    (down, w_down), (shared_down, w_shared) = b.matrix(kinds[2], experts * width, inner), b.matrix("Q8_0", width, 96)
    x, gain, scores = b.normal(rows, width), b.normal(width), b.normal(rows, 2 * shared_width + experts + 1)
    r = b.routing(scores[:, 2 * shared_width :], used, scale=1.5)
    routed = FfnBuffers(*(b.poison(rows * used, inner) for _ in range(4)), b.poison(rows * used, width))
    shared = FfnBuffers(
        scores[:, :96], scores[:, 96:192], b.poison(rows, 96), b.poison(rows, 96), b.poison(rows, width)
    )
    routed_sum, out, stream = (b.poison(rows, width) for _ in range(3))
    after = b.normed(rows, width)
    experts_up(gate, up, down, b.entered(x, gain), r, routed, shared)
    experts_down(down, shared_down, r, routed, shared, routed_sum, out, x, stream, gain, after)

    normed, probs = ops.rms_norm(x.double(), gain.double(), EPS), r.logits[:, :-1].double().softmax(-1)
    chosen = ops.top_k(probs, used)
    gates, ups = (torch.einsum("rknw,rw->rkn", w.view(experts, inner, -1)[chosen], normed) for w in (w_gate, w_up))
    downs = torch.einsum("rkwn,rkn->rkw", w_down.view(experts, width, -1)[chosen], ops.swiglu(gates, ups))
    mixed = 1.5 * (downs * ops.routing_weights(probs, chosen)[..., None]).sum(1)
    alone = ops.swiglu(shared.gate.double(), shared.up.double()) @ w_shared.T
    total = mixed + alone * r.logits[:, -1:].double().sigmoid()
    assert r.chosen.tolist() == chosen.tolist()
    for actual, expected in (
        (routed.gate, gates), (routed.up, ups), (routed.swiglu, ops.swiglu(gates, ups)), (routed.down, downs),
        (shared.down, alone), (routed_sum, mixed), (out, total), (stream, total + x),
        (from_planes(after.gained), (total + x) * gain),
    ):  # fmt: skip
        assert_close(actual, expected)
