"""qwen4exp's definition, its history, and the bands of its choice of blocks."""

import math
from dataclasses import replace

import pytest
import torch
from checkpoint_export import export
from oracle_support import F32, copy_of, run_graph, step
from qwen4exp_support import STEPS, TOKENS, is_layer_output, small_qwen4exp

from tapgate.gates.judge import Judge, Run
from tapgate.gates.oracle import ops
from tapgate.gates.oracle.arithmetic.rounded import Rounding
from tapgate.gates.oracle.error import selection
from tapgate.gates.oracle.error.estimate import Estimate
from tapgate.gates.oracle.error.precision import Precision
from tapgate.gates.oracle.forward import Oracle, Variant, forward
from tapgate.gates.oracle.taps import head_input, tap_names
from tapgate.gates.oracle.weights import Weights
from tapgate.model.spec import Indexer, Ngram

TOP_K = "indexer_top_k-2"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return small_qwen4exp(tmp_path_factory.mktemp("qwen4exp"))


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """With one indexer head, half of all scores are exactly 0."""
    return small_qwen4exp(tmp_path_factory.mktemp("tied"), indexer=Indexer(1, 16, 16), has_draft=False)


def test_the_logits_are_those_of_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    model = small_qwen4exp(tmp_path, indexer=Indexer(16, 16, 8))  # so many heads leave no ties
    export(model, tmp_path / "checkpoint")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint", dtype=torch.float32)
    tokens = [*TOKENS[:20], model.spec.ngram.eos, *TOKENS[20:40]]
    with torch.no_grad():
        logits = theirs(torch.tensor([tokens])).logits[0]
    ours = forward(model, tokens)["result_output"]
    assert ((ours - logits).norm(dim=1) / ours.norm(dim=1)).max() < 1e-5


def test_ngram_hashes_wrap_at_64_bits_and_stop_at_eos():
    ngram = Ngram(0, (2**64 - 59, 2**63 + 9, 2**61 - 1), (0, 101, 204, 311), (101, 103, 107, 109), 8, 4, eos=99)
    windows = ops.ngram_windows(torch.tensor([7, 9, 11, 99, 5, 6]), ngram)
    assert windows.tolist() == [[7, 99, 99], [9, 7, 99], [11, 9, 7], [99, 11, 9], [5, 99, 99], [6, 5, 99]]
    for window, rows in zip(windows.tolist(), ops.ngram_rows(windows, ngram).tolist(), strict=True):
        a, b, c = (token * factor % 2**64 for token, factor in zip(window, ngram.multipliers, strict=True))
        assert rows == [(a ^ b) % 101, (a ^ b) % 103 + 101, (a ^ b ^ c) % 107 + 204, (a ^ b ^ c) % 109 + 311]


def test_only_the_touched_rows_of_the_table_are_read(model, monkeypatch):
    read, rows = {}, Weights.rows
    monkeypatch.setattr(Weights, "rows", lambda self, name, index: rows(self, name, read.setdefault(name, index)))
    monkeypatch.setattr(Weights, "_whole", lambda self, name: pytest.fail(f"{name} was decoded whole"))
    Oracle(model).run([step("trunk", 0, TOKENS[:3])], keep=["ple_embd"])
    assert {name: len(index) for name, index in read.items()} == {"per_layer_token_embd.weight": 3 * 8}


def test_steps_and_rollbacks_leave_the_history_of_one_pass(model):
    text = (TOKENS * 2)[:70]
    whole = forward(model, text)
    steps, start = [], 0
    for kept, rejected in ((1, 0), (1, 2), (12, 3), (1, 3), (2, 1), (1, 0), (52, 0)):
        steps.append(step("trunk", start, [*text[start : start + kept], *TOKENS[-rejected:][:rejected]], keep=kept))
        start += kept
    parts = run_graph(model, steps)
    for name in ("ple_embd", "ple_conv_out-1", "indexer_pool_k_new-2", TOP_K, "result_output"):
        joined = torch.cat([parts.read(index, name)[: own.keep] for index, own in enumerate(steps)])
        assert joined.allclose(whole[name], rtol=0, atol=1e-9)
    assert Oracle(model).logits(whole[head_input(model.spec, "trunk")]).allclose(whole["result_output"])


def test_attention_is_dense_until_a_block_must_be_left_out(model, tmp_path):
    dense = small_qwen4exp(tmp_path, key_blocks=(0, 0, 0))
    assert TOP_K not in tap_names(dense.spec, "trunk")
    ours, theirs = (forward(each, TOKENS[:16])["attn_pregate-2"] for each in (model, dense))
    assert ((ours - theirs).norm(dim=1) > 1e-9).tolist() == [False] * 11 + [True] * 5


@pytest.mark.parametrize(
    ("chosen", "margin", "excused"),
    [
        ([1, 0], 0, True),
        ([0, 2], 0.01, True),  # a near-tie
        ([0, 3], 1, False),
        ([1, 2], 1.01, False),
        ([0, 0], 1, False),  # each of these leaves a place empty
        ([0, -1], 1, False),
        ([0, 4], 1, False),
    ],
)
def test_a_choice_is_excused_only_within_its_band(chosen, margin, excused):
    scores = torch.tensor([[3, 2, 1.99, 1, -math.inf]], dtype=torch.float64)
    found, band = selection.regret(Estimate(scores, torch.full_like(scores, 1e-6)), torch.tensor([chosen]))
    assert (found.item(), bool(found <= band)) == (pytest.approx(margin), excused)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x.where(x > 0, 1000), "1 place left empty"),
        (lambda x: x + 0.5, "it holds values that are not block numbers"),
        (lambda x: x[:, :1], "its shape is [29, 1], not [29, 2]"),
    ],
)
def test_a_malformed_choice_fails_by_name(model, spoil, message):
    taps = copy_of(run_graph(model, STEPS[:1]), lambda name: name in ("l_out-1", TOP_K))
    taps.taps[0][TOP_K] = spoil(taps.read(0, TOP_K))
    failure = Judge(model).judge(Run(taps, F32))[0].failure
    assert failure.tap == TOP_K and message in failure.message


def test_exact_ties_may_be_broken_either_way_tapped_or_not(tied):
    steps, judge = [step("trunk", 0, TOKENS)], Judge(tied)
    taps = Oracle(tied).run(steps, variant=Variant(Rounding(F32)))
    differs = (taps.read(0, TOP_K).sort().values != run_graph(tied, steps).read(0, TOP_K).sort().values).any(1)
    assert 5 < differs.sum() < 40
    for keep in (lambda name: True, is_layer_output):
        assert judge.judge(Run(copy_of(taps, keep), F32))[0].failure is None

    # A tie widens the band of its own row only.
    last = copy_of(taps, is_layer_output)
    last.taps[0]["l_out-2"] *= 1.001
    assert len(TOKENS) - 40 < judge.scores(Run(last, F32))["l_out-2"].failing < len(TOKENS) - 5


@pytest.mark.parametrize(
    "precision",
    [Precision("bf16", kv="bf16"), Precision("f16"), Precision("ggml"), replace(F32, kv="fp8")],
    ids=str,
)
def test_an_engine_that_rounds_as_it_declares_passes(model, precision):
    taps, judge = Oracle(model).run(STEPS, variant=Variant(Rounding(precision))), Judge(model)
    for keep in (lambda name: True, is_layer_output):
        [outcome] = judge.judge(Run(copy_of(taps, keep), precision))
        assert outcome.failure is None and not outcome.blunt
