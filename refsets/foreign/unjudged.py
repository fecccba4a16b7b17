"""What a source holds, or fails to hold, that will not be judged. None of it passes without a word."""

from collections.abc import Collection, Iterable, Sequence

from tapgate.refsets.errors import some_of
from tapgate.refsets.foreign.widths import Dimensions
from tapgate.refsets.source import LOGITS
from tapgate.refsets.steps import Step


def steps_without_taps(steps: Sequence[Step], taps: Sequence[Collection[str]]) -> list[str]:
    """A step that is marked `tapped: false` is meant to be history. Any other may have lost its file."""
    empty = [str(index) for index, step in enumerate(steps) if step.tapped and not taps[index]]
    if not empty:
        return []
    return [f'no taps in step {some_of(empty)}: taken as history only. Name the file, or mark the step "tapped": false']


def layers_to_judge(
    declared: tuple[int, ...] | None, names: Collection[str], spec: Dimensions
) -> tuple[tuple[int, ...] | None, list[str]]:
    """The declared layers and any other that has a tap, unless that tap is only there as an input. With notices."""
    if declared is None:
        return None, []
    inputs = {f"l_out-{layer - 1}" for layer in declared}
    if any(name in names for name in ("h_nextn", *LOGITS.values())):
        inputs.add(f"l_out-{spec.layers - 1}")
    more = sorted(layers_of((name for name in names if name not in inputs), spec) - set(declared))
    layers = tuple(sorted((*declared, *more))) if more else declared
    given = [f"l_out-{n}" for n in range(spec.layers) if n not in layers and f"l_out-{n}" in names]
    notices = []
    if more:
        numbers = some_of([str(layer) for layer in more])
        notices.append(f"'layers' leaves out layer {numbers}, whose taps were judged all the same")
    if given:
        notices.append(f"taken as input and not judged, since the layer is not among those tapped: {some_of(given)}")
    return layers, notices


def layers_of(names: Iterable[str], spec: Dimensions) -> set[int]:
    """The layers, the draft's included, that these taps lie in."""
    suffixes = {name.rpartition("-")[2] for name in names if "-" in name}
    return {layer for layer in range(spec.layers + 1) if str(layer) in suffixes}
