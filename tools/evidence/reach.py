"""Which gates a change to a file can affect on a GPU."""

import re
from collections.abc import Iterable

from tapgate.gates.registry import DEFAULT_GATES

GPU_GATES = (*DEFAULT_GATES, "mutants")

# The first prefix that fits decides, and a path that fits none reaches no gate. A test holds this to the imports.
RULES: tuple[tuple[str, tuple[str, ...]], ...] = (
    ("gates/report/html/", ()),
    ("gates/weights/", ()),
    ("gates/mutants/", ("mutants",)),
    *((f"gates/{gate}/", (gate, "mutants")) for gate in DEFAULT_GATES),
    ("gates/", GPU_GATES),
    ("kernels/", GPU_GATES),
    ("model/", GPU_GATES),
    ("refsets/", GPU_GATES),
    ("tools/cli/__init__.py", GPU_GATES),
    ("tools/cli/options.py", GPU_GATES),
    ("tools/cli/commands/gate.py", GPU_GATES),
    ("pyproject.toml", GPU_GATES),
)
TOP_LEVEL = tuple(dict.fromkeys(prefix.partition("/")[0] for prefix, gates in RULES if gates))

# Docs, and what Python, editors and merges leave behind: a copy of the tree may have no git to say what is ignored.
_INERT = re.compile(r"(^|/)(\.|#|__pycache__/)|(\.md|\.pyc|\.orig|\.rej|\.bak|~)$")


def gates_reached(path: str) -> tuple[str, ...]:
    if _INERT.search(path):
        return ()
    return next((gates for prefix, gates in RULES if path.startswith(prefix)), ())


def gates_needed(paths: Iterable[str]) -> list[str]:
    reached = {gate for path in paths for gate in gates_reached(path)}
    return [gate for gate in GPU_GATES if gate in reached]
