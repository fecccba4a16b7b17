"""Holding taps to the oracle, and to each other."""

from tapgate.gates.judge.align import drift
from tapgate.gates.judge.judge import Judge
from tapgate.gates.judge.outcome import Judgement, Score
from tapgate.gates.judge.runs import Run, VersusReference

__all__ = ["Judge", "Judgement", "Run", "Score", "VersusReference", "drift"]
