"""The judge on llama.cpp's real taps, clean and altered."""

import math
from dataclasses import replace

import pytest
import torch
from oracle_support import F32, copy_of, embedded, embedded_judge, llama_taps, reference, run_graph, step

from tapgate.gates.judge import Judge, Run, VersusReference, drift
from tapgate.gates.oracle import ops
from tapgate.gates.oracle.error.precision import LLAMA_CPP
from tapgate.gates.oracle.taps import tap_names
from tapgate.gates.oracle.weights import Weights, decoded
from tapgate.refsets.source import Info


def judged(taps, precision=LLAMA_CPP, **options):
    return embedded_judge().judge(Run(taps, precision, **options))[0]


def held(taps, precision=LLAMA_CPP, **options):
    return embedded_judge().judge(VersusReference(Run(taps, precision), reference(), **options))[0]


@pytest.fixture(scope="module")
def exact_taps():
    """A float64 engine, running freely over the set's steps."""
    return run_graph(embedded(), reference().source.steps)


def test_every_tap_of_llama_cpp_is_explained_with_room_to_spare():
    outcome, spec = judged(reference().source, spans=False), embedded().spec
    every = tap_names(spec, "trunk") + tap_names(spec, "draft")
    assert list(outcome.scores) == [name for name in every if name != "gate_sigmoid-4"]  # which llama.cpp does not name
    assert outcome.failure is None and not outcome.unjudged
    assert max(score.ratio for score in outcome.scores.values()) < 0.5
    assert all(score.conclusive_rows >= 0.9 * score.rows for score in outcome.scores.values())
    assert outcome.scores["attn_norm-0"].relative < 2e-7 < 1e-3 < outcome.scores["z-0"].relative


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.needs_gpu)])
def test_scores_are_the_same_when_weights_are_decoded_in_parts(where, exact_taps, monkeypatch):
    jobs = (Run(llama_taps(steps=3), LLAMA_CPP), VersusReference(Run(copy_of(exact_taps, steps=3), F32), reference()))
    whole = embedded_judge().judge(*jobs)
    monkeypatch.setitem(decoded.AT_ONCE, where, 4 * 256 * 256)
    judge = Judge(embedded(), where)
    for ours, theirs in zip(judge.judge(*jobs), whole, strict=True):
        assert ours.failure is None and ours.tied == theirs.tied
        assert {tap: s.ratio for tap, s in ours.scores.items()} == pytest.approx(
            {tap: s.ratio for tap, s in theirs.scores.items()}, abs=1e-3
        )
    assert "q5_k_experts_decoded_as_q4_k" in judge.judge(jobs[0])[0].faults_shown


def test_a_hidden_row_from_before_the_final_norm_is_named_though_the_logits_hide_it():
    taps = llama_taps(lambda name: name != "mtp_h_input-4", steps=2)
    gain = Weights(embedded(), "cpu").whole("blk.4.nextn.hnorm.weight").float()
    taps.taps[1]["mtp_hnorm-4"][1:] = ops.rms_norm(taps.read(0, "l_out-3")[:-1], gain, 1e-6)
    failure = judged(taps).failure
    assert (failure.tap, failure.step) == ("mtp_hnorm-4", 1) and failure.error > 1000 * failure.band
    assert failure.message.endswith("its input h_nextn passed")
    assert failure.matches == ("draft fed the hidden row before the final norm",)


def test_a_bf16_state_is_named():
    taps = llama_taps(steps=1)
    taps.taps[0]["new_state-1"] = taps.read(0, "new_state-1").bfloat16().float()
    failure = judged(taps).failure
    assert (failure.tap, failure.matches) == ("new_state-1", ("recurrent state held in bf16",))
    assert judged(taps, replace(LLAMA_CPP, state="bf16")).failure is None


def test_an_l2_norm_that_clamps_is_named():
    taps = llama_taps(steps=1)
    q = taps.read(0, "conv_output_silu-0")[:, :256].unflatten(1, (2, 128))
    taps.taps[0]["q_conv_predelta-0"] = torch.nn.functional.normalize(q, dim=-1, eps=1e-6)
    failure = judged(taps).failure
    assert (failure.tap, failure.matches) == ("q_conv_predelta-0", ("L2 norm clamps by epsilon instead of adding it",))


def test_one_bad_row_fails_where_it_is_and_matches_nothing():
    taps = llama_taps(steps=3)
    taps.taps[2]["attn_post_norm-2"][3] *= 1 + 1e-5
    failure = judged(taps).failure
    assert (failure.tap, failure.step, failure.row, failure.matches) == ("attn_post_norm-2", 2, 3, ())


def test_a_draft_that_skipped_the_prompt_is_held_to_the_rows_that_it_should_have_written():
    taps = llama_taps(steps=4)
    del taps.steps[1], taps.taps[1]
    assert judged(taps).failure is None
    q, k, v = (taps.read(2, f"mtp_{name}cur-4").unflatten(1, (-1, 256)) for name in "QKV")
    taps.taps[2]["mtp_attn_pregate-4"] = ops.attention(q, k, v, 1 / 16)
    failure = judged(taps).failure
    assert (failure.tap, failure.matches) == ("mtp_attn_pregate-4", ("draft cache never sees the prompt",))


def test_a_kept_draft_row_must_take_the_trunks_token_whatever_its_step_declares():
    tokens = [5, 6, 7, 8]
    taps = run_graph(embedded(), [step("trunk", 0, tokens), step("draft", 0, [5, 6, 7, 99], keep=0)])
    taps.steps[1] = replace(taps.steps[1], keep=4)
    failure = judged(taps, F32).failure
    assert (failure.tap, failure.row) == ("mtp_tok_embd-4", 3) and "predicted token" in failure.matches[0]


@pytest.mark.parametrize(
    ("name", "spoil", "said"),
    [
        ("z-1", lambda x: x.index_fill(0, torch.tensor([2]), math.nan), "z-1 step 0 row 2: it or an input is NaN"),
        ("l_out-0", lambda x: x * math.inf, "NaN or infinite"),
        ("z-1", lambda x: x[:-1], "its shape is [5, 512], not [6, 512]"),
        ("z-1", lambda x: x.T, "its shape is [512, 6]"),
        ("z-1", lambda x: x.int(), "its type is int32"),
        ("conv_states-0", lambda x: x[:0], "its shape is [0, 1024]"),
        ("ffn_moe_topk-1", lambda x: x * 0, "not distinct experts below 6"),
        ("ffn_moe_topk-1", lambda x: x + 6, "not distinct experts below 6"),
        ("ffn_moe_topk-1", lambda x: (x + 1) % 6, "an expert was passed over"),
    ],
)
def test_a_malformed_tap_fails_at_that_tap(name, spoil, said):
    taps = llama_taps(steps=1)
    taps.taps[0][name] = spoil(taps.read(0, name))
    for outcome in (judged(taps), held(taps)):
        assert outcome.failure.tap == name and said in outcome.failure.message


def test_a_required_tap_that_is_missing_fails():
    outcome = judged(llama_taps(lambda name: name != "z-2", steps=1), required=lambda index: ["z-1", "z-2"])
    assert outcome.failure.message == "z-2 step 0: the tap is missing"


def test_a_clause_that_compared_nothing_fails():
    assert judged(llama_taps(lambda name: False, steps=1)).clause("empty").verdict == "fail"


def test_history_and_other_layers_inputs_are_used_but_not_judged():
    history = ("Kcur-3", "Vcur-3", "new_state-2", "conv_state_last-2")
    taps = llama_taps(lambda name: name.endswith(("-2", "-3")) or name == "l_out-1", steps=3)
    taps.info = Info(layers=(2, 3))
    taps.steps[0] = replace(taps.steps[0], tapped=False)
    taps.taps[0] = {name: taps.read(0, name) for name in history}
    outcome = judged(taps, spans=False)
    assert outcome.failure is None and {at for at, _ in outcome.by_step} == {2} and "l_out-1" not in outcome.scores
    taps.taps[0]["Vcur-3"] *= 2
    assert judged(taps, spans=False).failure.tap == "attn_pregate-3"


def test_a_tap_without_its_inputs_is_listed_as_given():
    outcome = judged(llama_taps(lambda name: name.endswith("-2"), steps=1), spans=False)
    assert outcome.failure is None and outcome.unjudged == ["attn_norm-2", "attn_residual-2"]


def tied_router(taps, layer):
    """Swap one row's second expert for its third, with logits that nearly tie."""
    logits, chosen = taps.read(0, f"ffn_moe_logits-{layer}"), taps.read(0, f"ffn_moe_topk-{layer}")
    second, third = logits[0].argsort(descending=True)[1:3]
    logits[0, third] = torch.nextafter(logits[0, second], torch.tensor(-math.inf))
    chosen[0, 1] = third


def test_either_side_of_a_near_tie_passes_and_is_counted():
    taps = llama_taps(lambda name: name in ("ffn_moe_logits-0", "ffn_moe_topk-0"), steps=1)
    tied_router(taps, 0)
    outcome = judged(taps)
    assert outcome.scores["ffn_moe_topk-0"].ratio < 1 and outcome.tied["ffn_moe_topk-0"] == (1, 6)


def test_a_free_run_is_held_to_the_set_and_its_drift_is_only_reported(exact_taps):
    outcome = held(exact_taps, F32)
    assert outcome.failure is None and len(outcome.scores) == 191
    assert 0.1 < max(score.ratio for score in outcome.scores.values()) < 0.75
    distances = drift(exact_taps, reference().source)
    assert [entry["tap"] for entry in distances[:5]] == ["l_out-0", "l_out-1", "l_out-2", "l_out-3", "h_nextn"]
    assert all(1e-4 < entry["error"] < 0.1 for entry in distances)


def test_a_forced_layer_starts_from_the_references_input_and_a_free_one_from_its_own():
    taps = llama_taps(steps=1)
    taps.taps[0]["l_out-1"][:, ::2] *= 1.001  # within its own band, and no input to a forced layer 2
    assert held(taps, forced=True).failure is None
    assert held(taps).failure.tap == "attn_norm-2"


def test_a_tap_that_leaves_the_set_fails(exact_taps):
    taps = copy_of(exact_taps, steps=3)
    taps.taps[2]["ffn_shexp-1"][1] *= 1.5
    failure = held(taps, F32).failure
    assert (failure.tap, failure.step, failure.row) == ("ffn_shexp-1", 2, 1)


def test_experts_are_held_as_a_set():
    taps = llama_taps(steps=1)
    for op in ("topk", "weights_norm", "gate", "up", "swiglu", "down"):
        taps.taps[0][f"ffn_moe_{op}-2"] = taps.read(0, f"ffn_moe_{op}-2").flip(1)
    assert judged(taps).failure is None and held(taps).failure is None


@pytest.mark.parametrize("tap", ["ffn_moe_weights_norm-2", "ffn_moe_down-2"])
def test_experts_come_in_any_order_where_the_choice_has_no_tap_but_each_must_come(tap):
    taps = llama_taps(lambda name: name in ("attn_residual-2", tap), steps=1)
    taps.taps[0][tap] = taps.read(0, tap).flip(1)
    assert judged(taps).failure is None and judged(taps).scores[tap].rows > 3
    taps.taps[0][tap] = taps.read(0, tap)[:, [0, 0]]
    assert judged(taps).failure.tap == tap


def test_another_argmax_passes_only_within_the_two_sides_error():
    taps = llama_taps(lambda name: name in ("l_out-3", "result_output"), steps=1)
    logits = taps.read(0, "result_output")
    top = logits.topk(2)
    row = (top.values[:, 0] - top.values[:, 1]).argmax()
    logits[row, top.indices[row, 1]] = top.values[row, 0] + 0.01
    failure = held(taps).failure
    assert (failure.tap, failure.row) == ("result_output", row)


def test_rows_are_matched_to_the_set_however_the_steps_are_cut():
    first, _, second = reference().source.steps[:3]
    tokens = first.tokens + second.tokens
    steps = [step("trunk", 0, tokens[:4], slot=3), step("trunk", 4, tokens[4:], slot=3)]
    outcome = held(run_graph(embedded(), steps), F32)
    assert outcome.failure is None and outcome.scores["attn_norm-3"].rows == outcome.scores["result_output"].rows == 11
    assert outcome.tied["ffn_moe_topk-3"] == (1, 11) and outcome.scores["l_out-3"].rows == 10
    assert outcome.scores["new_state-0"].rows == 1
