"""A source's taps in the oracle's terms: by chunk, in float64, in the node's shape."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tapgate.gates.oracle.error.estimate import Estimate
from tapgate.gates.oracle.error.precision import rounding
from tapgate.gates.oracle.graph.nodes import Node, Role, Stage
from tapgate.gates.oracle.graph.timeline import RowChunk
from tapgate.gates.oracle.taps import nodes_by_name
from tapgate.gates.oracle.weights import upload
from tapgate.model.spec import Spec
from tapgate.refsets.source import TapSource


class Taps:
    """Reads lazily. A tap that cannot be read as its node is noted in `problems`, and reads as NaN."""

    def __init__(self, source: TapSource, spec: Spec, device: torch.device) -> None:
        self.source, self._spec, self._device = source, spec, device
        self._nodes = nodes_by_name(spec)
        self._names = [frozenset(source.names(index)) for index in range(len(source.steps))]
        self._last: tuple[tuple[int, str], Tensor] | None = None
        self.problems: dict[tuple[int, str], str] = {}

    def judges(self, stage: Stage, chunk: RowChunk) -> bool:
        """False where the source keeps taps only as history, or as another layer's input."""
        layers = self.source.info.layers
        tapped = chunk.step is None or self.source.steps[chunk.step].tapped
        return tapped and (layers is None or stage.layer < 0 or stage.layer in layers)

    def has(self, name: str, chunk: RowChunk) -> bool:
        if chunk.step is None or name not in self._names[chunk.step]:
            return False
        node = self._nodes[name][0]
        if node.role is Role.HEAD and not chunk.last:
            return len(self._whole(chunk.step, node)) > 1
        return node.shows_at(chunk)

    def read(self, name: str, chunk: RowChunk) -> Estimate:
        """The tap, with the variance of its own type if that is coarser than f32. A head may give its last row only."""
        return self.read_all(name, [chunk])[chunk]

    def read_all(self, name: str, chunks: Sequence[RowChunk]) -> dict[RowChunk, Estimate]:
        """The tap at each chunk. Rows of one type are uploaded together."""
        node = self._nodes[name][0]
        found = []
        for _, alike in itertools.groupby((self._rows(node, chunk) for chunk in chunks), _kind):
            taps = list(alike)
            if len(taps) == 1 or node.state:
                found += [self._uploaded(node, tap) for tap in taps]
            else:
                found += self._uploaded(node, torch.cat(taps)).split([len(tap) for tap in taps])
        return dict(zip(chunks, found, strict=True))

    def _rows(self, node: Node, chunk: RowChunk) -> Tensor:
        assert chunk.step is not None
        tap = self._whole(chunk.step, node)
        return tap if node.state or len(tap) == 1 else tap[chunk.offset : chunk.offset + chunk.rows]

    def _uploaded(self, node: Node, tap: Tensor) -> Estimate:
        value = upload(tap, self._device).double()
        if node.role is Role.CHOICE:
            return Estimate.exact(value.nan_to_num().clamp(0, self._spec.experts - 1).long())
        if node.role is Role.BLOCKS:
            return Estimate.exact(value.nan_to_num(-1).clamp(-1, 2**31).long())
        if tap.dtype.itemsize < 4:
            return Estimate(value, rounding(value.square(), tap.dtype))
        return Estimate.exact(value)

    def _whole(self, step: int, node: Node) -> Tensor:
        if self._last is None or self._last[0] != (step, node.name):
            self._last = (step, node.name), self._shaped(step, node)
        return self._last[1]

    def _shaped(self, step: int, node: Node) -> Tensor:
        tap, rows = self.source.read(step, node.name).detach(), self.source.steps[step].rows
        if node.role is Role.HEAD and tap.numel() == node.shape[0]:
            rows = 1
        shape = node.shape if node.state else (rows, *node.shape)
        problem = _misshapen(tuple(tap.shape), shape)
        if not problem and node.role is Role.CHOICE:
            problem = _no_choice(tap.reshape(shape), self._spec.experts)
        elif not problem and node.role is Role.BLOCKS:
            problem = None if tap.double().frac().eq(0).all() else "it holds values that are not block numbers"
        elif not problem and not tap.is_floating_point():
            problem = f"its type is {str(tap.dtype).removeprefix('torch.')}, not a float"
        if problem:
            self.problems[step, node.name] = problem
            return torch.full(shape, math.nan)
        return tap.reshape(shape)


def _kind(tap: Tensor) -> tuple[torch.dtype, torch.device]:
    return tap.dtype, tap.device


def _misshapen(found: tuple[int, ...], wanted: tuple[int, ...]) -> str | None:
    """Rows must come first. Heads may be split or not, or merged with the rows, and axes of one are ignored."""
    rows, sized = wanted[0], [size for size in found if size != 1]
    if math.prod(found) == math.prod(wanted):
        merged = len(sized) <= 2 and rows not in sized[1:] and math.prod(sized[:1]) % rows == 0
        if rows == 1 or merged or sized[0] == rows:
            return None
    return f"its shape is {list(found)}, not {list(wanted)}"


def _no_choice(chosen: Tensor, experts: int) -> str | None:
    ordered = chosen.cpu().double().sort(-1).values
    valid = ((ordered >= 0) & (ordered < experts) & (ordered == ordered.round())).all(-1) & (ordered.diff() > 0).all(-1)
    if valid.all():
        return None
    row = int(valid.int().argmin())
    return f"row {row} is {chosen[row].tolist()}, which are not distinct experts below {experts}"
