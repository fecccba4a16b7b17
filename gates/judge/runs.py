"""What a judge can be asked."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from tapgate.gates.oracle.error.precision import Precision
from tapgate.gates.oracle.graph.timeline import RowChunk
from tapgate.refsets.source import TapSource


@dataclass(frozen=True)
class Run:
    """The claim that each of these taps follows from the run's own earlier taps."""

    source: TapSource
    precision: Precision
    pairing: str = "zero-row"
    spans: bool = True  # compute through layers that have no taps. Otherwise a tap that lacks inputs is taken as given
    required: Callable[[int], Iterable[str]] | None = None  # the taps that each step must have
    waivers: tuple[str, ...] = ()  # patterns of taps or known faults that are reported, and fail nothing
    foreign: bool = False  # a user saved and declared these taps, so a failure may be a slip in either
    is_reference: bool = False  # its faults are not those of the engine under test
    coverage: bool = False  # find which untapped faults would have shown, even with too few rows to pool

    def precision_of(self, chunk: RowChunk) -> Precision:
        own = None if chunk.step is None else self.source.steps[chunk.step].precision
        return replace(self.precision, activations=own) if own else self.precision


@dataclass(frozen=True)
class VersusReference:
    """The claim that a run's taps equal a reference's, within both sides' bands carried through each layer."""

    run: Run
    reference: Run
    forced: bool = False  # each layer and draft step of the run was started from the reference's input
