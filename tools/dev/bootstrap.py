"""What tools/run and tools/just do. It runs before anything is installed, so it needs only the standard library.

The caller's Python is used if it has every package. Otherwise `.venv` gets what is missing, and borrows the caller's
packages if torch is among them. If that cannot be done (no network), a Python that has torch is used as it is.
"""

import fcntl
import os
import re
import shutil
import site
import subprocess
import sys
import tomllib
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parents[2]
VENV = ROOT / ".venv"
VENV_PYTHON = str(VENV / "bin" / "python")
# For a machine that has no torch: the versions that have been run on a GPU, and on a CPU.
TESTED_ON_GPU = ["torch==2.11.0", "triton==3.6.0"]
TESTED_ON_CPU = ["torch==2.13.0"]
JUST = "rust-just>=1.14"
MODULES = {"tapgate": "tapgate.tools", "pytest": "pytest", "mypy": "mypy", "ruff": "ruff"}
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


def is_met(text: str) -> bool:
    """Whether this Python meets a requirement. One without `packaging` lacks pytest, so it needs an install anyway."""
    try:
        from packaging.requirements import Requirement

        requirement = Requirement(text)
        if requirement.marker and not requirement.marker.evaluate():
            return True
        return requirement.specifier.contains(metadata.version(requirement.name), prereleases=True)
    except ModuleNotFoundError:  # no `packaging`, or no such package
        return False


def torch_requirement() -> str:
    return next(text for text in requirements([]) if re.match(r"torch\b", text))


def has_torch() -> bool:
    """Whether this Python has a torch to use. If its version cannot be checked here, pip checks it later."""
    return is_met(torch_requirement()) if find_spec("packaging") else bool(find_spec("torch"))


def tested_versions() -> list[str]:
    nvidia_smi = shutil.which("nvidia-smi")
    has_gpu = nvidia_smi and subprocess.run([nvidia_smi, "-L"], capture_output=True).stdout.startswith(b"GPU")
    return TESTED_ON_GPU if has_gpu else TESTED_ON_CPU


def venv_meets(needs: list[str]) -> bool:
    return os.path.exists(VENV_PYTHON) and not subprocess.call([VENV_PYTHON, "-P", __file__, "--meets", *needs])


def install(arguments: list[str], patient: bool) -> bool:
    """Install into .venv, making it if need be. Output goes to stderr: stdout is the command's."""
    VENV.mkdir(exist_ok=True)
    with open(VENV / "install.lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # two recipes may start at once
        if not (os.path.exists(VENV_PYTHON) and (VENV / "bin" / "pip").exists()):
            say(f"making {VENV}")
            if subprocess.call([sys.executable, "-m", "venv", str(VENV)], stdout=sys.stderr):
                return False
        if has_torch() and Path(sys.prefix).resolve() != VENV.resolve():
            folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
            for packages in VENV.glob("lib/python{}.{}/site-packages".format(*sys.version_info)):
                lines = [f"import site; site.addsitedir({folder!r})\n" for folder in folders]
                (packages / "borrowed.pth").write_text("".join(lines), encoding="utf-8")
        retries = [] if patient else ["--retries", "0", "--timeout", "10"]
        return not subprocess.call([VENV_PYTHON, "-P", "-m", "pip", "install", *retries, *arguments], stdout=sys.stderr)


def choose_python(extras: list[str]) -> str:
    needs = requirements(extras)
    missing = [requirement for requirement in needs if not is_met(requirement)]
    if not missing:
        return sys.executable
    if venv_meets(needs):
        return VENV_PYTHON
    with_torch = VENV_PYTHON if venv_meets([torch_requirement()]) else sys.executable if has_torch() else None
    if "dump" in extras:
        say("llama-cpp-python compiles llama.cpp if it is not installed yet, which takes minutes")
    project = f"{ROOT}[{','.join(extras)}]" if extras else str(ROOT)
    if install(["-e", project, *([] if with_torch else tested_versions())], patient=not with_torch):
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
    if not just and not has_torch() and install([JUST], patient=False):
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
