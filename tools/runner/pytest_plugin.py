"""A pytest plugin: `pytest -p tapgate.tools.runner.pytest_plugin models.gates.toml -n auto`.

Each gate of each model in a `*.gates.toml` file is an item. It runs `tapgate gate` in a process of its own, so that
a hang or a CUDA fault costs one item. The plugin also owns the `needs_gpu` marker.
"""

import functools
import itertools
import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from tapgate.gates.report.text import printable
from tapgate.model.errors import BadInput
from tapgate.tools.runner.gate_list import ListedModel, read_gate_list
from tapgate.tools.runner.lock import lock_path, open_lock, try_lock

SUFFIX = ".gates.toml"
NO_GPU = "needs a CUDA GPU"


@functools.cache
def gpu_count() -> int:
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


@functools.cache
def seat() -> int:
    """The lowest number that no other worker on this host holds, kept until the process ends.

    xdist numbers its workers across all hosts, so its numbers cannot pick a GPU.
    """
    for number in itertools.count():
        descriptor = open_lock(lock_path(f"seat-{number}"))
        if try_lock(descriptor):
            break
        os.close(descriptor)
    return number


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("tapgate")
    group.addoption(
        "--require-gpu", "--demand-card", action="store_true", help="fail, not skip, what needs a GPU and has none"
    )
    group.addoption("--interpreter", action="store_true", help="run gate items in Triton's interpreter")
    group.addoption("--gate-list", action="append", metavar="FILE", help="a list to run; with --tx, in place of a path")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "needs_gpu: runs only on a CUDA GPU")
    if config.getoption("require_gpu") and config.getoption("interpreter"):
        raise pytest.UsageError("--require-gpu and --interpreter contradict each other")
    if lists := config.getoption("gate_list"):  # xdist refuses to send a remote worker an argument that is a path
        config.args = lists


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> int | None:
    return max(gpu_count(), 1) if config.getoption("require_gpu") else None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("needs_gpu") and not gpu_count():
        if item.config.getoption("require_gpu"):
            pytest.fail(f"{NO_GPU}, and {socket.gethostname()} has none", pytrace=False)
        pytest.skip(NO_GPU)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    return GateList.from_parent(parent, path=file_path) if file_path.name.endswith(SUFFIX) else None


class GateList(pytest.File):
    def collect(self) -> Iterator["GateItem"]:
        try:
            entries = read_gate_list(self.path)
        except BadInput as error:
            raise self.CollectError(printable(f"{self.path.name}: {error}")) from error
        for entry in entries:
            for gate in entry.gates:
                item = GateItem.from_parent(self, name=f"{gate}[{printable(entry.name)}]", entry=entry, gate=gate)
                if not self.config.getoption("interpreter"):
                    item.add_marker("needs_gpu")
                yield item


class GateItem(pytest.Item):
    def __init__(self, *, entry: ListedModel, gate: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.entry, self.gate = entry, gate

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name

    def runtest(self) -> None:
        device = "cpu" if self.config.getoption("interpreter") else f"cuda:{seat() % gpu_count()}"
        arguments = [a for a in self.entry.arguments if self.gate == "weights" or not a.startswith("--checkpoint=")]
        command = [sys.executable, "-P", "-m", "tapgate.tools", "gate", self.gate, *arguments]
        self.user_properties += [
            ("host", socket.gethostname()),
            ("worker", os.environ.get("PYTEST_XDIST_WORKER", "main")),
            ("device", device),
        ]
        run = subprocess.run(
            [*command, "--device", device, "--json"], cwd=self.path.parent, capture_output=True, errors="replace"
        )
        self.add_report_section("call", "stderr", run.stderr)
        try:
            report = json.loads(run.stdout)
        except ValueError:
            report = {"error": run.stderr.strip().rpartition("\n")[2]}
        self.user_properties += [(clause["name"], clause["verdict"]) for clause in report.get("clauses", ())]
        if failure := report.get("first_failure"):
            pytest.fail(printable(f"FAIL {failure['message']}"), pytrace=False)
        if run.returncode or report.get("verdict") != "pass":
            pytest.fail(printable(f"exit {run.returncode}: {report.get('error')}"), pytrace=False)
