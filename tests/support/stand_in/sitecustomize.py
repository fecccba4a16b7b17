"""Stand-ins for the GPUs and the gates, loaded into a child process by putting this folder on PYTHONPATH.

STAND_IN_GPUS is the number of GPUs. STAND_IN_<GATE> says what a gate does; by default it passes.
"""

import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

from tapgate.model.errors import BadInput

torch = sys.modules["torch"] = MagicMock(OutOfMemoryError=MemoryError, __version__="0")
torch.get_num_threads.return_value = 1
torch.cuda.device_count.return_value = int(os.environ.get("STAND_IN_GPUS", "0"))
torch.cuda.get_device_name.return_value = "Stand-in GPU"
torch.cuda.get_device_capability.return_value = (9, 0)
torch.cuda.get_arch_list.return_value = ["sm_90"]
torch.cuda.get_device_properties = lambda device: SimpleNamespace(
    name="Stand-in GPU", uuid=str(device).replace(":", "-"), is_integrated=False
)


class Refusal(BadInput):
    def __init__(self, article, noun):
        super().__init__(f"under {article} {noun}")


def stand_in(gate):
    def run(request):
        from tapgate.gates.verdict import Clause, Failure, GateResult

        action, _, argument = os.environ.get(f"STAND_IN_{gate.upper()}", "pass").partition(":")
        if action == "hang":
            request.progress("hanging")
            time.sleep(600)
        if action == "meet":  # returns only when a gate runs on another GPU at the same time
            Path(argument, request.device.name).touch()
            while len(os.listdir(argument)) < 2:
                time.sleep(0.05)
        if action == "await":  # returns only once another gate has made this file
            while not Path(argument).exists():
                time.sleep(0.05)
        if action == "die":
            os.kill(os.getpid(), 9)
        if action == "edit":
            Path(argument).write_text("edited")
        if action == "refuse":
            raise Refusal("a", "floor")
        if action == "raise":
            raise RuntimeError(argument)
        failure = Failure("z-0 step 1 row 2: error 1, band 0.1", "z-0", 1, 2, 1.0, 0.1) if action == "fail" else None
        flags = f"ctx {request.ctx} room {request.gpu_memory} depth {request.depth} set {bool(request.refset)}"
        return GateResult(gate, [Clause.judged(f"{gate}_holds", 1, flags, failure)])

    return SimpleNamespace(run=run, __spec__=None)


for name in ("taps", "schedule", "sampling", "placement", "mutants", "gpu_tests"):
    sys.modules[f"tapgate.gates.{name}.gate"] = stand_in(name.replace("_", "-"))
