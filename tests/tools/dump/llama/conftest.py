import shutil

import pytest
from gguf import GGUFReader

from tapgate.tools.dump.llama.session import LlamaSession


@pytest.fixture(scope="module", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def misread(monkeypatch, tmp_path):
    """Has llama.cpp load one tensor times a factor, while the oracle reads the true file."""

    def install(model, tensor, factor):
        wrong = shutil.copyfile(model, tmp_path / "wrong.gguf")
        next(stored for stored in GGUFReader(wrong, "r+").tensors if stored.name == tensor).data[:] *= factor
        load = LlamaSession._load
        monkeypatch.setattr(LlamaSession, "_load", lambda self, _, with_draft: load(self, wrong, with_draft))

    return install
