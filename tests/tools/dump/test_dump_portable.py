"""`check`, `dump` and `compare` on a machine that has neither Triton nor Linux's own calls, such as a Mac."""

import subprocess
import sys

import pytest

SCRIPT = """
import mmap, os, sys
sys.modules["triton"] = None
del os.sched_getaffinity, os.posix_fadvise, os.posix_fallocate, os.memfd_create, os.fdatasync, os.O_TMPFILE, os.O_DIRECT
del mmap.MAP_POPULATE, mmap.MADV_HUGEPAGE

def watch(event, arguments):
    caller = sys._getframe(1).f_globals["__name__"] if event in ("open", "ctypes.dlopen") else ""
    assert not (caller.startswith(("tapgate", "pathlib")) and str(arguments[0]).startswith(("/proc", "/sys", "lib")))

import torch  # which may read what it likes
sys.addaudithook(watch)
from tapgate.tools.cli import main
model, folder = sys.argv[1:]
dump = ["dump", "-m", model, "--dest", folder, "--tokens", "1,2,3"]
for command in (["check", model], dump, ["compare", "-m", model, folder]):
    try:
        main(command)
    except SystemExit as end:
        assert not end.code
"""


def test_they_need_no_triton_and_nothing_that_only_linux_has(narrow, tmp_path):
    pytest.importorskip("llama_cpp")
    done = subprocess.run([sys.executable, "-P", "-c", SCRIPT, narrow.path, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0 and "verdict: pass" in done.stdout, done.stderr
