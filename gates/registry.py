"""The gates by name. Each is `tapgate.gates.<name>.gate.run`, loaded only once the device is chosen."""

import importlib
from typing import TYPE_CHECKING

from tapgate.gates.verdict import Clause, GateResult

if TYPE_CHECKING:
    from tapgate.gates.request import Request

DEFAULT_GATES = ("taps", "schedule", "sampling", "placement")
GATES = (*DEFAULT_GATES, "mutants", "gpu-tests", "weights", "server")


def run_gate(name: str, request: "Request") -> GateResult:
    result: GateResult = importlib.import_module(f"tapgate.gates.{name.replace('-', '_')}.gate").run(request)
    if not result.clauses:
        result.clauses.append(Clause.judged(name, 0, "the gate gave no clause"))
    return result
