"""tools/just and the recipes, with no package index. The GPUs and gates are stand-ins."""

import json
import os
import re
import shutil
import sys

import pytest
from ci_support import PACKAGES, ROOT, run, stand_in_env

from tapgate.tools.dev import bootstrap

JUST = shutil.which("just", path=os.pathsep.join([str(ROOT / ".venv/bin"), os.environ["PATH"]]))


@pytest.fixture
def checkout(tmp_path):
    """A checkout that is not installed, in a folder with a space."""
    root = tmp_path / "a checkout"
    for name in ("tools", ".src"):
        shutil.copytree(ROOT / name, root / name, symlinks=True)
    for name in set(PACKAGES) - {"tools"}:
        (root / name).symlink_to(ROOT / name)
    for name in ("Justfile", "pyproject.toml"):
        shutil.copy(ROOT / name, root)
    return root


def offline(tmp_path, with_just=False, **settings):
    """A machine with a Python, a shell and no index."""
    programs = tmp_path / "bin"
    if not programs.exists():
        programs.mkdir()
        for program in [shutil.which("sh"), shutil.which("dirname"), *([JUST] if with_just else [])]:
            (programs / os.path.basename(program)).symlink_to(program)
    env = stand_in_env(tmp_path / "locks", root=tmp_path / "nowhere", **settings)
    return env | {"PATH": str(programs), "PYTHON": sys.executable, "PIP_NO_INDEX": "1", "TAPGATE_STRICT": ""}


@pytest.mark.parametrize("with_just", [False, True], ids=["no just", "just"])
def test_recipes_keep_arguments_folder_and_exit_code(checkout, tmp_path, with_just):
    if with_just and not JUST:
        pytest.skip("just is not installed")
    name = "it's a $HOME *.xml"
    env = offline(tmp_path, with_just)
    done = run([checkout / "tools/just", "gate", "taps", "--json", "--junit", name], env=env, cwd=tmp_path)
    assert json.loads(done.stdout)["verdict"] == "pass"
    assert (tmp_path / name).exists()
    done = run([checkout / "tools/just", "gate-gpu-qwen35moe-mtp"], env=env, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (69, 1)
    assert not (checkout / ".venv").exists()


def test_python_with_torch_is_used_when_nothing_can_be_installed(monkeypatch, tmp_path):
    asked = []
    monkeypatch.setattr(bootstrap, "VENV_PYTHON", str(tmp_path / "absent"))
    monkeypatch.setattr(bootstrap, "install", lambda arguments, patient: asked.append(arguments))
    monkeypatch.delenv("TAPGATE_STRICT", raising=False)
    monkeypatch.setattr(bootstrap, "is_met", lambda requirement: requirement.startswith("torch"))
    assert bootstrap.choose_python([]) == sys.executable
    monkeypatch.setattr(bootstrap, "is_met", lambda requirement: False)
    with pytest.raises(SystemExit, match="69"):
        bootstrap.choose_python([])
    assert [bootstrap.tested_versions()[0] in arguments for arguments in asked] == [False, True]


@pytest.mark.parametrize(
    ("requirement", "met"),
    [
        ("torch", True),
        ("torch>=2.9", True),
        ("torch>=2.100", False),
        ("torch>=1,<2", False),
        ("torch>99", False),
        ("torch<=1", False),
        ("no-such-thing", False),
        ("no-such-thing; sys_platform == 'plan9'", True),
    ],
)
def test_requirement_is_read_as_pip_reads_it(requirement, met):
    assert bootstrap.is_met(requirement) == met


@pytest.mark.parametrize(
    ("says", "versions"),
    [
        ("GPU 0: NVIDIA GeForce RTX 4090 (UUID: GPU-1)", ["torch==2.11.0", "triton==3.6.0"]),
        ("NVIDIA-SMI has failed", bootstrap.TESTED_ON_CPU),
    ],
)
def test_machine_with_a_gpu_gets_the_versions_that_have_run_on_one(monkeypatch, tmp_path, says, versions):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{says}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert bootstrap.tested_versions() == versions


def test_every_recipe_is_one_line():
    assert not re.search(r"^    .*\n    ", (ROOT / "Justfile").read_text(), re.MULTILINE)
