"""Who imports whom, and what a wheel holds."""

import ast
import functools
import graphlib
import shutil
import sys
import zipfile

import pytest
from ci_support import PACKAGES, ROOT, run

from tapgate.gates.registry import DEFAULT_GATES
from tapgate.refsets.defaults import MODEL
from tapgate.tools.cli import COMMANDS
from tapgate.tools.evidence.reach import gates_reached

MAY_IMPORT = {"kernels": (), "model": ("kernels",), "refsets": (), "gates": ("model", "refsets"), "tools": PACKAGES}
FILES = {
    path.relative_to(ROOT).as_posix()
    for package in PACKAGES
    for path in (ROOT / package).rglob("*")
    if path.is_file() and "__pycache__" not in path.parts
}
SCRIPTS = {"tools/run", "tools/just"}
LOADED = """
import atexit, sys
atexit.register(lambda: print(*{name.partition(".")[0] for name in set(sys.modules) - before}))
before = set(sys.modules)
from tapgate.tools.cli import main
main()
"""


@functools.cache
def imports(file):
    """The files of ours that a file imports, in functions too."""
    names = []
    for node in ast.walk(ast.parse((ROOT / file).read_bytes())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    assert not [name for name in names if name.partition(".")[0] in PACKAGES], f"{file} leaves out `tapgate.`"
    paths = [name.removeprefix("tapgate.").replace(".", "/") for name in names if name.startswith("tapgate.")]
    return {path + ending for path in paths for ending in (".py", "/__init__.py")} & FILES


def may_import(file, other):
    """Of the gates, only the mutants import the kernels, to inject faults into them."""
    package, imported = file.split("/")[0], other.split("/")[0]
    return imported in (package, *MAY_IMPORT[package]) or (file.startswith("gates/mutants/") and imported == "kernels")


def loaded(*arguments):
    done = run([sys.executable, "-P", "-c", LOADED, *arguments])
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split())


@pytest.mark.parametrize("package", PACKAGES)
def test_package_imports_only_what_it_may(package):
    files = [file for file in FILES if file.startswith(f"{package}/") and file.endswith(".py")]
    assert [(file, other) for file in files for other in imports(file) if not may_import(file, other)] == []


@pytest.mark.parametrize("gate", [*DEFAULT_GATES, "mutants"])
def test_gpu_code_that_a_gate_imports_needs_that_gate(gate):
    seen, waiting = set(), {f"gates/{gate}/gate.py"}
    while waiting:
        seen |= waiting
        waiting = {other for file in waiting for other in imports(file)} - seen
    assert "model/engine/engine.py" in seen
    on_the_gpu = [file for file in seen if set(gates_reached(file)) - {"gpu-tests"}]
    assert sorted(file for file in on_the_gpu if gate not in gates_reached(file)) == []


def test_code_that_needs_no_record_launches_no_kernel():
    exempt = [file for file in FILES if file.endswith(".py") and file[:6] != "tools/" and not gates_reached(file)]
    engine = ("kernels/", "model/engine/engine.py", "model/generate/speculative.py")
    assert [(file, other) for file in exempt for other in imports(file) if other.startswith(engine)] == []


def test_no_import_cycle():
    graph = {file: imports(file) - {file} for file in FILES if file.endswith(".py") and "__init__" not in file}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) >= len(graph)


@pytest.mark.parametrize(
    "arguments",
    [["--help"], ["--version"], ["check", MODEL], ["plan", "-c", "4096"], *([name, "--help"] for name in COMMANDS)],
    ids=lambda arguments: " ".join(map(str, arguments))[:16],
)
def test_quick_commands_import_no_torch(arguments):
    assert not loaded(*arguments) & {"torch", "triton"}


def test_label_job_needs_only_click():
    assert loaded("evidence", "label", "--help") - sys.stdlib_module_names == {"click", "tapgate"}


def test_wheel_holds_every_module_and_data_file(tmp_path):
    for file in (*FILES, "pyproject.toml", "README.md"):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / file, tmp_path / file)
    done = run([sys.executable, "-P", "-m", "build", "--no-isolation", "--wheel"], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    with zipfile.ZipFile(*(tmp_path / "dist").glob("*.whl")) as wheel:
        held = {name.removeprefix("tapgate/") for name in wheel.namelist() if ".dist-info/" not in name}
    assert held == FILES - SCRIPTS
