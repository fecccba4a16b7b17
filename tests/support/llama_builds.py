"""Real builds of llama.cpp, from the folders in TAPGATE_LLAMA_BUILDS. `.ci/engines` makes them."""

import os
from pathlib import Path

import pytest


def llama_build(name):
    """The build with this in its path, or conda's of this number. The test is skipped without it."""
    for folder in map(Path, os.environ.get("TAPGATE_LLAMA_BUILDS", "").split(os.pathsep)):
        if name in str(folder) or any(folder.glob(f"conda-meta/llama.cpp-{name.removeprefix('b')}-*")):
            return folder
    pytest.skip(f"TAPGATE_LLAMA_BUILDS has no {name}")
