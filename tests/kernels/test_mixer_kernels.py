from dataclasses import replace

import pytest
import torch
from kernel_bench import EPS, F16, assert_close, from_planes

from tapgate.gates.oracle import ops
from tapgate.kernels.attention.decode import attention_decode
from tapgate.kernels.attention.prefill import attention_prefill
from tapgate.kernels.attention.rope_and_cache import AttentionLayer, AttentionRows, attention_inputs
from tapgate.kernels.deltanet.common import DeltaLayer, DeltaRows
from tapgate.kernels.deltanet.decode import delta_decode
from tapgate.kernels.deltanet.prefill import delta_prefill
from tapgate.kernels.runtime import tiles
from tapgate.model.engine import rope
from tapgate.model.spec import Yarn
from tapgate.tools.fixture import PRESETS

KEY_HEADS, VALUE_HEADS, DIM = 2, 6, 32
KEYS, VALUES = KEY_HEADS * DIM, VALUE_HEADS * DIM
CHANNELS = 2 * KEYS + VALUES


def delta_rows(b, projected):
    widths = (CHANNELS, 2 * KEYS, 2 * VALUE_HEADS, VALUES, VALUES)
    return DeltaRows(projected, *(b.poison(len(projected), width) for width in widths))


def delta_oracle(layer, projected):
    x, z, beta, alpha = projected.double().split([CHANNELS, VALUES, VALUE_HEADS, VALUE_HEADS], 1)
    convolved = ops.silu(ops.conv(torch.zeros_like(x[:3]), x, layer.conv.double().T))
    q, k, v = (part.unflatten(1, (-1, DIM)) for part in convolved.split([KEYS, KEYS, VALUES], 1))
    q, k, gate = ops.l2_norm(q, EPS), ops.l2_norm(k, EPS), ops.softplus(alpha + layer.dt) * layer.a
    output, state = ops.delta_rule(x.new_zeros(VALUE_HEADS, DIM, DIM), q, k, v, gate, beta.sigmoid())
    gated = ops.rms_norm(output, layer.gain.double(), EPS).flatten(1) * ops.silu(z)
    rows = {"convolved": convolved, "unit": torch.cat([q, k], 1), "output": output, "gated": gated}
    return rows | {"gates": torch.cat([beta.sigmoid(), gate], 1)}, state


def test_delta_carries_state_across_chunks_decode_and_a_rollback(b):
    small = (b.normal(4, CHANNELS), b.normal(VALUE_HEADS), -b.normal(VALUE_HEADS).abs() / 4, b.normal(DIM), EPS)
    layer = DeltaLayer(*small, b.poison(2, 3, VALUE_HEADS, DIM, DIM), b.poison(2, 6, CHANNELS))
    projected = b.normal(42, CHANNELS + VALUES + 2 * VALUE_HEADS)
    expected, state = delta_oracle(layer, projected)

    def check(rows, at, start, count, names):
        for name in names:
            assert_close(getattr(rows, name)[at : at + count], expected[name][start : start + count])

    for start, count in ((0, 2), (2, 35), (37, 1)):
        rows = delta_rows(b, projected[start : start + count].clone())
        delta_prefill(layer, b.batch((1, start, count)), rows, b.solved(rows))
        check(rows, 0, start, count, set(expected) - {"gated"})
    rejected = b.normal(2, projected.shape[1])
    delta_decode(
        layer, b.batch((1, 38, 3)), delta_rows(b, torch.cat([projected[38:39], rejected])), b.poison(3, VALUES)
    )
    rows, operand = delta_rows(b, torch.cat([projected[39:], projected[:2]])), b.poison(5, VALUES)
    delta_decode(layer, b.batch((1, 39, 3), (0, 0, 2)), rows, operand)
    check(rows, 0, 39, 3, expected)
    check(rows, 3, 0, 2, expected)
    assert torch.equal(from_planes(operand), rows.gated)
    assert_close(layer.states[1, 41 % 3].transpose(1, 2), state)


def test_the_deepest_run_has_the_bits_of_single_rows(b):
    """Nine rows take more tiles than an engine without a draft has."""
    small = (b.normal(4, CHANNELS), b.normal(VALUE_HEADS), -b.normal(VALUE_HEADS).abs() / 4, b.normal(DIM), EPS)
    projected = b.normal(9, CHANNELS + VALUES + 2 * VALUE_HEADS)

    def in_runs(count):
        layer = DeltaLayer(*small, b.poison(1, count, VALUE_HEADS, DIM, DIM), b.poison(1, count + 3, CHANNELS))
        runs = [delta_rows(b, part.clone()) for part in projected.split(count)]
        for number, rows in enumerate(runs):
            delta_decode(layer, b.batch((0, number * count, count)), rows, b.poison(count, VALUES))
        return torch.cat([rows.gated for rows in runs]), layer.states[0, -1], layer

    together, state, layer = in_runs(9)
    assert_close(together, delta_oracle(layer, projected)[0]["gated"])
    assert all(map(torch.equal, in_runs(1)[:2], (together, state)))


HEADS, KV_HEADS, HEAD = 6, 2, 64
SPEC = replace(PRESETS["tiny"].spec, rope_dims=16, head_dim=HEAD)


def attention_layer(b, capacity, spec=SPEC):
    cycles = torch.tensor(rope.inv_freq_cycles(spec), dtype=torch.float64, device=b.device)
    cache = (b.poison(2, KV_HEADS, capacity, HEAD, dtype=torch.float16) for _ in range(2))
    return AttentionLayer(b.normal(HEAD), b.normal(HEAD), EPS, cycles, rope.magnitude(spec), HEAD**-0.5, *cache)


def attention_rows(b, count):
    q_and_gate, k_and_v = b.normal(count, 2 * (HEADS + KV_HEADS) * HEAD).split(2 * HEADS * HEAD, 1)
    widths = (HEADS, HEADS, KV_HEADS, KV_HEADS, HEADS, HEADS)
    return AttentionRows(q_and_gate, k_and_v, *(b.poison(count, heads * HEAD) for heads in widths))


@pytest.mark.parametrize("yarn", [None, Yarn(4.0, 4096)])
def test_attention_inputs_stay_exact_at_a_far_position(b, yarn):
    spec, start = replace(SPEC, yarn=yarn), 65_533
    layer, rows, batch = attention_layer(b, start + 3, spec), attention_rows(b, 3), b.batch((1, start, 3))
    attention_inputs(layer, batch, rows)
    q = ops.rms_norm(rows.q_and_gate.double().view(3, HEADS, 2, HEAD)[:, :, 0], layer.q_gain.double(), EPS)
    k, v = rows.k_and_v.view(3, 2, KV_HEADS, HEAD).unbind(1)
    k = ops.rms_norm(k.double(), layer.k_gain.double(), EPS)
    assert_close(rows.q_normed, q)
    assert_close(rows.k_normed, k)
    assert_close(rows.q, ops.rope(q, batch.positions, spec), 1e-6)
    assert_close(rows.k, ops.rope(k, batch.positions, spec), 1e-6)
    assert torch.equal(layer.keys[1, :, start:].transpose(0, 1).flatten(1), rows.k.half())
    assert torch.equal(layer.values[1, :, start:].transpose(0, 1), v.half())
    assert layer.keys[0].isnan().all() and layer.keys[1, :, :start].isnan().all()


def attending(b, start, count):
    """A layer whose cache ends with `count` rows from `start`, their queries, and the oracle's output."""
    end = start + count
    layer, rows = attention_layer(b, end + 5), attention_rows(b, count)
    layer.keys[1, :, :end], layer.values[1, :, :end] = b.normal(2, KV_HEADS, end, HEAD)
    rows.q.copy_(b.normal(count, HEADS * HEAD) * 2)
    keys, values = (cache[1, :, :end].transpose(0, 1).double() for cache in (layer.keys, layer.values))
    return layer, rows, ops.attention(rows.q.double().view(count, HEADS, HEAD), keys, values, layer.scale)


@pytest.mark.parametrize("start", [0, tiles.KEY_ROWS - 1, tiles.SPLITS * tiles.KEY_ROWS - 1])
def test_decode_attention_on_both_sides_of_a_split(b, start):
    layer, rows, expected = attending(b, start, 2)
    operand, parts = b.poison(2, HEADS * HEAD), (2, HEADS, tiles.SPLITS)
    attention_decode(layer, b.batch((1, start, 2)), rows, b.poison(*parts, HEAD), b.poison(*parts, 2), operand)
    assert_close(rows.output, expected)
    assert_close(rows.gated, expected * rows.q_and_gate.double().view(2, HEADS, 2, HEAD)[:, :, 1].sigmoid())
    assert torch.equal(from_planes(operand), rows.gated)


@pytest.mark.parametrize(("start", "count"), [(0, tiles.QUERY_ROWS + 1), (tiles.KEY_ROWS + 5, 3)])
def test_prefill_attention_across_tiles(b, start, count):
    layer, rows, expected = attending(b, start, count)
    attention_prefill(layer, b.batch((1, start, count)), rows)
    assert_close(rows.output, expected, F16)
