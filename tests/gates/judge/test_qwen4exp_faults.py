"""Every op that qwen4exp adds fails at its own tap, known faults are named, and so is another convention."""

from dataclasses import replace

import pytest
from click.testing import CliRunner
from oracle_support import F32, copy_of, run_graph
from qwen4exp_support import STEPS, is_layer_output, small_qwen4exp

from tapgate.gates.compare import assert_taps, compare
from tapgate.gates.judge import Judge, Run, coverage
from tapgate.gates.judge.diagnose.signatures import qwen4exp
from tapgate.gates.judge.diagnose.signatures.fault import Fault, then
from tapgate.gates.oracle import qwen35
from tapgate.gates.oracle.taps import tap_nodes
from tapgate.model.errors import BadInput
from tapgate.refsets.recorder import Recorder
from tapgate.refsets.store.reader import open_set
from tapgate.tools.cli import main

# The tap, and the step, at which each first shows.
EXPECTED = {
    "delta_gate_is_silu": ("final_output-0", 0),
    "streams_normed_together": ("hc_ffn_norm-0", 0),
    "stream_gates_not_divided": ("hc_attn_gate-0", 0),
    "ngram_multipliers_oldest_first": ("ple_embd", 0),
    "ngram_tokens_lost_on_a_rewind": ("ple_embd", 6),
    "ngram_tokens_not_rolled_back": ("ple_embd", 6),
    "ngram_conv_not_rolled_back": ("ple_conv_states-1", 6),
    "ngram_gate_lacks_its_root": ("ple_gate-1", 0),
    "ngram_conv_not_dilated": ("ple_conv_raw-1", 0),
    "attention_stays_dense": ("attn_pregate-2", 0),
    "attention_drops_the_tail": ("attn_pregate-2", 0),
    "block_keys_rotated_at_their_end": ("indexer_pool_k_new-2", 0),
    "indexer_cache_not_rolled_back": ("indexer_pool_k_new-2", 6),
    "indexer_heads_summed_before_relu": ("indexer_top_k-2", 0),
}
TRUNK = [step for step in STEPS if step.graph == "trunk"]
EXACT = {"precision": "f32", "kv": "f32"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return small_qwen4exp(tmp_path_factory.mktemp("qwen4exp"))


@pytest.fixture(scope="module")
def judge(model):
    return Judge(model)


def faulty_taps(model, fault):
    """Up to the step at which the fault shows. Without the draft, step 6 is the third."""
    return run_graph(model, TRUNK[: 3 if EXPECTED[fault.id][1] else 1], fault.inject(model)[0])


def saved(taps, model, folder, **declared):
    recorder = Recorder("f32", kv="f32", **declared)
    for index, step in enumerate(taps.steps):
        recorder.add(step, {name: tap.float() for name, tap in taps.taps[index].items()})
    recorder.info = replace(recorder.info, model=model.identity())
    recorder.save(folder)
    return folder


@pytest.mark.parametrize("half", [0, 1])
def test_each_new_op_fails_at_its_own_tap_and_nowhere_else(model, judge, half):
    nodes = [node for graph in ("trunk", "draft") for node in tap_nodes(model.spec, graph)]
    shared = {node.op for stage in qwen35.stages(model.spec) for node in stage.nodes}
    changed = {"attn_residual", "l_out", "h_nextn", "final_output", "attn_pregate"}
    ops = list(dict.fromkeys(n.op for n in nodes if n.op not in shared - changed or n.op.startswith("mtp_")))
    assert len(ops) == 46
    spoil = then(lambda x: x * 1.001 if x.is_floating_point() else x.where(x <= 0, x - 1))
    graph, spoilt = Fault("", tuple(ops[half::2]), spoil).inject(model)
    scores = judge.scores(Run(run_graph(model, STEPS, graph), F32))
    assert {name for name, score in scores.items() if score.ratio > 1} == spoilt


@pytest.mark.parametrize("fault", qwen4exp.FAULTS, ids=lambda fault: fault.id)
def test_a_known_fault_fails_at_its_tap_and_is_named(model, judge, fault):
    tap, step = EXPECTED[fault.id]
    failure = judge.judge(Run(faulty_taps(model, fault), F32))[0].failure
    assert (failure.tap, failure.step, failure.matches) == (tap, 2 if step else 0, (fault.title,))


@pytest.mark.parametrize("fault_id", ["attention_stays_dense", "indexer_heads_summed_before_relu"])
def test_layer_outputs_alone_name_a_fault_in_the_choice_of_blocks(model, judge, fault_id):
    fault = next(fault for fault in qwen4exp.FAULTS if fault.id == fault_id)
    failure = judge.judge(Run(copy_of(faulty_taps(model, fault), is_layer_output), F32))[0].failure
    assert (failure.tap, failure.matches) == ("l_out-2", (fault.title,))


def test_attention_is_pooled_against_dense_attention_only_where_the_blocks_are_tapped(model, judge):
    """An untapped tie that the engine breaks otherwise would look like that fault."""
    taps = run_graph(model, [replace(TRUNK[0], tapped=False), TRUNK[1], TRUNK[2]])
    whole = run_graph(model, TRUNK)
    taps.taps[0] = {name: whole.read(0, name) for name in ("Kcur-2", "Vcur-2", "indexer_k_raw-2")}
    for keep, pooled in ((lambda name: True, True), (lambda name: "top_k" not in name, False)):
        [outcome] = judge.judge(Run(copy_of(taps, keep), F32, coverage=True))
        assert ("attention_stays_dense" in {m.subject for m in outcome.measures["attn_pregate-2"]}) == pooled


def test_a_pass_says_which_faults_it_could_not_have_shown(model, judge):
    def blind(steps):
        [outcome] = judge.judge(Run(run_graph(model, steps), F32, coverage=True))
        assert outcome.failure is None
        return set(coverage.blind_spots(outcome, model)) & set(EXPECTED)

    assert blind(TRUNK) == set()
    first = STEPS[0]
    short = replace(first, tokens=first.tokens[:11], positions=first.positions[:11], keep=11)
    after_rollbacks = {fault for fault, (_, step) in EXPECTED.items() if step}
    assert blind([short]) == after_rollbacks | {"attention_stays_dense", "indexer_heads_summed_before_relu"}


@pytest.mark.parametrize(
    ("convention", "default", "tap"),
    [
        ("draft-norm=joint", "draft-norm=per-stream", "mtp_hnorm-3"),
        ("chain-blocks=reused", "chain-blocks=fresh", "mtp_attn_pregate-3"),
    ],
)
def test_each_convention_passes_as_itself_and_is_recognised_as_the_other(model, convention, default, tap):
    other = run_graph(model.following([convention]), STEPS[:5])
    assert_taps(other, model, conventions=[convention], **EXACT)
    for taps, declared, fits in ((other, (), convention), (run_graph(model, STEPS[:5]), [convention], default)):
        [finding] = compare(taps, model, conventions=declared, **EXACT).findings
        assert finding.tap == tap and finding.message.endswith(f"it fits --convention {fits}")


def test_a_set_declares_its_conventions_and_a_flag_outranks_them(model, tmp_path):
    joint = copy_of(run_graph(model.following({"draft-norm": "joint"}), STEPS[:2]), is_layer_output)
    folder = saved(joint, model, tmp_path / "taps", conventions=["draft-norm=joint"])
    assert open_set(folder).info.conventions == ("draft-norm=joint",)
    assert assert_taps(folder, model).data["conventions"] == {"draft-norm": "joint", "chain-blocks": "fresh"}
    flags = ["-m", str(model.path), "--device", "cpu", "--convention", "draft-norm=per-stream"]
    result = CliRunner().invoke(main, ["compare", str(folder), *flags])
    assert result.exit_code == 1 and "it fits --convention draft-norm=joint" in result.stdout
    with pytest.raises(
        BadInput, match="no convention 'draft-norm=whole', only draft-norm=per-stream, draft-norm=joint"
    ):
        compare(folder, model, conventions="draft-norm=whole")


def test_a_reference_with_other_conventions_holds_only_the_trunk(model, tmp_path):
    reference = saved(run_graph(model, STEPS[:2]), model, tmp_path / "reference")
    joint = run_graph(model.following(["draft-norm=joint"]), STEPS[:2])
    result = assert_taps(joint, model, conventions=["draft-norm=joint"], refset=reference, **EXACT)
    assert "the draft is not held to the set, which follows other conventions" in result.notices
    held = {cell["tap"] for cell in result.data["heat"]["Taps are held to the set"]}
    assert held == {node.name for node in tap_nodes(model.spec, "trunk")}
