"""Which gates a change to a file can affect on a GPU."""

import re
from collections.abc import Iterable

from tapgate.gates.registry import DEFAULT_GATES

GPU_GATES = (*DEFAULT_GATES, "mutants", "gpu-tests")
_ENGINE_GATES = (*DEFAULT_GATES, "mutants")

# The files outside tests/kernels/ that the gpu-tests gate runs. A test holds this to the gate's own list.
_GPU_TEST_FILES = (
    "tests/gates/judge/test_judge.py",
    "tests/gates/oracle/weights/test_checkpoints_on_gpu.py",
    "tests/gates/oracle/weights/test_device_copies.py",
    "tests/gates/placement/test_placement_gate.py",
    "tests/gates/taps/test_taps_gate.py",
    "tests/model/engine/test_overlap.py",
    "tests/model/generate/test_sampler.py",
    "tests/model/generate/test_speculative.py",
    "tests/model/memory/test_arena.py",
    "tests/model/memory/test_available.py",
    "tests/model/memory/test_driver.py",
    "tests/tools/fixture/test_realistic.py",
)

# The first prefix that fits decides, and a path that fits none reaches no gate. A test holds this to the imports.
RULES: dict[str, tuple[str, ...]] = {
    # These do the same on a CPU, so CI without a GPU answers for them.
    "model/text/": (),
    "model/files/": (),
    "model/arch/": (),
    "model/file.py": (),
    "model/spec.py": (),
    "model/conventions.py": (),
    "model/errors.py": (),
    "model/messages.py": (),
    "gates/oracle/weights/": ("gpu-tests",),  # the decoders run on the GPU if there is one
    "gates/oracle/": (),
    "gates/judge/": (),
    "gates/report/": (),
    "gates/server/": (),
    "gates/weights/": (),
    "gates/compare": (),
    "gates/verdict.py": (),
    "gates/registry.py": (),
    "gates/request.py": (),
    "gates/__init__.py": (),
    # The scenarios of one gate.
    **{f"gates/{gate}/": (gate, "mutants") for gate in DEFAULT_GATES},
    "gates/mutants/": ("mutants",),
    "gates/gpu_tests/": ("gpu-tests",),
    "tests/kernels/": ("gpu-tests",),
    "tests/support/kernel_bench.py": ("gpu-tests",),
    **dict.fromkeys(_GPU_TEST_FILES, ("gpu-tests",)),
    # What the gates share: the pins, the instrumented engine, and the models of the default run.
    "gates/": _ENGINE_GATES,
    "refsets/embedded/": _ENGINE_GATES,
    "tools/fixture/": GPU_GATES,
    # The engine.
    "kernels/": GPU_GATES,
    "model/": GPU_GATES,
    "pyproject.toml": GPU_GATES,
}
TOP_LEVEL = tuple(dict.fromkeys(prefix.partition("/")[0] for prefix, gates in RULES.items() if gates))

# Docs, and what Python, editors and merges leave behind: a copy of the tree may have no git to say what is ignored.
_INERT = re.compile(r"(^|/)(\.|#|__pycache__/)|(\.md|\.pyc|\.orig|\.rej|\.bak|~)$")


def gates_reached(path: str) -> tuple[str, ...]:
    if _INERT.search(path):
        return ()
    return next((gates for prefix, gates in RULES.items() if path.startswith(prefix)), ())


def gates_needed(paths: Iterable[str]) -> list[str]:
    reached = {gate for path in paths for gate in gates_reached(path)}
    return [gate for gate in GPU_GATES if gate in reached]
