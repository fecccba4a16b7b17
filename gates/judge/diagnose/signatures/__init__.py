"""Faults that have shipped in real engines, each as a change to the oracle's graph.

They serve to name a failure, and to tell which faults a pass does not rule out. They never decide a verdict.
"""

from tapgate.gates.judge.diagnose.signatures import draft, state, trunk
from tapgate.gates.judge.diagnose.signatures.known import KNOWN_FAULTS

__all__ = ["FAULTS", "KNOWN_FAULTS"]

FAULTS = (*trunk.FAULTS, *draft.FAULTS, *state.FAULTS)
