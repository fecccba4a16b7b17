"""A fault, how it is injected, and where it must be caught."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tapgate.gates.mutants.inject import Injection, wrap_method
from tapgate.gates.request import Request
from tapgate.gates.verdict import Clause

GatePart = Callable[[Request], Sequence[Clause]]

Plant, wrapping = Injection, wrap_method  # as version 0.1 names them


@dataclass(frozen=True)
class Mutant:
    """One fault.

    The gate calls `trial` on the clean engine, where no clause may fail, and again inside `plant()`. The fault is
    caught if the clause named `expected` fails, or if each of the clauses fails first at the tap `expected`. An
    exception is not a catch. Mutants with equal trials and models share one clean run.
    """

    name: str  # an identifier, such as "l2_norm_clamps"
    fault: str  # what goes wrong, in a line
    expected: str  # a tap with its layer suffix, or a clause's name
    plant: Injection  # wraps or replaces parts of the engine until the context ends
    trial: GatePart  # as much of a real gate as shows the fault; see `gate_parts`
    report: str | None = None  # the public report, as owner/repo#N; None for a fault of our own
    model: str = "embedded"  # a key of `models.MODELS`, or `models.AWKWARD`; the trial gets it as `request.model`
    needs_card: bool = False
    equivalent: str | None = None  # what is injected instead, when the reported fault cannot exist in this design
    step: int | None = None  # the step at which the expected tap must fail, where that matters
    named: bool = False  # the failure must give `fault` under `matches`
    edits_a_tap: bool = False  # it changes a recorded tap and not the engine, so it shows only that the tap is judged
