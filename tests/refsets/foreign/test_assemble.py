"""Fused tensors, pairs, scales, shards and packed passes, against values that are built the other way round."""

import json
from dataclasses import replace

import pytest
import torch

from tapgate.refsets.errors import TapSetError
from tapgate.refsets.foreign.open import input_files, open_taps
from tapgate.tools.fixture import PRESETS

SPEC = replace(
    PRESETS["tiny"].spec, width=4, vocab=10, key_heads=4, value_heads=8, delta_dim=4, heads=4, kv_heads=2, head_dim=3
)
TOKENS = [5, 6, 7]


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def opened(folder, shards, names=None, step=None, spec=SPEC):
    """One step, with a file for each rank."""
    files = [f"{rank}.pt" for rank in range(len(shards))]
    for file, arrays in zip(files, shards, strict=True):
        torch.save(arrays, folder / file)
    (folder / "manifest.json").write_text(json.dumps({"steps": [(step or {"tokens": TOKENS}) | {"shards": files}]}))
    assert {file.name for file in input_files(folder)} == {"manifest.json", *files}
    return open_taps(folder, spec, names)


def assert_holds(taps, step, wanted):
    assert set(taps.names(step)) == set(wanted)
    for name, value in wanted.items():
        assert torch.equal(taps.read(step, name).flatten(), value.flatten()), name


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_fused_projections_are_split_and_their_heads_joined(tmp_path, ranks):
    q, k, v, z = random(3, 4, 4), -random(3, 4, 4), random(3, 8, 4), -random(3, 8, 4)
    query, key, value = random(3, 4, 2, 3), random(3, 2, 3), -random(3, 2, 3)
    grouped = [0, 4, 1, 5, 2, 6, 3, 7]

    def share(heads, rank):
        copies = heads.repeat_interleave(max(ranks // heads.shape[1], 1), 1)  # two KV heads on four ranks
        return copies.chunk(ranks, 1)[rank]

    def of_rank(rank):
        qkvz = [share(part, rank).flatten(1) for part in (q, k, v[:, grouped], z[:, grouped])]
        qkv = [part.flatten(1) for part in (share(query, rank).transpose(1, 2), share(key, rank), share(value, rank))]
        return {"qkvz.0": torch.cat(qkvz, 1), "qkv.1": torch.cat(qkv, 1)}

    rules = {
        "qkvz.{n}": {"split": ["linear_attn_qkv_mixed-{n}", "z-{n}"]},
        "qkv.{n}": {"split": ["Qcur_full-{n}", "Kcur_proj-{n}", "Vcur-{n}"]},
    }
    names = {"names": rules, "value_heads": "grouped", "query_gate": "split"}
    wanted = {"linear_attn_qkv_mixed-0": torch.cat([q, k, v], 1), "z-0": z}
    wanted |= {"Qcur_full-1": query, "Kcur_proj-1": key, "Vcur-1": value}
    assert_holds(opened(tmp_path, [of_rank(rank) for rank in range(ranks)], names), 0, wanted)


def test_sharded_states_and_windows_are_joined(tmp_path):
    state, parts = random(8, 4, 4), (random(3, 16), -random(3, 16), random(3, 32))
    shards = [
        {"new_state-0": state.chunk(2)[r].mT, "conv_states-0": torch.cat([p.chunk(2, 1)[r] for p in parts], 1).T}
        for r in (0, 1)
    ]
    taps = opened(tmp_path, shards, {"state": "kv", "conv_window": "channels-first"})
    assert_holds(taps, 0, {"new_state-0": state, "conv_states-0": torch.cat(parts, 1)})


def test_shards_are_summed_unless_they_were_reduced(tmp_path):
    x, y = random(3, 4).bfloat16(), random(4, 3).T.bfloat16()
    shards = [{"partial": part, "reduced": x, "l_out-0": x, "head": part} for part in (x, y)]
    rules = {"partial": {"tap": "ffn_out-0", "shards": "sum"}, "reduced": {"tap": "ffn_out-1", "shards": "sum"}}
    taps = opened(tmp_path, shards, rules | {"head": {"tap": "result_output", "shards": "join"}})
    assert_holds(taps, 0, {"ffn_out-0": x + y, "ffn_out-1": x, "l_out-0": x, "result_output": torch.cat([x, y], 1)})
    assert taps.read(0, "ffn_out-0").dtype == torch.bfloat16


def test_shards_may_lie_in_one_file(tmp_path):
    z, names = random(3, 32), {"rank{rank}.z.{n}": "z-{n}"}
    assert_holds(opened(tmp_path, [{"rank1.z.0": z[:, 16:], "rank0.z.0": z[:, :16]}], names), 0, {"z-0": z})
    with pytest.raises(TapSetError, match="rank 1 has no shard"):
        opened(tmp_path, [{"rank2.z.0": z[:, 16:], "rank0.z.0": z[:, :16]}], names)


def test_a_pair_is_added_and_a_scale_undone(tmp_path):
    hidden, residual, q = random(3, 4).bfloat16(), random(1, 3, 4).bfloat16(), random(3, 16)
    names = {
        "layers.{n}.0": {"tap": "l_out-{n}", "add": "layers.{n}.1"},
        "q": {"tap": "q_conv_predelta-0", "scale": "sqrt(delta_dim)"},
        "k": {"tap": "k_conv_predelta-0", "scale": -0.5},
    }
    taps = opened(tmp_path, [{"layers": {1: (hidden, residual)}, "q": q / 2, "k": q * -2}], names)
    assert_holds(taps, 0, {"l_out-1": hidden + residual, "q_conv_predelta-0": q, "k_conv_predelta-0": q})
    assert taps.read(0, "l_out-1").dtype == torch.bfloat16


def test_a_fallback_gives_way_and_a_maps_own_rules_outrank_its_preset(tmp_path):
    x, norm = random(3, 4), "model.layers.{}.input_layernorm.output.{}".format
    arrays = {"spare.0": -x, "spare.1": -x, norm(1, 0): x, norm(1, 1): x, "other": x}
    rules = {"spare.{n}": {"tap": "l_out-{n}", "fallback": True}, norm("{n}", 0): None}
    assert_holds(opened(tmp_path, [arrays], {"preset": "vllm", "names": rules}), 0, {"l_out-0": x, "l_out-1": -x})


@pytest.mark.parametrize(
    ("rule", "array", "cause"),
    [
        ({"split": ["beta-0", "alpha-0"]}, random(3, 15), r"\[3, 15\], not 3 rows of beta-0 \(8\) \+ alpha-0 \(8\)"),
        ({"split": ["beta-0", "alfa-0"]}, random(3, 16), "alfa-0 is no part"),
        ({"tap": "beta-0", "add": "b"}, random(3, 8), r"shapes \[3, 8\] and \[2\]"),
        ({"tap": "beta-0", "scale": 2}, torch.ones(3, 8).int(), "not floats"),
    ],
)
def test_an_array_that_does_not_fit_its_rule_is_named(tmp_path, rule, array, cause):
    with pytest.raises(TapSetError, match=cause):
        opened(tmp_path, [{"a": array, "b": random(2)}], {"a": rule}).read(0, "beta-0")


@pytest.mark.parametrize("logit_rows", [2, 8])
def test_a_padded_batch_is_cut_into_its_sequences(tmp_path, logit_rows):
    hidden, q, states, logits = random(2, 4, 4), random(8, 4, 3), random(2, 8, 4, 4), random(logit_rows, 10)
    arrays = {"l_out-0": hidden, "Qcur-1": q.transpose(0, 1), "new_state-0": states, "result_output": logits}
    arrays["tokens"] = torch.tensor([[0, 5, 6, 7], [8, 9, 0, 0]])
    second = {"tokens": [8, 9], "slot": 4, "start": 2, "prefix_from": 0, "keep": 1}
    step = {"sequences": [{"padding": 1}, {"rows": 3}, second, {"padding": 2}]}
    taps = opened(tmp_path, [arrays], {"heads_first": ["Qcur"]}, step)
    assert [(s.slot, s.tokens, s.start, s.keep) for s in taps.steps] == [(0, (5, 6, 7), 0, 3), (4, (8, 9), 2, 1)]
    for index, rows in enumerate([slice(1, 4), slice(4, 6)]):
        wanted = {"l_out-0": hidden.flatten(0, 1)[rows], "Qcur-1": q[rows], "new_state-0": states[index]}
        assert_holds(taps, index, wanted | {"result_output": logits[index if logit_rows == 2 else rows]})


def test_padding_that_is_not_declared_is_named(tmp_path):
    step = {"sequences": [{"tokens": [5, 6]}, {"tokens": [7]}]}
    with pytest.raises(TapSetError, match="does not divide into 3 packed rows"):
        opened(tmp_path, [{"l_out-0": random(4, 4)}], step=step).read(0, "l_out-0")
    with pytest.raises(TapSetError, match="has 3 rows, but 'tokens' in its file has 4"):
        opened(tmp_path, [{"tokens": [5, 6, 7, 0]}], step=step)


@pytest.mark.parametrize("ranks", [1, 2])
def test_qwen3next_fuses_its_delta_projections_key_head_by_key_head(tmp_path, ranks):
    q, k, v, z = random(3, 4, 4), -random(3, 4, 4), random(3, 4, 8), -random(3, 4, 8)  # by key head
    beta, alpha = random(3, 4, 2), -random(3, 4, 2)
    fused = {"qkvz": torch.cat([q, k, v, z], 2), "ba": torch.cat([beta, alpha], 2)}
    shards = [
        {f"model.layers.0.linear_attn.in_proj_{name}.output": of.chunk(ranks, 1)[rank] for name, of in fused.items()}
        for rank in range(ranks)
    ]
    taps = opened(tmp_path, shards, "vllm", spec=replace(SPEC, grouped_value_heads=True))
    mixed = torch.cat([part.flatten(1) for part in (q, k, v)], 1)
    assert_holds(taps, 0, {"linear_attn_qkv_mixed-0": mixed, "z-0": z, "beta-0": beta, "alpha-0": alpha})
