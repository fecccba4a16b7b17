import pytest
from gguf_edits import Editable

from tapgate.tools.fixture import tiny_model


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
