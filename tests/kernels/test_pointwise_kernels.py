import pytest
import torch
from kernel_bench import EPS, F16, F32, assert_close, read

from tapgate.gates.oracle import ops
from tapgate.kernels.batch import commit, place, previous_rows
from tapgate.kernels.moe.mix import mix_experts
from tapgate.kernels.pointwise import gating, norms
from tapgate.kernels.runtime.launch import intercept

ROWS = 35
OPERANDS = pytest.mark.parametrize("dtype", [torch.float32, torch.float16])


def assert_written(out, operand, expected):
    assert_close(out, expected)
    assert_close(read(operand), expected, F16 if operand.values.dtype == torch.float16 else F32)


def test_norm_adds_first(b):
    x, addend, gain = b.normal(ROWS, 160), b.normal(ROWS, 160), b.normal(160)
    x[3], addend[3] = 0.0, 0.0
    out, stream, operand = b.poison(ROWS, 160), b.poison(ROWS, 160), b.operand(ROWS, 160, torch.float16)
    norms.norm(x, gain, EPS, out, operand, addend, stream)
    assert torch.equal(stream, x + addend)
    assert_written(out, operand, ops.rms_norm(stream.double(), gain.double(), EPS))


def test_an_untapped_norm_writes_only_the_stream_and_the_operand(b):
    x, addend, gain = b.normal(ROWS, 160), b.normal(ROWS, 160), b.normal(160)
    out, stream, operand = b.poison(ROWS, 160), b.poison(ROWS, 160), b.operand(ROWS, 160, torch.float16)
    norms.norm(x, gain, EPS, out, operand, addend, stream, tapped=False)
    assert out.isnan().all() and torch.equal(stream, x + addend)
    assert_close(read(operand), ops.rms_norm(stream.double(), gain.double(), EPS), F16)


@OPERANDS
def test_norm_pair_norms_each_half_alone(b, dtype):
    first, second, gains = b.normal(ROWS, 96), b.normal(ROWS, 96) * 1e3, (b.normal(96), b.normal(96))
    out, operand = b.poison(ROWS, 192), b.operand(ROWS, 192, dtype)
    norms.norm_pair(first, gains[0], second, gains[1], EPS, out, operand)
    halves = [ops.rms_norm(x.double(), gain.double(), EPS) for x, gain in zip((first, second), gains, strict=True)]
    assert_written(out, operand, torch.cat(halves, 1))


@OPERANDS
def test_swiglu_of_strided_and_extreme_inputs(b, dtype):
    both = b.normal(ROWS, 200)
    both[0] *= 1e3
    out, operand = b.poison(ROWS, 96), b.operand(ROWS, 96, dtype)
    gating.swiglu(both[:, :96], both[:, 96:192], out, operand)
    assert_written(out, operand, ops.swiglu(both[:, :96].double(), both[:, 96:192].double()))


@pytest.mark.parametrize("tapped", [False, True])
def test_a_profile_is_charged_for_a_tap_only_if_it_is_written(b, tapped):
    gate, up, out, operand = *b.normal(2, ROWS, 96), b.poison(ROWS, 96), b.operand(ROWS, 96, torch.float16)
    charged = []
    with intercept(lambda call, proceed: (charged.append(call.moved), proceed(call))):
        gating.swiglu(gate, up, out, operand, tapped)
    assert charged == [gate.nbytes + up.nbytes + operand.values.nbytes + 4 * int(out.isfinite().sum())]


def test_gated_norm_works_by_head(b):
    x, gain, z = b.normal(ROWS, 3 * 32), b.normal(32), b.normal(ROWS, 112)[:, 16:]
    out, operand = b.poison(ROWS, 96), b.operand(ROWS, 96, torch.float16)
    gating.gated_norm(x, gain, EPS, z, out, operand)
    normed = ops.rms_norm(x.double().view(ROWS, 3, 32), gain.double(), EPS).flatten(1)
    assert_written(out, operand, normed * ops.silu(z.double()))


def test_gate_heads_takes_the_second_half_of_each_head(b):
    x, projected = b.normal(ROWS, 96), b.normal(ROWS, 192)
    out, operand = b.poison(ROWS, 96), b.operand(ROWS, 96, torch.float16)
    gating.gate_heads(x, projected, 32, out, operand)
    assert_written(out, operand, x * projected.double().view(ROWS, 3, 2, 32)[:, :, 1].flatten(1).sigmoid())


@pytest.mark.parametrize("tapped", [True, False])
def test_experts_are_mixed_added_and_normed(b, tapped):
    r = b.routing(b.normal(ROWS, 6), 3, scale=2.0)
    r.weights.copy_(b.normal(ROWS, 3))
    r.shared_weight.copy_(b.normal(ROWS, 1))
    down, shared, residual, gain = b.normal(ROWS * 3, 96), b.normal(ROWS, 96), b.normal(ROWS, 96), b.normal(96)
    (routed, out, stream, normed), operand = b.poison(4, ROWS, 96), b.operand(ROWS, 96, torch.float16)
    mix_experts(down, shared, r, routed, out, residual, stream, gain, EPS, normed, operand, tapped)
    expected = 2 * (down.double().view(ROWS, 3, 96) * r.weights[..., None]).sum(1)
    mixed = expected + shared.double() * r.shared_weight
    after = ops.rms_norm(residual + mixed, gain.double(), EPS)
    assert_close(stream, residual + mixed)
    assert_close(read(operand), after, F16)
    for tap, wanted in ((routed, expected), (out, mixed), (normed, after)):
        if tapped:
            assert_close(tap, wanted)
        else:
            assert tap.isnan().all()


def test_rows_are_placed_fed_and_committed_by_slot(b):
    batch, lengths = b.batch((2, -9, 3), (0, -9, 2)), b.ints([0, 4, 7])
    hidden, carry, fed = b.normal(5, 96), b.poison(3, 96), b.poison(5, 96)
    carry[2] = 5.0
    place(batch, lengths)
    assert batch.positions.tolist() == [7, 8, 9, 0, 1]
    previous_rows(hidden, carry, batch, fed)
    assert torch.equal(fed, torch.stack([carry[2], hidden[0], hidden[1], torch.zeros_like(hidden[0]), hidden[3]]))
    commit(batch, b.ints([2, 1]), hidden, lengths, carry)
    assert lengths.tolist() == [1, 4, 9]
    assert torch.equal(carry[[2, 0]], hidden[[1, 3]]) and carry[1].isnan().all()
