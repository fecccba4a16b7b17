import pytest

from tapgate.tools.fixture import PRESETS, tiny_model
from tapgate.tools.fixture.writer import _write_header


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
