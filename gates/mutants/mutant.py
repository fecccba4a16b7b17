"""A fault, how it is planted, and where it must be caught."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

from tapgate.gates.request import Request
from tapgate.gates.verdict import Clause

Plant = Callable[[], AbstractContextManager[Any]]
Trial = Callable[[Request], Sequence[Clause]]


@dataclass(frozen=True)
class Mutant:
    """One fault.

    The gate calls `trial` on the clean engine, where no clause may fail, and again inside `plant()`. The fault is
    caught if the clause named `expected` fails, or if each of the trial's clauses fails first at the tap `expected`.
    An error raised by the planted run is not a catch. Mutants with equal trials and models share one clean run.
    """

    name: str  # an identifier, such as "l2_norm_clamps"
    fault: str  # what goes wrong, in a line
    expected: str  # a tap with its layer suffix, or a clause's name
    plant: Plant  # wraps or replaces parts of the engine until the context ends
    trial: Trial  # builds its own engine from the request, and runs the fewest clauses that show the fault
    report: str | None = None  # the public report, as owner/repo#N; None for a fault of our own
    model: str = "embedded"  # a key of `models.MODELS`; the trial gets it as `request.model`
    needs_card: bool = False
    equivalent: str | None = None  # what is planted instead, when the reported fault cannot exist in this design
    step: int | None = None  # the step at which the expected tap must fail, where that matters


def wrapping(owner: object, name: str, wrapper: Callable[..., Any]) -> Plant:
    """Send calls of a module's function or a class's method to `wrapper(original, *args, **kwargs)`."""

    @contextmanager
    def plant() -> Iterator[None]:
        original = getattr(owner, name)

        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        with mock.patch.object(owner, name, wrapped):
            yield

    return plant
