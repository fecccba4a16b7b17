"""qwen3next and qwen4exp in real builds of llama.cpp."""

import pytest
from foreign_runs import DETOURS, PROMPT, faults_in, recorded, tapgate, tokens
from llama_builds import editable, llama_build

from tapgate.refsets.store.reader import open_set
from tapgate.tools.dump.catalog import all_taps
from tapgate.tools.fixture import tiny_model


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: tiny_model(folder / f"{name}.gguf", architecture=name) for name in ("qwen3next", "qwen4exp")}


def run_on(build, model):
    return "--llama", llama_build(build), "-t", 1, "-m", model


def dumped(folder, *arguments):
    result = tapgate("dump", "--dest", folder, *arguments)
    assert result.exit_code == 0, result.output
    return open_set(folder)


@pytest.mark.parametrize(
    ("name", "kept", "spanned"),
    [("qwen3next", [11, 9, 1, 0, 2, 1], set()), ("qwen4exp", [11, 9, 1, 2, 1], {"ple_conv_raw-1"})],
)
def test_it_passes_with_its_draft_through_a_rollback(models, tmp_path, name, kept, spanned):
    model = models[name]
    taps = dumped(tmp_path / "set", *run_on("0.3.38", model.path), *tokens(PROMPT))
    assert [step.keep for step in taps.steps if step.graph == "trunk"] == kept
    assert sum(step.chained for step in taps.steps) == 2
    for index, step in enumerate(taps.steps):
        assert set(taps.names(index)) == set(all_taps(model.spec, step.graph)) - spanned
    assert faults_in(tmp_path / "set", "-m", model.path) == []


def test_qwen4exp_passes_in_two_slots_with_stacked_matrices(models, tmp_path):
    """The converter stacks the matrices that read the same input."""
    file = editable(tiny_model(tmp_path / "apart.gguf", "F32", architecture="qwen4exp").path)
    for layer in range(4):
        for part in ("attn", "ffn"):
            file.fuse(*(f"blk.{layer}.hc_{part}_{stem}.weight" for stem in ("down_inject", "down", "inject")))
    for layer in range(2):
        for stems in (("attn_qkv_gate", "attn_qkv", "attn_gate"), ("ssm_beta_alpha", "ssm_beta", "ssm_alpha")):
            file.fuse(*(f"blk.{layer}.{stem}.weight" for stem in stems))
    model = file.write(tmp_path / "stacked.gguf")
    recorded(tmp_path / "steps", DETOURS)
    taps = dumped(tmp_path / "set", *run_on("0.3.38", model), "--like", tmp_path / "steps")
    assert set(taps.names(4)) == set(all_taps(models["qwen4exp"].spec, "trunk")) - {"ple_conv_raw-1"}
    chosen = taps.read(5, "indexer_top_k-2")[0].tolist()
    assert len(chosen) == 2 and set(chosen) < {0, 1, 2, 3}
    assert faults_in(tmp_path / "set", "-m", model) == []


@pytest.mark.parametrize(
    ("name", "tensor", "layers", "tap"),
    [
        ("qwen3next", "blk.0.ssm_dt.bias", "0", "a_softplus-0"),
        ("qwen4exp", "blk.3.indexer.k_norm.weight", "3", "indexer_pool_k_new-3"),
    ],
)
def test_a_misread_tensor_fails_at_its_op(models, misread, name, tensor, layers, tap):
    misread(models[name].path, tensor, 1.05)
    assert faults_in(*run_on("0.3.38", models[name].path), *tokens(PROMPT[:6]), "--layers", layers) == [tap]


def test_0_3_36_attends_to_too_many_keys_once_qwen4exp_is_sparse(models):
    """It has no draft for this model, so it is given the trunk alone."""
    arguments = (*run_on("0.3.36", models["qwen4exp"].path), "--layers", 2)
    assert faults_in(*arguments, *tokens(PROMPT[:5])) == []
    assert faults_in(*arguments, *tokens(PROMPT)) == ["attn_pregate-2"]


def test_a_step_that_keeps_some_rows_is_refused_where_llama_cpp_has_no_snapshots(models, tmp_path):
    recorded(tmp_path / "steps", DETOURS)
    arguments = run_on("0.3.38", models["qwen3next"].path)
    result = tapgate("dump", "--dest", tmp_path / "set", "--like", tmp_path / "steps", *arguments)
    assert result.exit_code == 2 and "can roll back only a whole step" in result.stderr


def test_the_last_steps_of_qwen4exp_keep_the_history_that_they_need(models, tmp_path):
    model = models["qwen4exp"].path
    taps = dumped(tmp_path / "set", *run_on("0.3.38", model), *tokens(PROMPT), "--steps", "last9")
    assert set(taps.names(0)) == {"Kcur-2", "Vcur-2", "indexer_k_raw-2", "indexer_pool_k_new-2"}
    assert "ple_conv_state_last-1" in taps.names(2)
    assert faults_in(tmp_path / "set", "-m", model) == []
