import sys
from pathlib import Path

import pytest


@pytest.fixture
def llama(tmp_path):
    """A folder of stand-ins for llama.cpp's programs."""
    folder = tmp_path / "llama bin"
    folder.mkdir()
    source = Path(__file__).with_name("llama_stand_in.py").read_text()
    for name in ("llama-bench", "llama-server"):
        (folder / name).write_text(f"#!{sys.executable} -S\n{source}")
        (folder / name).chmod(0o755)
    return folder
