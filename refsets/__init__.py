"""The tap-set format, and the embedded model and set."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tapgate.refsets.recorder import Recorder

__all__ = ["Recorder"]


def __getattr__(name: str) -> Any:
    """Import `Recorder` on first use, so that finding the embedded model stays cheap."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tapgate.refsets.recorder import Recorder

    return Recorder
