"""Faults that have shipped in real engines, each as a change to the oracle's graph.

They name a failure, give the pooled tests directions to look in, and tell which faults a pass does not rule out.
"""

from tapgate.gates.judge.diagnose.signatures import draft, qwen4exp, state, trunk
from tapgate.gates.judge.diagnose.signatures.known import KNOWN_FAULTS

__all__ = ["FAULTS", "KNOWN_FAULTS"]

FAULTS = (*trunk.FAULTS, *draft.FAULTS, *state.FAULTS, *qwen4exp.FAULTS)
