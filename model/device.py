"""Choosing between a GPU and Triton's interpreter."""

import gc
import os
import re
import sys
from dataclasses import dataclass

from tapgate.model.errors import Absent, BadInput


@dataclass(frozen=True)
class Device:
    """Where the kernels run."""

    name: str  # as torch spells it: "cpu" or "cuda:N"
    description: str

    @property
    def is_gpu(self) -> bool:
        return self.name != "cpu"

    def release(self) -> None:
        """Hand a GPU's freed memory back to the driver, for the next engine or another process."""
        if self.is_gpu:
            import torch

            gc.collect()  # one view in a reference cycle would hold a whole arena
            torch.cuda.empty_cache()


INTERPRETER = Device("cpu", "CPU (Triton interpreter)")


def gpu_index(wanted: str) -> int | None:
    """The GPU that a `--device` value names, or None for the CPU."""
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", wanted)
    if not match:
        raise BadInput(f"unknown device {wanted!r}: use auto, cpu, cuda or cuda:N")
    return None if wanted == "cpu" else int(match[1] or 0)


def find_device(wanted: str = "auto") -> Device:
    """Resolve a `--device` value without touching Triton."""
    index = gpu_index(wanted)
    if index is None:
        return INTERPRETER
    import torch

    cards = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index < cards:
        return Device(f"cuda:{index}", torch.cuda.get_device_name(index))
    if wanted == "auto":
        return INTERPRETER
    if cards:
        raise Absent(f"no GPU {wanted}: this machine has {cards}")
    reason = "torch sees none" if torch.version.cuda else f"torch {torch.__version__} is built without CUDA"
    raise Absent(f"no CUDA GPU: {reason}")


def select_device(wanted: str = "auto") -> Device:
    """Resolve a `--device` value and set Triton up for it.

    Triton fixes its mode when it is imported, so call this first. A process keeps one mode.
    """
    device = find_device(wanted)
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
