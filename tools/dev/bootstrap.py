"""What tools/run and tools/just do. It runs before anything is installed, so it uses the standard library alone.

The caller's Python is used if it has every package. Otherwise `.venv` gets what is missing, and borrows the caller's
packages if torch is among them. If that cannot be done (no network), a Python that has torch is used as it is.
"""

import fcntl
import operator
import os
import re
import shutil
import site
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parents[2]
VENV = ROOT / ".venv"
VENV_PYTHON = str(VENV / "bin" / "python")
TESTED_TORCH = "torch==2.13.0"  # for a machine that has none
JUST = "rust-just>=1.14"
MODULES = {"tapgate": "tapgate.tools", "pytest": "pytest", "mypy": "mypy", "ruff": "ruff"}
COMPARISONS = {">=": operator.ge, "==": operator.eq, "<": operator.lt}
ABSENT = 69


def say(message: str) -> None:
    print(f"tapgate: {message}", file=sys.stderr)


def fail(message: str, code: int) -> NoReturn:
    say(message)
    sys.exit(code)


def requirements(extras: list[str]) -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    known = project["optional-dependencies"]
    if unknown := [extra for extra in extras if extra not in known]:
        fail(f"no extra {unknown[0]!r}: there are {', '.join(known)}", 2)
    return project["dependencies"] + [requirement for extra in extras for requirement in known[extra]]


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", re.split(r"[^\d.]", version)[0])]


def is_met(requirement: str) -> bool:
    """Whether this Python has a package, such as `name` or `name>=1.2,<2`."""
    try:
        installed = _release(metadata.version(re.split(r"[<>=]", requirement)[0]))
    except metadata.PackageNotFoundError:
        return False
    bounds = re.findall(r"(>=|==|<)([\d.]+)", requirement)
    return all(COMPARISONS[sign](installed, _release(version)) for sign, version in bounds)


def venv_meets(needs: list[str]) -> bool:
    return os.path.exists(VENV_PYTHON) and not subprocess.call([VENV_PYTHON, "-P", __file__, "--meets", *needs])


def install(arguments: list[str], patient: bool) -> bool:
    """Install into .venv, making it if need be. Output goes to stderr: stdout is the command's."""
    project = os.open(ROOT, os.O_RDONLY)
    try:
        fcntl.flock(project, fcntl.LOCK_EX)  # two recipes may start at once
        if not (os.path.exists(VENV_PYTHON) and (VENV / "bin" / "pip").exists()):
            say(f"making {VENV}")
            if subprocess.call([sys.executable, "-m", "venv", str(VENV)], stdout=sys.stderr):
                return False
        if is_met("torch") and Path(sys.prefix).resolve() != VENV.resolve():
            folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
            for packages in VENV.glob("lib/python{}.{}/site-packages".format(*sys.version_info)):
                lines = [f"import site; site.addsitedir({folder!r})\n" for folder in folders]
                (packages / "borrowed.pth").write_text("".join(lines), encoding="utf-8")
        retries = [] if patient else ["--retries", "0", "--timeout", "10"]
        return not subprocess.call([VENV_PYTHON, "-P", "-m", "pip", "install", *retries, *arguments], stdout=sys.stderr)
    finally:
        os.close(project)


def choose_python(extras: list[str]) -> str:
    needs = requirements(extras)
    missing = [requirement for requirement in needs if not is_met(requirement)]
    if not missing:
        return sys.executable
    if venv_meets(needs):
        return VENV_PYTHON
    torch = [requirement for requirement in needs if re.match(r"torch\b", requirement)]
    with_torch = VENV_PYTHON if venv_meets(torch) else sys.executable if all(map(is_met, torch)) else None
    if "dump" in extras:
        say("llama-cpp-python compiles llama.cpp if it is not installed yet, which takes minutes")
    project = f"{ROOT}[{','.join(extras)}]" if extras else str(ROOT)
    if install(["-e", project, *([] if with_torch else [TESTED_TORCH])], patient=not with_torch):
        return VENV_PYTHON
    if not with_torch or os.environ.get("TAPGATE_STRICT"):
        fail("the packages could not be installed; pip's output above says why", ABSENT)
    say(f"nothing could be installed; going on with {with_torch} as it is")
    return with_torch


def run_recipe_without_just(arguments: list[str]) -> NoReturn:
    """Stand in for `just` where it cannot be fetched. Every recipe of ours is one line of sh."""
    text = (ROOT / "Justfile").read_text(encoding="utf-8")
    recipes = dict(re.findall(r"^([\w-]+)(?: \*args)?:\n    @(.*)$", text, re.MULTILINE))
    if not arguments or arguments[0] not in recipes:
        fail(f"name a recipe: {', '.join(recipes)}", 2)
    os.execvpe("sh", ["sh", "-cu", recipes[arguments[0]], *arguments], os.environ | {"TAPGATE_ROOT": str(ROOT)})


def run_just(arguments: list[str]) -> NoReturn:
    path = os.pathsep.join([str(VENV / "bin"), os.environ.get("PATH", os.defpath)])
    just = shutil.which("just", path=path)
    # A Python with torch runs recipes as it is, so it needs no .venv for the sake of `just` alone.
    if not just and not is_met("torch") and install([JUST], patient=False):
        just = shutil.which("just", path=path)
    if not just:
        run_recipe_without_just(arguments)
    os.execv(just, [just, "--justfile", str(ROOT / "Justfile"), *arguments])


def main(arguments: list[str]) -> NoReturn:
    if arguments[:1] == ["--meets"]:
        sys.exit(not all(map(is_met, arguments[1:])))
    extras = []
    if arguments[:1] == ["--with"] and len(arguments) > 1:
        extras, arguments = arguments[1].split(","), arguments[2:]
    if not arguments or arguments[0].startswith("-"):
        fail("usage: tools/run [--with EXTRA,...] COMMAND [ARGS]", 2)
    name, *rest = arguments
    if name == "just":
        run_just(rest)
    python = choose_python(extras)
    for variable, folder in ("PYTHONPATH", ROOT / ".src"), ("PATH", Path(python).parent):
        os.environ[variable] = os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))
    # -P keeps the checkout off sys.path, where kernels/ would shadow Hugging Face's package of that name.
    program = [python, "-P", "-m", MODULES[name]] if name in MODULES else [python, "-P"] if name == "python" else [name]
    try:
        os.execvp(program[0], [*program, *rest])
    except OSError as error:
        fail(f"{name}: {error.strerror}", ABSENT)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except KeyboardInterrupt:
        fail("interrupted", 130)
