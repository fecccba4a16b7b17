"""Choosing between a GPU and the CPU, and saying what a machine lacks. Triton is never imported here."""

import gc
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass, replace

from tapgate.model.errors import Absent, BadInput

LEAST_CAPABILITY = (8, 0)  # Triton's own least, for NVIDIA GPUs
_OR_THE_CPU = "or give --device cpu to use Triton's interpreter"
_NEWER_TORCH = "install a build of torch that supports this GPU (https://pytorch.org/get-started)"


@dataclass(frozen=True)
class Device:
    """Where a run computes."""

    name: str  # as torch spells it: "cpu" or "cuda:N"
    description: str
    unified: bool = False  # a GPU that has no memory of its own, and shares the host's
    notice: str | None = None  # why a GPU was passed over

    @property
    def is_gpu(self) -> bool:
        return self.name != "cpu"

    def release(self) -> None:
        """Hand a GPU's freed memory back to the driver, for the next engine or another process."""
        if self.is_gpu:
            import torch

            gc.collect()  # one view in a reference cycle would hold a whole arena
            torch.cuda.empty_cache()


CPU = Device("cpu", "CPU")
INTERPRETER = Device("cpu", "CPU (Triton interpreter)")


def gpu_index(wanted: str) -> int | None:
    """The GPU that a `--device` value names, or None for the CPU."""
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d{1,9}))?", wanted)
    if not match:
        raise BadInput(f"unknown device {wanted!r}: use auto, cpu, cuda or cuda:N")
    return None if wanted == "cpu" else int(match[1] or 0)


def find_device(wanted: str = "auto") -> Device:
    """Resolve a `--device` value for work that needs only torch. `auto` passes over a GPU that may not run it."""
    index = _present_gpu(wanted)
    if index is None:
        return CPU
    if wanted == "auto" and (why := _too_old(index) or _not_in_torch(index)):
        return replace(CPU, notice=f"using the CPU: {why}")
    return _gpu(index)


def select_device(wanted: str = "auto") -> Device:
    """Resolve a `--device` value for our engine, and set Triton up for it.

    Triton fixes its mode when it is imported, so call this first. A process keeps one mode.
    """
    index = _present_gpu(wanted)
    if index is not None:
        _require_working_gpu(index)
    device = INTERPRETER if index is None else _gpu(index)
    mode = "0" if device.is_gpu else "1"
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET", "0") != mode:
        raise BadInput(
            f"cannot run on {device.name}: Triton was imported before with TRITON_INTERPRET other than {mode}"
        )
    os.environ["TRITON_INTERPRET"] = mode
    if device.is_gpu:
        import torch

        torch.cuda.set_device(device.name)
    return device


def as_absent(error: Exception) -> Absent | None:
    """An error of Triton's or torch's that means a limit of this machine, with its cure. None for any other."""
    text = next(iter(str(error).splitlines()), "")
    kind = type(error).__name__ if type(error).__module__.startswith("triton.") else None
    if kind == "OutOfResources":
        limit = text.partition(". Reducing")[0]
        return Absent(f"a kernel does not fit this GPU ({limit}): use Triton 3.6 or a larger GPU, {_OR_THE_CPU}")
    if kind == "PTXASError" and "gpu-name" in str(error):
        return Absent("Triton's ptxas does not know this GPU: upgrade Triton, or set TRITON_PTXAS_PATH to CUDA's own")
    if isinstance(error, AssertionError) and text.startswith("libcuda.so"):
        return Absent("Triton cannot find libcuda.so.1: run ldconfig, or set TRITON_LIBCUDA_PATH to its folder")
    if isinstance(error, RuntimeError) and "no kernel image is available" in text:
        return Absent(f"this torch has no kernels for the GPU: {_NEWER_TORCH}, or give --device cpu")
    return None


def _present_gpu(wanted: str) -> int | None:
    """The index of the GPU to use, or None for the CPU."""
    index = gpu_index(wanted)
    if index is None:
        return None
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index < count:
        return index
    if wanted == "auto":
        return None
    if count:
        raise Absent(f"no GPU {wanted}: this machine has {count}")
    reason = "torch sees none" if torch.version.cuda else f"torch {torch.__version__} is built without CUDA"
    raise Absent(f"no CUDA GPU: {reason}")


def _gpu(index: int) -> Device:
    import torch

    properties = torch.cuda.get_device_properties(index)
    return Device(f"cuda:{index}", properties.name, unified=bool(properties.is_integrated))


def _require_working_gpu(index: int) -> None:
    if why := _too_old(index):
        raise Absent(f"{why}: use an Ampere GPU or a newer one, {_OR_THE_CPU}")
    if cure := _missing_toolchain():
        raise Absent(f"Triton builds its GPU launchers in C, and {cure}, {_OR_THE_CPU}")
    if why := _not_in_torch(index):
        raise Absent(f"{why}: {_NEWER_TORCH}, {_OR_THE_CPU}")


def _too_old(index: int) -> str | None:
    import torch

    major, minor = torch.cuda.get_device_capability(index)
    if (major, minor) >= LEAST_CAPABILITY:
        return None
    least = ".".join(map(str, LEAST_CAPABILITY))
    return f"{torch.cuda.get_device_name(index)} has compute capability {major}.{minor}, and tapgate needs {least}"


def _not_in_torch(index: int) -> str | None:
    """A binary runs on later GPUs of its major version, and PTX on any later GPU."""
    import torch

    major, minor = torch.cuda.get_device_capability(index)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    for form, its_major, its_minor in built:
        if (int(its_major), int(its_minor)) <= (major, minor) and (form == "compute" or int(its_major) == major):
            return None
    name = torch.cuda.get_device_name(index)
    return f"torch {torch.__version__} has no kernels for {name} (sm_{major}{minor})" if built else None


def _missing_toolchain() -> str | None:
    """Ask the compiler that Triton would choose for Python's header, which may also come from its own search path."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler or not shutil.which(compiler):
        found = f"the C compiler CC={compiler} is not a program" if compiler else "there is no C compiler"
        return f"{found}: install gcc (on Debian and Ubuntu, build-essential) or set CC to one"
    include = sysconfig.get_paths(scheme="posix_prefix")["include"]
    command = [compiler, "-E", f"-I{include}", "-x", "c", "-"]
    done = subprocess.run(command, input="#include <Python.h>\n", capture_output=True, text=True, errors="replace")
    if not done.returncode:
        return None
    package = f"python3.{sys.version_info.minor}-dev"
    said = next(iter(done.stderr.splitlines()), f"exit code {done.returncode}")
    return f"{compiler} cannot include Python.h ({said}): install Python's headers (on Debian and Ubuntu, {package})"
