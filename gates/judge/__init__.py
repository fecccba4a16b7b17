"""Holding taps to the oracle, and to each other."""

from tapgate.gates.judge.judge import Judge
from tapgate.gates.judge.outcome import Outcome, Score
from tapgate.gates.judge.reference import drift
from tapgate.gates.judge.runs import Held, Run

__all__ = ["Held", "Judge", "Outcome", "Run", "Score", "drift"]
