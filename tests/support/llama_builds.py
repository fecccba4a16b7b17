"""Real builds of llama.cpp, from the folders in TAPGATE_LLAMA_BUILDS. `.ci/engines` makes them."""

import os
import sysconfig
from pathlib import Path

import pytest
from gguf import GGUFReader
from gguf_edits import Editable


def llama_build(name):
    """The build with this in its path, or conda's of this number. The test is skipped without it."""
    if name == "0.3.36":  # pip installs llama-cpp-python's headers and libraries as a prefix
        pytest.importorskip("llama_cpp")
        return Path(sysconfig.get_path("platlib"))
    for folder in map(Path, os.environ.get("TAPGATE_LLAMA_BUILDS", "").split(os.pathsep)):
        if name in str(folder) or any(folder.glob(f"conda-meta/llama.cpp-{name.removeprefix('b')}-*")):
            return folder
    pytest.skip(f"TAPGATE_LLAMA_BUILDS has no {name}")


def editable(path):
    """llama.cpp insists on each key's type, so this keeps them."""
    file = Editable.read(path)
    for name, field in GGUFReader(path).fields.items():
        if name in file.keys:
            file.keys[name] = (file.keys[name], *field.types)
    return file
