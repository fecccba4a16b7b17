"""The oracle run as a model: exactly, with rounding imitated, and over the histories that steps can imply."""

from dataclasses import replace

import pytest
import torch
from oracle_support import embedded, embedded_judge, reference, step

from tapgate.gates.judge import Run
from tapgate.gates.oracle import taps
from tapgate.gates.oracle.arithmetic.rounded import Rounding
from tapgate.gates.oracle.error.precision import Precision
from tapgate.gates.oracle.forward import EXACT, Oracle, Variant, forward
from tapgate.gates.oracle.graph.timeline import Timeline
from tapgate.model.errors import BadInput
from tapgate.refsets.source import MemoryTaps

TOKENS = [7 * index * index % 1000 for index in range(80)]
BF16 = Precision("bf16", kv="bf16")


@pytest.fixture(scope="module")
def oracle():
    return Oracle(embedded())


@pytest.fixture(scope="module")
def whole():
    return forward(embedded(), TOKENS)


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


def judged(source, precision):
    return embedded_judge().judge(Run(source, precision))[0]


def test_forward_gives_every_tap_and_logits_near_llama_cpps():
    source = reference().source
    found = forward(embedded(), source.steps[0].tokens)
    assert set(found) == set(taps.tap_names(embedded().spec, "trunk"))
    assert distance(source.read(0, "result_output")[-1], found["result_output"][-1]) < 0.03


def test_steps_with_a_rollback_give_the_rows_of_one_pass(oracle, whole):
    steps = [step("trunk", 0, TOKENS[:70], tapped=False), step("trunk", 70, [*TOKENS[70:72], 1, 2], keep=2)]
    found = oracle.run([*steps, step("trunk", 72, TOKENS[72:])], keep=["result_output", "new_state-2"]).taps
    assert found[0] == {} and set(found[2]) == {"result_output", "new_state-2"}
    assert distance(found[2]["result_output"], whole["result_output"][72:]) < 1e-12
    assert distance(found[2]["new_state-2"], whole["new_state-2"]) < 1e-12


def test_a_step_resumes_from_the_middle_of_another_slots_prompt(oracle, whole):
    steps = [step("trunk", 0, [*TOKENS[:66], 1, 2, 3]), step("trunk", 66, TOKENS[66:], slot=1, prefix_from=0)]
    assert distance(oracle.run(steps, keep=["h_nextn"]).read(1, "h_nextn"), whole["h_nextn"][66:]) < 1e-12
    with pytest.raises(BadInput, match="takes 70 rows from slot 0, which has kept 69"):
        Timeline([steps[0], step("trunk", 70, [1], slot=1, prefix_from=0)], "zero-row", 1024)


def test_variants_in_one_pass_are_those_run_alone(oracle, whole):
    steps, rounded = [step("trunk", 0, TOKENS[:9])], lambda: Variant(Rounding(BF16, seed=3))
    ((_, _, (exact, coarse)),) = oracle.stream(steps, ["h_nextn"], variants=[EXACT, rounded()])
    assert torch.equal(coarse, oracle.run(steps, ["h_nextn"], variant=rounded()).read(0, "h_nextn"))
    assert torch.equal(coarse, coarse.bfloat16().double()) and 1e-3 < distance(coarse, exact) < 0.05
    assert distance(oracle.logits(exact), whole["result_output"][:9]) < 1e-12


def test_an_unknown_tap_or_architecture_is_refused(oracle):
    with pytest.raises(BadInput, match="no tap l_out-9"):
        oracle.run([step("trunk", 0, [1])], keep=["l_out-9"])
    with pytest.raises(BadInput, match="no definition of llama"):
        taps.stages(replace(embedded().spec, architecture="llama"))


def test_each_stage_reads_what_the_one_before_hands_on():
    trunk = [stage for stage in taps.stages(embedded().spec) if stage.graph == "trunk"]
    assert [stage.inputs for stage in trunk[1:]] == [stage.outputs for stage in trunk[:-1]]
    assert taps.cache_taps(trunk[4]) == ["attn_norm-3", "Kcur_proj-3", "Vcur-3", "Kcur_normed-3", "Kcur-3"]


def test_one_op_in_a_coarser_type_passes_only_if_it_is_declared(oracle):
    mixed = Precision(kv="f32", ops=(("conv_output_silu-1", "bf16"), ("new_state-2", "f16")))
    found = oracle.run([step("trunk", 0, TOKENS[:4])], variant=Variant(Rounding(mixed)))
    assert judged(found, mixed).failure is None
    failing = {name for name, score in judged(found, Precision(kv="f32")).scores.items() if score.ratio > 1}
    assert failing == {"conv_output_silu-1", "attn_output-2", "new_state-2"}


def after_bare_history(history, last, taps):
    source = MemoryTaps()
    source.add(history, {})
    source.add(last, taps)
    return embedded_judge().scores(Run(source, BF16))


def test_a_stale_state_fails_after_history_that_came_as_tokens(oracle):
    def linear_attn_out(rows):
        steps = [step("trunk", 0, TOKENS[:rows], tapped=False), step("trunk", rows, TOKENS[64:68])]
        return oracle.run(steps, ["linear_attn_out-0"], variant=Variant(Rounding(BF16))).taps[1]

    steps = step("trunk", 0, TOKENS[:64], tapped=False), step("trunk", 64, TOKENS[64:68])
    assert after_bare_history(*steps, linear_attn_out(64))["linear_attn_out-0"].ratio < 1
    assert after_bare_history(*steps, linear_attn_out(58))["linear_attn_out-0"].ratio > 1


def test_half_a_head_cannot_vanish_after_a_long_prompt(oracle):
    steps = step("trunk", 0, [7 * index * index % 1021 for index in range(400)], tapped=False), step("trunk", 400, [5])
    found = oracle.run(steps, ["Qcur-3", "attn_pregate-3"], variant=Variant(Rounding(BF16))).taps[1]
    found["attn_pregate-3"].view(-1, 256)[:, 128:] = 0
    score = after_bare_history(*steps, found)["attn_pregate-3"]
    assert score.ratio > 2 and score.band > 0.02
