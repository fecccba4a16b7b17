"""Each known fault fails at its tap and is named, over steps with rollbacks, chains and a reused slot."""

from dataclasses import replace

import pytest
from oracle_support import F32, copy_of, embedded, embedded_judge, llama_taps, run_graph, step

from tapgate.gates.judge import Judge, Run, coverage
from tapgate.gates.judge.diagnose.signatures import FAULTS, KNOWN_FAULTS, qwen4exp
from tapgate.gates.oracle.error.precision import LLAMA_CPP, Precision
from tapgate.model.spec import Yarn
from tapgate.tools.fixture import tiny_model

STEPS = [
    step("trunk", 0, [11, 12, 13]),
    step("draft", 0, [11, 12, 13]),
    step("trunk", 3, [14, 15]),
    step("draft", 3, [14, 15]),
    step("draft", 5, [16], keep=0),
    step("draft", 6, [17], keep=0, chained=True),
    step("trunk", 5, [16, 17, 18], keep=2),
    step("trunk", 7, [40]),
    step("trunk", 0, [50]),
]

# The op, and the step, at which each first shows.
EXPECTED = {
    "L2 norm clamps by epsilon instead of adding it": ("q_conv_predelta", 0),
    "L2 norm takes the mean, not the sum": ("q_conv_predelta", 0),
    "tiled value heads read as grouped": ("attn_output", 0),
    "+1 added to norm gains twice": ("attn_norm", 0),
    "RoPE frequencies from the head width, not the rotary width": ("Qcur", 0),
    "RoPE turns the whole head": ("Qcur", 0),
    "delta output held in f16": ("attn_output", 0),
    "Q5_K experts decoded as Q4_K": ("ffn_moe_down", 0),
    "every third value head's z never written": ("z", 0),
    "draft fed the hidden row before the final norm": ("mtp_h_input", 1),
    "chained step fed the draft's un-normed output": ("mtp_h_input", 5),
    "hidden and embedding concatenated in the wrong order": ("mtp_concat", 1),
    "draft norm gains lack their +1": ("mtp_enorm", 1),
    "RoPE scaling applied to the trunk only": ("mtp_Qcur", 1),
    "draft's shared expert never loaded": ("mtp_ffn_shexp", 1),
    "draft cache never sees the prompt": ("mtp_attn_pregate", 3),
    "recurrent state held in bf16": ("state", None),
    "rejected rows stay in the recurrent state": ("state", 7),
    "state rolled back, conv window not": ("conv_states", 7),
    "plain pass after a multi-row keep reads the first snapshot": ("state", 7),
    "verified state never committed": ("state", 6),
    "second prompt chunk ignores the carried state": ("conv", 2),
    "a reused slot inherits its old state": ("state", 8),
}
[AS_TILED] = (fault for fault in FAULTS if fault.id == "value_heads_read_as_tiled")  # only qwen3next can have it


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    types = {"ffn_down_exps": "Q5_K", "*": "Q8_0"}
    path = tmp_path_factory.mktemp("oracle") / "m.gguf"
    return tiny_model(path, types, eps=1e-4, value_heads=6, delta_dim=32, rope_dims=32, yarn=Yarn(4, 64))


@pytest.fixture(scope="module")
def judge(model):
    return Judge(model)


@pytest.fixture(scope="module")
def clean(model):
    return run_graph(model, STEPS)


def blind_spots(judge, model, run):
    [outcome] = judge.judge(replace(run, coverage=True))
    return [KNOWN_FAULTS[fault].title for fault in coverage.blind_spots(outcome, model)]


def is_layer_output(name):
    return name.startswith(("l_out", "mtp_post_ffn"))


@pytest.mark.parametrize(
    "fault",
    [fault for fault in FAULTS if fault not in (*qwen4exp.FAULTS, AS_TILED)],
    ids=lambda fault: f"{fault.title} ({fault.ops[0]})",
)
def test_a_known_fault_fails_at_its_tap_and_is_named(fault, model, judge):
    op, at = EXPECTED[fault.title]
    taps = run_graph(model, STEPS[: 3 if at is None else at + 1], fault.inject(model)[0])
    failure = judge.judge(Run(taps, F32))[0].failure
    assert op in failure.tap if op in ("state", "conv") else failure.tap.partition("-")[0] == op
    assert at in (None, failure.step)
    assert fault.title in failure.matches and len(failure.matches) <= 2


def test_grouped_value_heads_read_as_tiled_are_named(tmp_path):
    model = tiny_model(tmp_path / "m.gguf", architecture="qwen3next", delta_dim=32)
    failure = Judge(model).judge(Run(run_graph(model, STEPS[:1], AS_TILED.inject(model)[0]), F32))[0].failure
    assert (failure.tap, failure.matches) == ("attn_output-0", (AS_TILED.title,))


def test_layer_outputs_alone_name_the_layer_and_the_fault(model, judge):
    fault = next(fault for fault in FAULTS if fault.title == "RoPE turns the whole head")
    taps = copy_of(run_graph(model, STEPS[:1], fault.inject(model)[0]), is_layer_output)
    (outcome,) = judge.judge(Run(taps, F32))
    assert (outcome.failure.tap, outcome.failure.matches) == ("l_out-1", (fault.title,))
    [advice] = outcome.findings[0].advice
    assert advice.startswith("the fault is in layer 1:") and "Tap attn_residual-1" in advice
    assert "Qcur-1" in outcome.suspects and "attn_norm-0" not in outcome.suspects


def test_logits_alone_carry_the_whole_history(judge, clean):
    (outcome,) = judge.judge(Run(copy_of(clean, lambda name: "result_output" in name), F32))
    assert outcome.failure is None and len(outcome.by_step) == len(STEPS)
    assert all(score.band < 1e-4 for score in outcome.scores.values())


def test_blind_spots_grow_as_taps_and_precision_shrink(model, judge, clean):
    assert blind_spots(judge, model, Run(clean, F32)) == []
    blind = blind_spots(judge, model, Run(copy_of(clean, is_layer_output, steps=1), Precision("bf16")))
    assert {"recurrent state held in bf16", "draft's shared expert never loaded"} < set(blind)
    assert "state rolled back, conv window not" in blind and "+1 added to norm gains twice" not in blind


def test_a_fault_that_swells_its_own_bands_is_neither_blind_nor_a_match_for_everything():
    judge, title = embedded_judge(), "L2 norm takes the mean, not the sum"
    logits = llama_taps(lambda name: name == "result_output", steps=3)
    assert title not in blind_spots(judge, embedded(), Run(logits, LLAMA_CPP))
    logits.taps[2]["result_output"] *= 1.2
    assert judge.judge(Run(logits, LLAMA_CPP))[0].failure.matches == ()


def test_a_step_longer_than_a_piece_equals_its_rows_taken_singly(model, judge):
    tokens = list(range(100, 170))
    whole = run_graph(model, [step("trunk", 0, tokens), step("draft", 0, tokens)])
    cuts = [(0, 63), (63, 65), (65, 70)]
    parts = run_graph(model, [step(graph, a, tokens[a:b]) for a, b in cuts for graph in ("trunk", "draft")])
    for index, name in ((0, "result_output"), (1, "draft.result_output")):
        assert whole.read(index, name)[65:].allclose(parts.read(4 + index, name), rtol=0, atol=1e-9)
    whole.taps[0]["result_output"] = whole.read(0, "result_output")[-1]
    assert judge.judge(Run(whole, F32))[0].failure is None
    whole.taps[0]["result_output"] = whole.read(0, "result_output") * 1.01
    assert judge.judge(Run(whole, F32))[0].failure.row == 69


def test_each_pairing_passes_as_itself_and_is_recognised_as_the_other(model, judge):
    steps = [step("trunk", 0, [11, 12, 13]), step("draft", 0, [12, 13, 14]), step("draft", 3, [15], 0, chained=True)]
    taps = run_graph(model, steps, pairing="shifted")
    assert taps.read(1, "mtp_h_input-2").equal(taps.read(0, "h_nextn"))
    assert judge.judge(Run(taps, F32, "shifted"))[0].failure is None
    failure = judge.judge(Run(taps, F32, foreign=True))[0].failure
    assert failure.step == 1 and failure.message.endswith("it fits --pairing shifted")


@pytest.mark.parametrize("options", [{}, {"experts": 0}, {"experts": 16, "experts_used": 4}], ids=str)
def test_a_bf16_declaration_spans_outliers_and_untapped_routing(tmp_path, options):
    """The weights that a bf16 engine holds are rounded, which moves its routing."""
    exact = tiny_model(tmp_path / "f32.gguf", "F32", outliers=True, layers=3, **options)
    rounded = tiny_model(tmp_path / "bf16.gguf", "BF16", outliers=True, layers=3, **options)
    taps = copy_of(run_graph(rounded, [step("trunk", 0, range(100, 160))]), is_layer_output)
    judge = Judge(exact)
    assert judge.judge(Run(taps, Precision("bf16")))[0].failure is None
    assert judge.judge(Run(taps, F32))[0].failure.tap == "l_out-0"
