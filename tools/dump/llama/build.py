"""Finding a build's libraries and headers, and compiling the shim against them."""

import hashlib
import importlib.metadata
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tapgate.model.errors import Absent, BadInput

SOURCE = Path(__file__).with_name("shim.c")

_LIBRARIES = ("llama", "ggml", "ggml-base")
_SHARED_SUFFIXES = (".so", ".dylib")
_OPTIONAL_FIELDS = ("load_mtp", "n_outputs_max", "n_rs_seq", "ctx_type")


@dataclass(frozen=True)
class Build:
    """One build of llama.cpp."""

    libraries: Path  # the folder of its shared libraries
    includes: tuple[Path, ...]  # llama.h is in the first
    package: str = ""  # the Python package that it came in, with its version

    @cached_property
    def fields(self) -> tuple[str, ...]:
        """Those struct fields that this build has, of the ones that some builds lack."""
        header = (self.includes[0] / "llama.h").read_bytes()
        return tuple(field for field in _OPTIONAL_FIELDS if re.search(rf"\b{field}\s*;".encode(), header))

    def has_draft_graph(self, architecture: str) -> bool:
        """Builds gained MTP one architecture at a time. No call tells which, but their graphs' classes have names."""
        if "ctx_type" not in self.fields:
            return False
        library = _llama_library(self.libraries)
        code, model = library.read_bytes() if library else b"", f"llama_model_{architecture}".encode()
        return model + b"9graph_mtp" in code or model + b"5graph" not in code

    @property
    def backends(self) -> Path:
        """Where backends that load at run time lie. `cmake --install` puts them beside the programs."""
        programs = self.libraries.parent / "bin"
        return programs if any(programs.glob("libggml-cpu*")) else self.libraries


def find_build(folder: Path | None) -> Build:
    """The build in a CMake build folder, a checkout or an install prefix. With no folder, llama-cpp-python's."""
    if folder is None:
        return _default_build()
    if not folder.is_dir():
        raise BadInput(f"--llama takes llama.cpp's build folder or install prefix, and {folder} is not a folder")
    libraries = _library_folder(folder)
    if libraries is None:
        raise BadInput(f"{folder} has no shared libllama: build llama.cpp with -DBUILD_SHARED_LIBS=ON")
    includes = _header_folders(libraries)
    if not includes:
        raise BadInput(
            f"{folder} has no llama.h, and no CMakeCache.txt that leads to one: "
            f"copy this build's include/*.h and ggml/include/*.h into {folder / 'include'}"
        )
    return Build(libraries, includes)


def _default_build() -> Build:
    """LLAMA_CPP_LIB_PATH replaces the package's libraries, as it does in llama-cpp-python."""
    chosen = os.environ.get("LLAMA_CPP_LIB_PATH")
    libraries = _library_folder(Path(chosen)) if chosen else None
    if chosen and not libraries:
        raise Absent(f"cannot load llama.cpp: LLAMA_CPP_LIB_PATH is {chosen!r}, which has no shared libllama")
    if libraries and (includes := _header_folders(libraries)):
        return Build(libraries, includes)
    try:
        package = importlib.metadata.distribution("llama-cpp-python")
    except importlib.metadata.PackageNotFoundError:
        raise Absent("cannot load llama.cpp: give --llama DIR, or pip install 'tapgate[dump]'") from None
    site = Path(str(package.locate_file("")))
    if not (site / "include" / "llama.h").is_file():
        raise Absent(f"cannot load llama.cpp: llama-cpp-python has no headers in {site / 'include'}; give --llama DIR")
    return Build(libraries or site / "llama_cpp" / "lib", (site / "include",), f"llama-cpp-python {package.version}")


def _library_folder(folder: Path) -> Path | None:
    for place in ("lib", "lib64", "bin", ".", "build/bin"):
        if _llama_library(folder / place):
            return (folder / place).resolve()
    return None


def _llama_library(folder: Path) -> Path | None:
    return next(filter(Path.is_file, (folder / f"libllama{suffix}" for suffix in _SHARED_SUFFIXES)), None)


def _header_folders(libraries: Path) -> tuple[Path, ...]:
    """A prefix holds its headers. A build folder's CMake cache says where its source is."""
    for root in (libraries, libraries.parent):
        if (cache := root / "CMakeCache.txt").is_file():
            sources = re.findall(rb"^llama\.cpp_SOURCE_DIR:STATIC=(.+?)\r?$", cache.read_bytes(), re.MULTILINE)
            for source in (*(Path(os.fsdecode(path)) for path in sources), root.parent):
                if (source / "include" / "llama.h").is_file():
                    return source / "include", source / "ggml" / "include"
        if (root / "include" / "llama.h").is_file():
            return (root / "include",)
    return ()


def compiled_shim(build: Build) -> Path:
    """The shim's executable for this build. It is compiled once, and kept in the user's cache."""
    flags = [
        *(f"-DHAS_{field}" for field in build.fields),
        *(f"-I{folder}" for folder in build.includes),
        f"-L{build.libraries}",
        *("-Xlinker", "-rpath", "-Xlinker", str(build.libraries)),
        *(f"-l{name}" for name in (*_LIBRARIES, "dl")),
    ]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tapgate"
    shim = cache / f"llama-shim-{_digest(build, flags)}"
    if not shim.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            _compile(build, flags, Path(scratch) / shim.name).replace(shim)
    return shim


def _digest(build: Build, flags: Iterable[str]) -> str:
    """Covers all that the executable depends on. A library's version is in its file's name."""
    headers = [path for folder in build.includes for stem in ("llama", "ggml") for path in folder.glob(f"{stem}*.h")]
    versions = sorted(path.name for name in _LIBRARIES for path in build.libraries.glob(f"lib{name}.*"))
    digest = hashlib.sha256(ascii([*flags, *versions]).encode())
    for path in (SOURCE, *sorted(headers)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _compile(build: Build, flags: Iterable[str], output: Path) -> Path:
    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    if not shutil.which(compiler[0]):
        raise Absent(f"dumping llama.cpp needs a C compiler, and there is no {compiler[0]}: install one, or set CC")
    command = [*compiler, "-w", str(SOURCE), "-o", str(output), *flags]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        errors = "\n".join(done.stderr.strip().splitlines()[:12])
        raise BadInput(f"cannot compile against the llama.cpp in {build.libraries}:\n{errors}")
    return output
