"""Child processes with stand-in GPUs, and small git histories."""

import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

from tapgate.gates.report import Report
from tapgate.gates.verdict import Clause, GateResult
from tapgate.model.device import Device
from tapgate.tools.evidence import record
from tapgate.tools.evidence.reach import GPU_GATES

ROOT = Path(__file__).resolve().parents[2]
PACKAGES = ("gates", "kernels", "model", "refsets", "tools")
TAPGATE = [sys.executable, "-P", "-m", "tapgate.tools"]
GPU = Device("cuda:0", "Stand-in GPU")


def stand_in_env(locks, gpus=0, root=ROOT, **gates):
    path = os.pathsep.join([str(Path(__file__).parent / "stand_in"), str(root / ".src"), *sys.path[1:]])
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    ours = {"PYTHONPATH": path, "STAND_IN_GPUS": str(gpus), "TAPGATE_LOCK_DIR": str(locks)}
    return inherited | ours | {f"STAND_IN_{gate.upper()}": action for gate, action in gates.items()}


def run(command, **kwargs):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **kwargs)


class History:
    """A real repository with a `main` and, checked out, a branch from it."""

    def __init__(self, root):
        self.root = root
        root.mkdir(exist_ok=True)
        self.git("init", "-q", "-b", "main")
        if not (root / "pyproject.toml").exists():
            self.write({"pyproject.toml": "", "gates/verdict.py": "", "kernels/norm.py": "x = 1\n", "README.md": ""})
        self.base = self.commit()
        self.git("checkout", "-q", "-b", "change")

    def git(self, *arguments):
        settings = ["-c", "user.name=t", "-c", "user.email=t@example.org", "-c", "core.compression=0"]
        env = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
        return run(["git", *settings, *arguments], cwd=self.root, env=env, check=True).stdout.strip()

    def write(self, files):
        for name, text in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)

    def commit(self, files=None):
        self.write(files or {})
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", "change")
        return self.git("rev-parse", "HEAD")

    def record(self, gates=GPU_GATES, *, extra=(), device=GPU, model=None, folder=None, **flags):
        """What a run of the working tree would write. `extra` clauses join each gate; `model` None is the embedded."""
        results = [GateResult(gate, [Clause.judged("holds", 1, ""), *extra]) for gate in gates]
        with patch.object(record, "CHECKOUT", self.root):
            writer = record.RecordWriter(folder or self.root / ".evidence")
            return writer.write(Report(device, results, {"model": model}), flags, embedded=model is None)
