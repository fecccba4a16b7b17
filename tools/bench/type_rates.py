"""How fast the decode matmul reads each type."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from tapgate.kernels.formats.packed import pack
from tapgate.kernels.linear import gemv
from tapgate.kernels.pointwise.deferred_norm import Normed
from tapgate.model.device import Device
from tapgate.model.engine.cuda_graphs import Graphs
from tapgate.model.files.gguf.types import TYPES
from tapgate.tools.bench.gpu import seconds
from tapgate.tools.bench.results import Figure, TypeRate
from tapgate.tools.fixture import random_rows

GPU_SHAPE, INTERPRETER_SHAPE = (12288, 2048), (16, 256)  # the first is 35B-A3B's delta projection
DISTINCT_ROWS = 1024
CYCLED_BYTES = 512 << 20  # far more than L2 holds
REPLAYS = 10


def type_rates(device: Device, repeats: int, progress: Callable[[str], None]) -> list[TypeRate]:
    rates = []
    for kind in TYPES:
        progress(f"timing {kind}")
        rates.append(_type_rate(kind, device, repeats))
    return rates


def _type_rate(kind: str, device: Device, repeats: int) -> TypeRate:
    """One row against many copies of a matrix in turn, in one graph. The bytes counted are the file's."""
    rows, columns = GPU_SHAPE if device.is_gpu else INTERPRETER_SHAPE
    distinct = random_rows(kind, (min(rows, DISTINCT_ROWS), columns), np.random.default_rng(0), columns**-0.5)
    raw = torch.from_numpy(distinct).to(device.name).repeat(rows // len(distinct), 1)
    matrix = pack(raw, kind, columns)
    copies, replays = (CYCLED_BYTES // matrix.nbytes, REPLAYS) if device.is_gpu else (1, 1)
    matrices = [replace(matrix, words=matrix.words.clone()) for _ in range(copies)]
    gained, squares = torch.ones((2, 1, columns), device=device.name)
    x, out, graphs = Normed(gained, squares, 1e-6), torch.empty((1, rows), device=device.name), Graphs(device)

    def launches() -> None:
        for each in matrices:
            gemv.project([each], x, out)

    def run() -> None:
        for _ in range(replays):
            graphs.run(kind, launches)

    if device.is_gpu:
        run()
    us = Figure.of(seconds(run, device) * 1e6 / (copies * replays) for _ in range(repeats))
    return TypeRate(kind, (rows, columns), raw.numel(), us)
