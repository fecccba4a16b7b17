"""An order in which to evaluate a stage's nodes on many chunks of rows."""

import itertools
import math
from collections.abc import Iterator, Sequence

from tapgate.gates.oracle.graph.nodes import Node, Stage
from tapgate.gates.oracle.graph.timeline import RowChunk

# Of the widest tap, in one batch of rows. A CPU decodes slowly, so it takes more rows for each decoding.
ELEMENTS_AT_ONCE = {"cuda": 1 << 21, "cpu": 1 << 24}
LEAST_ROWS = 32


def rows_at_once(stage: Stage, device: str, elements: int | None = None) -> int:
    widest = max(math.prod(node.shape) for node in stage.nodes if not node.state)
    return max(LEAST_ROWS, (elements or ELEMENTS_AT_ONCE[device]) // widest)


def in_order(stage: Stage, batch: Sequence[RowChunk]) -> Iterator[tuple[Node, list[RowChunk]]]:
    """Each node with the chunks to compute it on: the whole batch, or one at a time where it reads earlier rows."""
    for by_chunk, group in itertools.groupby(stage.nodes, lambda node: node.reach is not None):
        nodes = list(group)
        for together in [[chunk] for chunk in batch] if by_chunk else [list(batch)]:
            yield from ((node, together) for node in nodes)
