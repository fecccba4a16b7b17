"""The float64 oracle, bands, clauses, mutants and reports."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tapgate.gates.compare import assert_taps

__all__ = ["assert_taps"]


def __getattr__(name: str) -> Any:
    """Load `assert_taps`, and torch with it, only when it is asked for."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tapgate.gates.compare import assert_taps

    return assert_taps
