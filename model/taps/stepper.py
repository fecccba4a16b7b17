"""Running an engine a step at a time, with its taps."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor

from tapgate.model.engine.cuda_graphs import Graphs
from tapgate.model.engine.engine import UNTAPPED, Engine
from tapgate.model.spec import Spec
from tapgate.model.taps.points import Probe, tap_name

KernelPath = Literal["decode", "graph", "prefill"]
Taps = dict[str, Tensor]

INCOMING = ("state_predelta", "conv_states")  # a delta layer's state and conv window before a step
OUTGOING = ("new_state", "conv_state_last")  # and after it


class CopyingProbe(Probe):
    """Copies taps into buffers of its own. They are made on the first run, so a graph can fill them again."""

    records = True
    device = "cpu"  # where the buffers are; a graph's must be on the GPU

    def __init__(
        self, spec: Spec, layers: Collection[int] | None, names: Collection[str] | None, inputs: Mapping[int, Tensor]
    ) -> None:
        self.spec, self.layers, self.names, self.inputs = spec, layers, names, inputs
        self.taps: Taps = {}

    def wants(self, layer: int) -> bool:
        return self.layers is None or layer in self.layers

    def record(self, layer: int | None, nodes: Mapping[str, Tensor]) -> None:
        for node, values in nodes.items():
            name = tap_name(self.spec, layer, node)
            if self.names is None or name in self.names or name.rpartition("-")[0] in self.names:
                if name not in self.taps:
                    self.taps[name] = torch.empty(values.shape, dtype=values.dtype, device=self.device)
                self.taps[name].copy_(values)

    def replacement(self, layer: int) -> Tensor | None:
        return self.inputs.get(layer)


class Tapper:
    """Steps of one slot at a time. Each returns fresh tensors, and its taps are on the host.

    `layers` limits the taps to those blocks. A step's `names`, with or without their layer, limit them further. An
    untapped step launches exactly what `generate` does, and returns only the hidden rows and the logits.
    """

    def __init__(self, engine: Engine, layers: Collection[int] | None = None) -> None:
        self.engine, self.layers = engine, layers
        self._graphs = Graphs(engine.device)
        self._replayed: dict[Hashable, CopyingProbe] = {}
        self._prefilled = False

    def trunk(
        self,
        slot: int,
        tokens: Sequence[int],
        path: KernelPath = "decode",
        inputs: Mapping[int, Tensor] | None = None,
        tapped: bool = True,
        names: Collection[str] | None = None,
    ) -> Taps:
        """Run tokens after a slot's committed rows, without committing them. `inputs` replace layers' inputs."""
        e, self._prefilled = self.engine, path == "prefill"
        e.check_tokens(slot, tokens)
        e.rows.arrange([(slot, len(tokens))])
        e.rows.write(tokens)
        start = int(e.caches.lengths[slot])
        states = self._probe(names)
        if tapped:
            self._record_states(states, slot, start, INCOMING)
        consumed = list(e.caches.state_at(slot, start - 1).values())
        taps = self._run(
            ("trunk", len(tokens)), lambda probe: e.forward(prefill=self._prefilled, probe=probe),
            path, tapped, names, inputs, consumed,
        )  # fmt: skip
        if not tapped:
            return self._outputs("", len(tokens), self._prefilled)
        self._record_states(states, slot, start + len(tokens), OUTGOING)
        return taps | states.taps

    def draft(
        self,
        path: KernelPath = "decode",
        fill_kv: bool = False,
        hidden: Tensor | None = None,
        tapped: bool = True,
        names: Collection[str] | None = None,
    ) -> Taps:
        """The draft over the last trunk step's rows. `hidden` replaces the rows that it is fed."""
        e, fed = self.engine, self._fed(hidden, path)
        taps = self._run(
            ("draft", e.rows.count, fill_kv),
            lambda probe: e.draft_forward(fill_kv, prefill=path == "prefill", probe=probe, fed=fed),
            path, tapped, names,
        )  # fmt: skip
        return taps if tapped or fill_kv else self._outputs("draft.", e.rows.count, path == "prefill")

    def propose(
        self,
        slot: int,
        token: int,
        draft_step: int,
        path: KernelPath = "decode",
        hidden: Tensor | None = None,
        tapped: bool = True,
    ) -> Taps:
        """One step of a chain of drafts."""
        e, fed = self.engine, self._fed(hidden, path)
        e.check_tokens(slot, [token] * (draft_step + 1))
        e.chain.arrange([(slot, 1)])
        e.chain.write([token])
        consumed = [e.buffers["draft.hidden"][:1]]
        taps = self._run(
            ("propose", draft_step),
            lambda probe: e.propose(draft_step, probe=probe, fed=fed),
            path,
            tapped,
            consumed=consumed,
        )
        return taps if tapped else self._outputs("draft.", 1, False)

    def commit(self, keep: int) -> None:
        """Keep the first rows of the last trunk step."""
        count = self.engine.rows.count
        if not 1 <= keep <= count or (self._prefilled and keep < count):
            raise ValueError(
                f"cannot keep {keep} of {count} rows: a prefill step keeps all, and a decode step 1 or more"
            )
        self.engine.commit(torch.tensor([keep], dtype=torch.int32, device=self.engine.device.name))

    def states(self, slot: int, length: int) -> dict[int, tuple[Tensor, Tensor]]:
        """Each delta layer's state and conv window as a step at `length` reads them: zeros before position 0."""
        caches = self.engine.caches
        window = {at: caches.conv_at(slot, at) for at in range(length - self.engine.spec.conv_width + 1, length)}
        found = {}
        for layer, state in caches.state_at(slot, length - 1).items():
            rows = [row[layer] if at >= 0 else torch.zeros_like(row[layer]) for at, row in window.items()]
            found[layer] = state.transpose(1, 2) if length else torch.zeros_like(state), torch.stack(rows)
        return found

    def load_state(self, slot: int, layer: int, state: Tensor, conv: Tensor) -> None:
        """Replace a slot's committed recurrent state [heads, v, k] and conv window [conv width - 1, channels]."""
        caches = self.engine.caches
        length = int(caches.lengths[slot])
        committed = caches.state_at(slot, length - 1)[layer]
        committed.copy_(state.to(committed.device).reshape(committed.shape).transpose(1, 2))
        for back, row in enumerate(conv.reshape(-1, self.engine.spec.conv_channels).flip(0), start=1):
            caches.conv_at(slot, length - back)[layer].copy_(row)

    def load_kv(self, slot: int, layer: int, position: int, k: Tensor, v: Tensor) -> None:
        """Replace cache rows from `position` on."""
        for cache, rows in ((self.engine.caches.keys[layer], k), (self.engine.caches.values[layer], v)):
            by_head = rows.reshape(len(rows), cache.shape[1], -1).transpose(0, 1)
            cache[slot, :, position : position + len(rows)].copy_(by_head)

    def _probe(self, names: Collection[str] | None, inputs: Mapping[int, Tensor] | None = None) -> CopyingProbe:
        return CopyingProbe(self.engine.spec, self.layers, names, inputs or {})

    def _fed(self, hidden: Tensor | None, path: KernelPath) -> Tensor | None:
        if hidden is not None and path == "graph":
            raise ValueError("a graph's feed cannot be replaced")
        return None if hidden is None else hidden.to(self.engine.device.name, torch.float32).contiguous()

    def _outputs(self, prefix: str, count: int, prefill: bool) -> Taps:
        hidden, logits = self.engine.buffers[f"{prefix}hidden"], self.engine.buffers[f"{prefix}logits"]
        return {
            f"{prefix}h_nextn": hidden[:count].clone(),
            f"{prefix}result_output": logits[: 1 if prefill else count].clone(),
        }

    def _record_states(self, copies: CopyingProbe, slot: int, length: int, names: Sequence[str]) -> None:
        for layer, tensors in self.states(slot, length).items():
            if copies.wants(layer):
                copies.record(layer, dict(zip(names, tensors, strict=True)))

    def _run(
        self,
        shape: Hashable,
        launches: Callable[[Probe], object],
        path: KernelPath,
        tapped: bool,
        names: Collection[str] | None = None,
        inputs: Mapping[int, Tensor] | None = None,
        consumed: Sequence[Tensor] = (),
    ) -> Taps:
        """A graph step's results always come from a replay. `consumed` is what a run reads and may overwrite."""
        if inputs and (path == "graph" or not tapped):
            raise ValueError("only a tapped, eager step can have its inputs replaced")
        if path != "graph" or not self.engine.device.is_gpu:
            copies = self._probe(names, inputs)
            launches(copies if tapped else UNTAPPED)
            return copies.taps
        key = (shape, tapped, None if names is None else frozenset(names))
        copies = self._replayed.setdefault(key, self._probe(names))
        copies.device = self.engine.device.name
        probe = copies if tapped else UNTAPPED
        if key not in self._graphs:
            saved = [tensor.clone() for tensor in consumed]
            self._graphs.run(key, lambda: launches(probe))
            for tensor, before in zip(consumed, saved, strict=True):
                tensor.copy_(before)
        for buffer in copies.taps.values():
            buffer.fill_(torch.nan if buffer.is_floating_point() else -1)
        self._graphs.run(key, lambda: launches(probe))
        return {name: buffer.cpu() for name, buffer in copies.taps.items()}
