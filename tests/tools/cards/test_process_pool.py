import os
import subprocess
import sys

PROGRAM = """
import ctypes, numpy.linalg, torch
from tapgate.tools.cards.process_pool import side_by_side

def threads(name):
    linked = ctypes.CDLL(numpy.linalg._umath_linalg.__file__)
    names = ("scipy_openblas_get_num_threads64_", "openblas_get_num_threads64_", "openblas_get_num_threads")
    return max([torch.get_num_threads(), *(getattr(linked, each)() for each in names if hasattr(linked, each))])

print(*side_by_side(threads, ["a", "b"], cores=2))
"""


def test_each_job_keeps_to_one_thread():
    env = os.environ | {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}
    assert subprocess.check_output([sys.executable, "-P", "-c", PROGRAM], env=env, text=True) == "1 1\n"
