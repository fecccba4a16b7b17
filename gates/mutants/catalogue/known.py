"""Mutants of the faults that a report can name."""

from typing import Any

from tapgate.gates.judge.diagnose.signatures import KNOWN_FAULTS
from tapgate.gates.mutants.inject import Injection
from tapgate.gates.mutants.mutant import GatePart, Mutant


def known_fault(
    name: str, expected: str, inject: Injection, part: GatePart, report: str | None, **options: Any
) -> Mutant:
    """`name` is the fault's id, with `_taps` after it if the schedule gate has a mutant of the same fault."""
    title = KNOWN_FAULTS[name.removesuffix("_taps")].title
    return Mutant(name, title, expected, inject, part, report, named=True, **options)
