import pytest

from tapgate.tools.fixture import tiny_model


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """A model whose heads divide between two ranks, with three value heads to a key head."""
    sizes = {"key_heads": 2, "value_heads": 6, "delta_dim": 32, "heads": 4, "kv_heads": 2, "head_dim": 64}
    return tiny_model(tmp_path_factory.mktemp("served") / "model.gguf", "F32", expert_width=64, ffn_width=64, **sizes)
