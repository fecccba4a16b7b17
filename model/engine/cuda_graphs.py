"""CUDA graphs, one for each shape of pass."""

from collections.abc import Callable, Hashable

import torch

from tapgate.model.device import Device

MAX_GRAPHS = 64  # the least recently used is dropped


class Graphs:
    """`launches` must allocate nothing, and read all that varies from fixed buffers."""

    def __init__(self, device: Device) -> None:
        self._stream = torch.cuda.Stream(device.name) if device.is_gpu else None
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._graphs

    def run(self, key: Hashable, launches: Callable[[], object]) -> None:
        """Replay the graph for `key`. The first time, and always in the interpreter, `launches` runs eagerly."""
        graph = self._graphs.pop(key, None)
        if graph is not None:
            graph.replay()
        else:
            launches()
            if self._stream is None:
                return
            graph = self._capture(launches)
        self._graphs[key] = graph
        if len(self._graphs) > MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]

    def clear(self) -> None:
        self._graphs.clear()

    def _capture(self, launches: Callable[[], object]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(capture_error_mode="relaxed")
            try:
                launches()
            finally:
                graph.capture_end()
        torch.cuda.synchronize()
        return graph
