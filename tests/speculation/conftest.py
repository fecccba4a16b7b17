import pytest

from tapgate.tools.fixture import tiny_model

NARROW = {
    "types": "F32", "experts": 0, "width": 64, "ffn_width": 64, "heads": 2, "kv_heads": 1, "head_dim": 32,
    "rope_dims": 16, "key_heads": 1, "value_heads": 1, "delta_dim": 32,
}  # fmt: skip


@pytest.fixture(scope="session")
def narrow(tmp_path_factory):
    """The cheapest model with a delta layer, an attention layer and a draft whose proposals mostly land."""
    return tiny_model(tmp_path_factory.mktemp("narrow") / "model.gguf", **NARROW)


@pytest.fixture(scope="session")
def draftless(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("draftless") / "model.gguf", has_draft=False, **NARROW)
