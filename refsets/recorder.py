"""Recording a torch engine's taps."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tapgate.refsets.errors import TapSetError
from tapgate.refsets.source import DeclaredPrecision, Info, MemoryTaps, OpPrecisions, Producer, op_precisions
from tapgate.refsets.steps import Cursor, Graph, Step
from tapgate.refsets.store.installer import installing
from tapgate.refsets.store.writer import SetWriter

if TYPE_CHECKING:
    import torch
    from torch.utils.hooks import RemovableHandle


class Recorder(MemoryTaps):
    """Collects taps in host memory, step by step. Pass it to the pytest assertion, or `save` it for `tapgate compare`.

        recorder = Recorder(precision="bf16")
        recorder.hook(model.layers[0].input_layernorm, "attn_norm-0")
        with recorder.step(tokens):
            recorder.tap("result_output", model(tokens))
        recorder.save("taps")

    `precision`, `state` and `kv` declare what activations, the recurrent state and the KV cache are rounded to.
    `accumulation` is the type of the sums in matmuls, and `ops` gives single ops their own: `{"ffn_moe_*": "f16"}`.
    `conventions` says which reference the engine follows where they disagree: `["draft-norm=joint"]`.
    """

    def __init__(
        self,
        precision: str | None = None,
        state: str | None = None,
        kv: str | None = None,
        pairing: str | None = None,
        name: str = "unknown",
        accumulation: str | None = None,
        ops: OpPrecisions | None = None,
        conventions: Sequence[str] = (),
    ) -> None:
        declared = DeclaredPrecision(precision, state, kv, accumulation, op_precisions(ops))
        super().__init__(
            Info(producer=Producer(name), precision=declared, pairing=pairing, conventions=tuple(conventions))
        )
        self._cursor, self._followed = Cursor(), 0  # the cursor has taken this many steps
        self._open: dict[str, torch.Tensor] | None = None

    @contextmanager
    def step(
        self,
        tokens: Sequence[int] | torch.Tensor,
        graph: Graph = "trunk",
        slot: int = 0,
        start: int | None = None,
        keep: int | None = None,
        chained: bool = False,
        precision: str | None = None,
        prefix_from: int | None = None,
    ) -> Iterator[None]:
        """Record one pass over one sequence. A pass that raises is not recorded.

        By default it starts after the rows that were kept, and keeps all of its own. `start=0` starts the slot afresh.
        A draft's first proposal has `keep=0`, and the later ones `chained=True`. After a hit in a prefix cache,
        `prefix_from` is the slot that computed the rows below `start`.
        """
        import torch

        if self._open is not None:
            raise TapSetError("a step is already being recorded: steps do not nest")
        given = torch.as_tensor(tokens)
        if sum(size > 1 for size in given.shape) > 1:
            raise TapSetError(f"tokens have the shape {list(given.shape)}: record each sequence as a step of its own")
        ids, cursor = tuple(given.flatten().tolist()), self._follow()
        start = cursor.next_start(graph, slot, chained) if start is None else start
        keep = (0 if chained else len(ids)) if keep is None else int(keep)
        positions = tuple(range(start, start + len(ids)))
        step = Step(graph, slot, ids, positions, keep, chained, precision, prefix_from=prefix_from)
        try:
            cursor.check(step)
        except TapSetError as error:
            raise TapSetError(f"step {len(self.steps)}: {error}") from None
        taps: dict[str, torch.Tensor] = {}
        self._open = taps
        try:
            yield
        finally:
            self._open = None
        self.add(step, taps)

    def tap(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Copy a tensor or array as the open step's tap `name`, and return it. Outside a step this does nothing."""
        import torch

        if self._open is not None:
            if name in self._open:
                raise TapSetError(f"step {len(self.steps)} has two taps named {name}")
            self._open[name] = torch.as_tensor(tensor).detach().to("cpu", copy=True).contiguous()
        return tensor

    def hook(self, module: torch.nn.Module, name: str) -> RemovableHandle:
        """Tap what a module returns, or the first of several results, whenever it runs inside a step."""

        def record(_module: Any, _inputs: Any, output: Any) -> None:
            self.tap(name, output[0] if isinstance(output, tuple | list) else output)

        return module.register_forward_hook(record)

    def keep(self, rows: int, slot: int = 0) -> None:
        """Say afterwards how many rows were kept of the slot's last trunk step, and of the draft forward over it."""
        if self._open is not None:
            raise TapSetError("keep() applies to a finished step: call it after the `with` block")
        backwards = range(len(self.steps) - 1, -1, -1)
        last = next((i for i in backwards if (self.steps[i].graph, self.steps[i].slot) == ("trunk", slot)), None)
        if last is None:
            raise TapSetError(f"slot {slot} has had no trunk step")
        cursor, verified = self._follow(), self.steps[last]
        for index, step in enumerate(self.steps[last:], last):
            if step.slot == slot:
                if step.positions == verified.positions and not step.chained:
                    self.steps[index] = replace(step, keep=int(rows))
                cursor.take(self.steps[index])

    def save(self, folder: str | os.PathLike[str], replace: bool = True) -> None:
        """Write a tap set. It takes the place of an earlier set, and of nothing else."""
        if not any(self.taps):
            raise TapSetError("nothing was recorded: call tap() inside `with recorder.step(tokens):`")
        with installing(folder, replace) as staging:
            writer = SetWriter(staging)
            for step, taps in zip(self.steps, self.taps, strict=True):
                writer.begin(step)
                for name, tap in taps.items():
                    writer.put(name, tap)
            writer.finish(self.info)

    def _follow(self) -> Cursor:
        """The cursor after every step so far, those given to `add` included."""
        if self._followed > len(self.steps):  # the caller has cleared the steps
            self._cursor, self._followed = Cursor(), 0
        for step in self.steps[self._followed :]:
            self._cursor.advance(step)
            self._followed += 1
        return self._cursor
