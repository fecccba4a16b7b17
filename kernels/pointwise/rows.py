"""The grid of the kernels that take whole rows."""

from typing import Any

import triton.language as tl
from torch import Tensor

from tapgate.kernels.runtime import tiles
from tapgate.kernels.runtime.launch import cdiv, inline, launch, pow2
from tapgate.kernels.runtime.ptx import pdl_wait


@inline
def tile_indices(count: tl.tensor, ROWS: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr) -> tl.tuple:
    """This program's rows [n, 1] and the columns [1, SPAN]. A short last tile repeats its last row."""
    pdl_wait(PDL)
    return tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), count - 1)[:, None], tl.arange(0, SPAN)[None, :]


def launch_over_rows(kernel: Any, like: Tensor, *args: Any, passes: float, **constants: Any) -> None:
    """Launch over the rows of `like`, which the kernel reads or writes `passes` times over. Float16 counts half."""
    count, columns = like.shape
    span = constants.pop("SPAN", pow2(columns))
    rows = min(tiles.ROWWISE_ROWS, pow2(count), 2**20 // span)
    launch(
        kernel, (cdiv(count, rows),), *args, count, COLUMNS=columns, ROWS=rows, SPAN=span, **constants,
        num_warps=min(max(span // 512, 1), 16), moved=int(passes * 4 * like.numel()),
    )  # fmt: skip
