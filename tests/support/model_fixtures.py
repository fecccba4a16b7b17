"""Small models that tests in several folders share."""

import pytest
from gguf_edits import Editable

from tapgate.tools.fixture import PRESETS, tiny_model
from tapgate.tools.fixture.writer import _write_header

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


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """A delta layer, an attention layer and a draft, in the usual layout."""
    return tiny_model(tmp_path_factory.mktemp("plain") / "plain.gguf", vocab=288)


@pytest.fixture(scope="session")
def _parsed(plain):
    return Editable.read(plain.path)


@pytest.fixture
def file(_parsed):
    """`plain`, to be changed and written."""
    return _parsed.copy()


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("placement") / "small.gguf")


@pytest.fixture(scope="session")
def full_size_path(tmp_path_factory):
    """35B-A3B's header, before a hole of 22 GB."""
    path = tmp_path_factory.mktemp("placement") / "35B-A3B.gguf"
    _write_header(path, PRESETS["35B-A3B"])
    yield path
    path.unlink()
