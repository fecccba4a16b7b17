import pytest

from tapgate.tools.fixture import tiny_model

SMALL = {"width": 128, "vocab": 288, "expert_width": 32, "ffn_width": 32, "value_heads": 6, "delta_dim": 16}


@pytest.fixture(scope="session")
def qwen3next(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("qwen3next") / "m.gguf", "F32", architecture="qwen3next", **SMALL)


@pytest.fixture(scope="session")
def qwen4exp(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("qwen4exp") / "m.gguf", "F32", architecture="qwen4exp", **SMALL)
