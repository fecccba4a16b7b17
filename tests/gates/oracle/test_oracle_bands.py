"""Each band holds the roundings that real kernels make, and is near enough to them to be of use."""

import functools
import importlib
import math
from dataclasses import replace
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch

from tapgate.gates.oracle import chunked, ops
from tapgate.gates.oracle.error import delta_rule as delta
from tapgate.gates.oracle.error import estimate, matmul
from tapgate.gates.oracle.error.attention import attention
from tapgate.gates.oracle.error.estimate import Estimate
from tapgate.gates.oracle.error.precision import ENGINE, LLAMA_CPP, Precision
from tapgate.gates.oracle.weights import Matrix
from tapgate.model.spec import Yarn
from tapgate.tools.fixture import PRESETS

SPEC = PRESETS["35B-A3B"].spec
Q4_0 = gguf.GGMLQuantizationType.Q4_0
F32 = Precision(kv="f32")
PREFILL = replace(ENGINE, activations="f16")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def exact(x):
    return Estimate.exact(x.double())


def ratio(found, expected):
    """The worst row's error over its band."""
    error = (found.double() - expected.value).flatten(1).norm(dim=1)
    return float((error / estimate.band(expected.variance.flatten(1))).max())


def linear(x, w, stored, precision):
    model = SimpleNamespace(tensors={"w": SimpleNamespace(type=stored)}, activation_quant_of=lambda name: None)
    weights = SimpleNamespace(model=model, row_blocks=lambda name: [Matrix.of(w, stored)])
    return matmul.linear(exact(x), weights, "w", precision)


def activations(kind, rows=24, width=2048):
    x = torch.randn(rows, width)
    if kind == "outliers":
        x[:, [3, 700]] *= 1000
    return {"small": x * 1e-4, "positive": x.abs()}.get(kind, x)


def serial_dot(x, w):
    return torch.from_numpy(np.add.accumulate((x[:, None] * w).numpy(), axis=-1, dtype=np.float32)[..., -1])


def truncated(x, bits):
    return (x.float().view(torch.int32) & -(1 << bits)).view(torch.float32)


def tensor_core(x, w, settle):
    total = torch.zeros(len(x), len(w), dtype=torch.float64)
    for a, b in zip(x.double().split(16, 1), w.double().split(16, 1), strict=True):
        total = settle(total + a @ b.T)
    return total


def in_half(total):
    return total.half().double()


def serial_half_dot(x, w):
    return torch.from_numpy(np.add.accumulate((x.half()[:, None] * w.half()).numpy(), axis=-1)[..., -1])


def toward_zero_f32(total):
    return (total.view(torch.int64) & -(1 << 29)).view(torch.float64)


def eight_bit(x, block, scale=torch.float16):
    blocks = x.unflatten(-1, (-1, block))
    step = blocks.abs().amax(-1, keepdim=True) / 127
    return ((blocks / step).round() * step.to(scale).float()).flatten(-2)


def mmq_with_offsets(x, w):
    """ggml's CUDA kernel for Q4_K: the codes meet rounded activations, and the offset their unrounded sum."""
    offsets = w.unflatten(-1, (-1, 32)).amin(-1)
    sums = x.unflatten(-1, (-1, 32)).sum(-1).half().float()
    return eight_bit(x, 32) @ (w - offsets.repeat_interleave(32, 1)).T + sums @ offsets.T


MATMULS = {
    "serial f32": (F32, "Q4_K", serial_dot),
    "f16 on truncating tensor cores": (PREFILL, "Q4_K", lambda x, w: tensor_core(x.half(), w.half(), toward_zero_f32)),
    "f16 sums, undeclared": (Precision("f16"), "Q8_0", lambda x, w: tensor_core(x.half(), w.half(), in_half)),
    "serial f16 sums": (Precision("f16", accumulation="f16"), "Q8_0", serial_half_dot),
    "serial f16 sums, undeclared": (Precision("f16"), "Q8_0", serial_half_dot),
    "bf16": (Precision("bf16"), "Q8_0", lambda x, w: (x.bfloat16().float() @ w.bfloat16().float().T).bfloat16()),
    "q8_0": (LLAMA_CPP, "Q8_0", lambda x, w: eight_bit(x, 32) @ w.T),
    "q8_K": (LLAMA_CPP, "Q6_K", lambda x, w: eight_bit(x, 256, torch.float32) @ w.T),
    "q8_1 with offsets": (LLAMA_CPP, "Q4_K", mmq_with_offsets),
    "truncated TF32": (LLAMA_CPP, "F32", lambda x, w: tensor_core(truncated(x, 13), truncated(w, 13), toward_zero_f32)),
    "f16 sums": (LLAMA_CPP, "F16", lambda x, w: tensor_core(x.half(), w.half(), in_half)),
}


@pytest.mark.parametrize("kind", ["plain", "outliers", "small", "positive"])
@pytest.mark.parametrize("kernel", MATMULS)
def test_a_matmul_band_holds_its_kernel_and_is_near_it(kernel, kind):
    precision, stored, multiply = MATMULS[kernel]
    x, w = activations(kind), torch.randn(32, 2048) / 45
    w[5] *= 1e-5
    assert 0.02 < ratio(multiply(x, w), linear(x, w, stored, precision)) < 0.75


@pytest.mark.parametrize("width", [512, 17_408])
def test_a_row_of_equal_weights_rounds_as_one_weight_however_wide_it_is(width):
    x, w = activations("positive", width=width), torch.full((1, width), 1 + 0.99 * 2**-11)
    assert 0.1 < ratio(x.half().double() @ w.half().double().T, linear(x, w, "Q8_0", PREFILL)) < 0.25


def test_a_one_wide_tap_that_cancels_raises_no_alarm():
    x, w = activations("plain", rows=400), torch.randn(1, 2048)
    x -= (x @ w.T) * w / w.square().sum()
    assert ratio(serial_dot(x, w), linear(x, w, "F32", F32)) < 0.75


def test_f16_operands_leave_the_f32_band():
    x, w = activations("plain"), torch.randn(32, 2048)
    assert ratio(x.half().float() @ w.T, linear(x, w, "F32", F32)) > 10


def test_f16_sums_leave_the_band_of_declared_f32_sums():
    x, w = activations("plain", width=8192), torch.randn(32, 8192) / 90
    assert (
        ratio(tensor_core(x.half(), w.half(), in_half), linear(x, w, "F16", Precision("f16", accumulation="f32"))) > 1
    )


@pytest.mark.parametrize("kind", ["plain", "outliers", "small"])
def test_a_norm_band_holds_a_serial_sum(kind):
    x, gain = activations(kind, rows=200), torch.rand(2048) + 0.5
    mean = torch.from_numpy(np.add.accumulate(x.square().numpy(), axis=1)[:, -1:]) / 2048
    expected = estimate.rms_norm(exact(x), gain.double(), 1e-6, F32)
    assert 0.02 < ratio(x * (mean + 1e-6).rsqrt() * gain, expected) < 1


@pytest.mark.parametrize("levels", [2, 4, 16])
def test_a_norm_band_holds_a_serial_sum_of_few_distinct_values(levels):
    x = ((torch.randint(levels, (200, 32, 64)) - levels / 2.1) * (torch.rand(200, 32, 1) + 1)).flatten(1)
    mean = torch.from_numpy(np.add.accumulate(x.square().numpy(), axis=1)[:, -1:]) / 2048
    expected = estimate.rms_norm(exact(x), torch.ones(2048).double(), 1e-6, F32)
    assert 0.1 < ratio(x * (mean + 1e-6).rsqrt(), expected) < 0.7


def test_softplus_may_lose_a_small_result_in_its_one():
    x = torch.linspace(-30, 30, 400)[:, None]
    assert ratio((1 + x.exp()).log(), estimate.softplus(exact(x), F32)) < 0.5


@pytest.mark.parametrize("position", [1, 4096, 262_143])
def test_f32_angles_pass_at_any_position_unless_exact_ones_were_declared(position):
    x, positions = torch.randn(1, 4, 256), torch.tensor([position])
    steps = torch.full((32,), SPEC.rope_base ** (-2 / 64))
    steps[0] = position
    angles = torch.from_numpy(np.multiply.accumulate(steps.numpy()))
    a, b = x[..., :32], x[..., 32:64]
    found = torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos(), x[..., 64:]], -1)
    assert ratio(found, estimate.rope(exact(x), positions, SPEC, F32)) < 0.5
    assert (ratio(found, estimate.rope(exact(x), positions, SPEC, ENGINE)) > 1) == (position > 1)


def test_yarn_stretches_slow_pairs_and_leaves_fast_ones():
    position = torch.tensor([1000])
    plain, _ = ops.rope_angles(position, SPEC)
    angles, factor = ops.rope_angles(position, replace(SPEC, yarn=Yarn(4, 262_144)))
    stretch = (plain / angles)[0]
    assert stretch[:15].eq(1).all() and stretch[22:].allclose(torch.tensor(4.0).double()) and 1 < stretch[18] < 4
    assert factor == pytest.approx(1 + 0.1 * math.log(4))
    assert ops.rope_angles(position * 2, replace(SPEC, rope_linear_factor=2))[0].allclose(plain)


def half(x):
    return x.half().float()


def attend(q, k, v, settle=lambda p: p):
    """One KV head, for the last row."""
    p = (q[0] @ k[:, 0].T / 8).softmax(-1)
    return (settle(p) @ v[:, 0])[None]


ATTENTIONS = {
    "f32 on an f16 cache": (ENGINE, lambda q, k, v: attend(q, half(k), half(v))),
    "f16 operands": (PREFILL, lambda q, k, v: attend(half(q), half(k), half(v), half)),
    "an unrounded cache": (Precision(), attend),
    "a bf16 cache": (Precision(kv="bf16"), lambda q, k, v: attend(q, k.bfloat16().float(), v.bfloat16().float())),
    "a q8_0 cache": (Precision(kv="q8_0"), lambda q, k, v: attend(q, eight_bit(k, 32), eight_bit(v, 32))),
}


@pytest.mark.parametrize("distinct", [4096, 3])
@pytest.mark.parametrize("kernel", ATTENTIONS)
def test_an_attention_band_holds_its_kernel_but_not_a_lost_tile(kernel, distinct):
    precision, engine = ATTENTIONS[kernel]
    q, tokens = torch.randn(1, 4, 64) * 2, torch.arange(4096) * distinct // 4096
    k, v = torch.randn(distinct, 1, 64)[tokens], torch.randn(distinct, 1, 64)[tokens]
    expected = attention(exact(q), [exact(k)], [exact(v)], tokens, 1 / 8, precision)
    assert ratio(engine(q, k, v), expected) < 0.75
    assert ratio(engine(q, k[1024:], v[1024:]), expected) > 1


def mlx_affine(bits):
    def stored(x):
        mx = importlib.import_module("mlx.core")
        packed = mx.quantize(mx.array(x.numpy()), group_size=64, bits=bits)
        return torch.from_numpy(np.array(mx.dequantize(*packed, group_size=64, bits=bits)))

    return stored


def ggml_q4_0(x):
    return torch.from_numpy(gguf.dequantize(gguf.quantize(x.numpy(), Q4_0), Q4_0))


def rotated(stored, size):
    """As llama.cpp keeps a quantized cache: each run of `size` channels times a Hadamard matrix."""
    hadamard = functools.reduce(torch.kron, [torch.tensor([[1, 1], [1, -1]]) / 2**0.5] * int(math.log2(size)))
    matrix = torch.block_diag(*[hadamard] * (256 // size))
    return lambda x: stored(x @ matrix) @ matrix


CACHES = {
    "FP8": ("fp8", lambda x: x.to(torch.float8_e4m3fn).float()),
    "FP8 with a scale": ("fp8", lambda x: (x / 0.02).to(torch.float8_e4m3fn).float() * 0.02),
    "q4_0": ("q4_0", ggml_q4_0),
    "q4_0, rotated in parts": ("q4_0", rotated(ggml_q4_0, 64)),
    "q4_0, rotated whole": ("q4_0", rotated(ggml_q4_0, 256)),
    "MLX, 8 bits": ("q8_0", mlx_affine(8)),
    "MLX, 4 bits": ("q4_0", mlx_affine(4)),
}


@pytest.mark.parametrize(("distinct", "loud"), [(256, 0), (256, 6), (2, 0)])
@pytest.mark.parametrize("cache", CACHES)
def test_a_quantized_cache_passes_only_if_it_is_declared(cache, distinct, loud):
    kv, stored = CACHES[cache]
    q, tokens = torch.randn(1, 4, 256) / 2, torch.arange(256) % distinct
    k, v = ((torch.randn(distinct, 1, 256) + loud * (torch.arange(256) == 9))[tokens] for _ in range(2))
    found = attend(q, stored(k), stored(v))
    declared, undeclared = (
        attention(exact(q), [exact(k)], [exact(v)], tokens, 1 / 8, p) for p in (Precision(kv=kv), Precision())
    )
    assert 0.02 < ratio(found, declared) < 0.5 and ratio(found, undeclared) > 1
    assert ((found - declared.value).square() / declared.variance).mean() < 2


@pytest.mark.parametrize(
    ("rows", "accumulation", "passes"),
    [(500, None, True), (4000, None, True), (4000, "f32", False), (30_000, None, False), (30_000, "f16", True)],
)
def test_ggml_may_lose_small_terms_in_attentions_f16_sum_but_not_most_of_them(rows, accumulation, passes):
    q, k, v = torch.randn(1, 1, 64), torch.randn(rows, 1, 64), torch.randn(1, 1, 64).expand(rows, 1, 64)
    scores = q[0] @ k[:, 0].T / 8
    terms = (scores - scores.max()).exp().T
    found = torch.from_numpy(np.add.accumulate((terms * v[:, 0]).half().numpy())[-1]) / terms.sum()
    precision, tokens = Precision("ggml", accumulation=accumulation), torch.zeros(rows, dtype=torch.long)
    share = ratio(found[None, None], attention(exact(q), [exact(k)], [exact(v)], tokens, 1 / 8, precision))
    assert share < 0.75 if passes else share > 1


@pytest.mark.parametrize(("activations", "distinct"), [("f16", 1000), ("bf16", 1), ("ggml", 1000), ("ggml", 1)])
def test_half_a_head_leaves_the_band_at_the_end_of_the_context(activations, distinct):
    q, k, tokens = torch.randn(1, 1, 32), torch.randn(SPEC.context, 1, 32), torch.arange(SPEC.context) % distinct
    v = (torch.randn(distinct, 1, 32) / 4 + 1)[tokens]
    expected = attention(exact(q), [exact(k)], [exact(v)], tokens, 1 / 8, Precision(activations))
    assert ratio(expected.value * (torch.arange(32) < 16), expected) > 1.5


def test_attention_takes_a_long_run_of_distinct_tokens_in_blocks():
    q, k, v = (torch.randn(400, heads, 8).double() for heads in (4, 1, 1))
    expected = attention(exact(q), [exact(k)], [exact(v)], torch.arange(400).flip(0), 1, F32)
    torch.testing.assert_close(expected.value, ops.attention(q, k, v, 1))


def test_attention_on_the_same_cache_is_held_far_inside_the_caches_rounding():
    q, k, v = torch.randn(1, 4, 64), torch.randn(50, 1, 64), torch.randn(50, 1, 64)
    assert ratio(attend(q, k, v), attention(exact(q), [exact(k)], [exact(v)], torch.arange(50), 1 / 8, ENGINE)) > 10


def delta_inputs(rows, alike):
    """Keys and queries that share a direction, as trained ones do, and heads from forgetful to lasting."""
    shared = alike * torch.randn(1, 4, 64)
    q, k = (ops.l2_norm(torch.randn(rows, 4, 64) + shared, 1e-6) for _ in range(2))
    gate = -torch.rand(rows, 4) * torch.tensor([30, 1, 1e-2, 1e-5])
    return torch.randn(4, 64, 64) / 8, q, k, torch.randn(rows, 4, 64), gate, torch.rand(rows, 4)


@pytest.mark.parametrize("alike", [0, 3])
def test_the_delta_rules_band_holds_f32_but_not_a_bf16_state(alike):
    inputs = delta_inputs(200, alike)
    expected = delta.delta_rule(*map(exact, inputs), F32)
    out, state = ops.delta_rule(*inputs)
    assert 0.01 < ratio(out, expected) < 0.5
    assert ratio(state[None], expected.state[None]) < 0.5
    assert ratio(state.bfloat16()[None], expected.state[None]) > 10
    coarse = delta.delta_rule(*map(exact, inputs), Precision(state="bf16"))
    assert ratio(state.bfloat16()[None], coarse.state[None]) < 0.5


def test_the_rule_in_blocks_gives_the_values_of_the_rule_row_by_row():
    inputs = [x.double() for x in delta_inputs(150, 3)]
    inputs[4][70] = -math.inf
    torch.testing.assert_close(chunked.delta_rule(*inputs), ops.delta_rule(*inputs), rtol=0, atol=1e-11)


def chunked_in_bf16(state, q, k, v, gate, beta):
    """A chunked kernel with an f32 state, and every matmul's operands in bf16."""
    outputs = []
    for qs, ks, vs, g, b in zip(
        *(x.transpose(0, 1).split(64, 1) for x in (q, k, v, gate[..., None], beta[..., None])), strict=True
    ):
        total = g.cumsum(1)
        decays = (total - total.mT).tril().exp().tril()
        inverse = bf16(((bf16(b * ks) @ ks.mT * decays).tril(-1) + torch.eye(g.shape[1])).inverse())
        writes = bf16(inverse @ bf16(b * vs)) - bf16(inverse @ bf16(b * ks * total.exp())) @ bf16(state).mT
        outputs.append(bf16((total.exp() * (qs @ bf16(state).mT) + bf16(qs @ ks.mT * decays) @ bf16(writes)) / 8))
        state = total[:, -1:].exp() * state + bf16(writes * decays[:, -1, :, None]).mT @ ks
    return torch.cat(outputs, 1).transpose(0, 1), state


def bf16(x):
    return x.bfloat16().float()


@pytest.mark.parametrize("alike", [0, 3, 1000])
def test_the_delta_rules_band_holds_a_chunked_bf16_kernel_and_does_not_grow_with_the_prompt(alike):
    inputs = [bf16(x) for x in delta_inputs(640, alike)]
    expected = delta.delta_rule(*map(exact, inputs), Precision("bf16"))
    out, state = chunked_in_bf16(*inputs)
    assert 0.03 < ratio(out, expected) < 0.4 and ratio(state[None], expected.state[None]) < 0.4
    early, late = (
        expected.variance[rows].sum() / expected.value[rows].square().sum()
        for rows in (slice(64, 128), slice(-64, None))
    )
    assert late < 2 * early


@pytest.mark.parametrize("alike", [0, 3])
@pytest.mark.parametrize("uncertain", range(6), ids=["state", "q", "k", "v", "gate", "beta"])
def test_an_inputs_error_is_carried_through_the_delta_rule(uncertain, alike):
    inputs = [exact(x) for x in delta_inputs(40, alike)]
    deviation = 1e-3 * inputs[uncertain].value.abs()
    disturbed = [x.value for x in inputs]
    disturbed[uncertain] = disturbed[uncertain] + deviation * torch.randn_like(deviation)
    inputs[uncertain] = inputs[uncertain].widened(deviation.square())
    assert 0.02 < ratio(ops.delta_rule(*disturbed)[0], delta.delta_rule(*inputs, F32)) < 0.6
