"""The architectures that tapgate knows."""

from tapgate.model.arch import qwen3next, qwen4exp, qwen35
from tapgate.model.arch.architecture import Architecture

ARCHITECTURES: dict[str, Architecture] = {
    arch.name: arch for arch in (qwen35.MOE, qwen35.DENSE, qwen3next.ARCHITECTURE, qwen4exp.ARCHITECTURE)
}
