"""qwen3next and qwen4exp in the real transformers and mlx-lm."""

import json

import pytest
from checkpoint_export import export
from foreign_runs import DETOURS, PROMPT, faults_in, recorded, tapgate, tokens

from tapgate.refsets.store.reader import open_set
from tapgate.tools.fixture import tiny_model

transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    names = ("qwen3next", "qwen4exp")
    return {name: export(tiny_model(root / f"{name}.gguf", architecture=name), root / name) for name in names}


@pytest.mark.parametrize(("name", "dtype"), [("qwen3next", "f32"), ("qwen4exp", "bf16")])
def test_transformers_passes_in_one_command(folders, name, dtype):
    assert faults_in("--engine", "transformers", "-m", folders[name], "--dtype", dtype, *tokens(PROMPT)) == []


def test_qwen4exp_passes_through_rollbacks_in_two_slots(folders, tmp_path):
    recorded(tmp_path / "steps", DETOURS)
    model = ("-m", folders["qwen4exp"])
    tapgate("dump", "--engine", "transformers", *model, "--like", tmp_path / "steps", "--dest", tmp_path / "set")
    taps = open_set(tmp_path / "set")
    assert {"ple_conv_states-1", "ple_conv_out-1", "indexer_pool_k_new-2", "hc_ffn_inject-2"} <= set(taps.names(4))
    chosen = taps.read(5, "indexer_top_k-2")[0].tolist()
    assert len(chosen) == 2 and set(chosen) < {0, 1, 2, 3}
    assert faults_in(tmp_path / "set", *model) == []


def test_an_indexer_that_forgets_its_keys_in_a_rollback_fails_at_the_pooled_key(folders, monkeypatch):
    layer = transformers.cache_utils.DynamicCompressedLayer
    crop = layer.crop

    def forget_the_tail(cache, rows):
        crop(cache, rows)
        if rows:
            cache.compression_tails["indexer"][..., :32] = 0

    monkeypatch.setattr(layer, "crop", forget_the_tail)
    arguments = ("--engine", "transformers", "-m", folders["qwen4exp"], "--layers", 2)
    assert faults_in(*arguments, *tokens(PROMPT)) == ["indexer_pool_k_new-2"]


def test_mlx_passes_on_qwen3next_once_its_config_has_the_released_keys(folders):
    pytest.importorskip("mlx_lm")
    arguments = ("--engine", "mlx", "-m", folders["qwen3next"], *tokens(PROMPT[:6]))
    result = tapgate("compare", *arguments)
    assert result.exit_code == 2 and "mlx-lm cannot load" in result.stderr
    config = folders["qwen3next"] / "config.json"
    keys = {"decoder_sparse_step": 1, "mlp_only_layers": [], "full_attention_interval": 2}
    rope = {"rope_theta": 1e7, "partial_rotary_factor": 0.25}
    config.write_text(json.dumps(json.loads(config.read_text()) | keys | rope))
    assert faults_in(*arguments) == []
