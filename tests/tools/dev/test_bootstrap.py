"""tools/just and the recipes, with no package index. The GPUs and gates are stand-ins."""

import json
import os
import re
import shutil
import sys

import pytest
from ci_support import PACKAGES, ROOT, run, stand_in_env

from tapgate.tools.dev import bootstrap as environment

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
    monkeypatch.setattr(environment, "VENV_PYTHON", str(tmp_path / "absent"))
    monkeypatch.setattr(environment, "install", lambda arguments, patient: asked.append(arguments))
    monkeypatch.delenv("TAPGATE_STRICT", raising=False)
    monkeypatch.setattr(environment, "is_met", lambda requirement: requirement.startswith("torch"))
    assert environment.choose_python([]) == sys.executable
    monkeypatch.setattr(environment, "is_met", lambda requirement: False)
    with pytest.raises(SystemExit, match="69"):
        environment.choose_python([])
    assert [environment.TESTED_TORCH in arguments for arguments in asked] == [False, True]


def test_requirements_are_of_the_forms_that_the_wrapper_reads():
    for requirement in environment.requirements(["dump", "hf", "test", "lint"]):
        assert re.fullmatch(r"[\w-]+((>=|==|<)[\d.]+,?)*", requirement)
    met = [environment.is_met(r) for r in ("torch>=2.9", "torch>=2.100", "torch>=1,<2", "torch", "no-such-thing")]
    assert met == [True, False, False, True, False]


def test_every_recipe_is_one_line():
    assert not re.search(r"^    .*\n    ", (ROOT / "Justfile").read_text(), re.MULTILINE)
