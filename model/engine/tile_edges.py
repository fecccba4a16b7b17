"""The lengths at which the kernels change from one tile or split to the next."""

from dataclasses import dataclass

from tapgate.kernels.runtime import tiles
from tapgate.model.spec import Spec


@dataclass(frozen=True)
class TileEdges:
    decode_rows: int  # a decode pass with more rows takes several tiles
    prefill_rows: int  # a chunk with more rows takes several tiles in every kernel
    expert_rows: int  # an expert with more of a chunk's rows takes several tiles
    query_rows: int  # a chunk with more rows takes several tiles in attention
    positions: tuple[int, ...]  # where attention takes a second split, and where a split takes a second read
    delta_rows: int  # a prompt keeps its bits when it is cut at multiples of this


def tile_edges(spec: Spec) -> TileEdges:
    grouped = tiles.group_rows(spec.experts_used) if spec.experts else 0
    prefill = max(tiles.MATMUL_ROWS, tiles.ROWWISE_ROWS, tiles.QUERY_ROWS, tiles.KEY_ROWS, tiles.DELTA_ROWS, grouped)
    splits = (tiles.KEY_ROWS, tiles.SPLITS * tiles.KEY_ROWS)
    return TileEdges(tiles.DECODE_ROWS, prefill, tiles.MATMUL_ROWS, tiles.QUERY_ROWS, splits, tiles.DELTA_ROWS)
