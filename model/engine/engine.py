"""A loaded model and its slots."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from tapgate.kernels.batch import commit, place
from tapgate.kernels.runtime.interpreter_patches import patch_interpreter
from tapgate.kernels.runtime.occupancy import resident_limit
from tapgate.model.device import Device
from tapgate.model.engine import forward, rope
from tapgate.model.engine.batch import BatchBuffers
from tapgate.model.engine.caches import Caches
from tapgate.model.engine.config import EngineConfig
from tapgate.model.engine.cuda_graphs import Graphs
from tapgate.model.engine.decode_pass import DecodePass
from tapgate.model.engine.forward import Pass
from tapgate.model.engine.layers import Draft, make_block, make_draft, make_ends
from tapgate.model.engine.loader import Loader
from tapgate.model.engine.prefill_pass import PrefillPass
from tapgate.model.engine.scratch import Scratch
from tapgate.model.engine.weight_groups import block_part, draft_part, outer_part
from tapgate.model.errors import BadInput
from tapgate.model.file import ModelFile
from tapgate.model.memory.arena import Arena
from tapgate.model.memory.plan import make_plan
from tapgate.model.taps.points import Probe
from tapgate.model.text.prompts import check_prompt

UNTAPPED = Probe()
SMALL_GPU_PROGRAMS = 24


class Engine:
    """Allocates its plan and nothing more.

    `forward`, `draft_forward`, `propose` and `commit` only launch kernels, so any sequence of them can be one CUDA
    graph. Their results are views of fixed buffers, which the next such call overwrites.
    """

    def __init__(self, model: ModelFile, config: EngineConfig, device: Device) -> None:
        patch_interpreter()
        self.model, self.spec, self.config, self.device = model, model.spec, config, device
        self.plan = plan = make_plan(model, config)
        self._arenas = [
            Arena([buffer for buffer in plan.loaded if not buffer.host], device.name),
            Arena([buffer for buffer in plan.loaded if buffer.host], "cpu", device.name if device.is_gpu else None),
        ]
        self.buffers = self._arenas[0].tensors | self._arenas[1].tensors
        loader = Loader(model, self.buffers, device, spare=sum(buffer.nbytes for buffer in plan.working))
        self.ends = make_ends(loader.part(outer_part(model)))
        parts = [loader.part(block_part(model, index)) for index in range(self.spec.layers + config.with_draft)]
        draft_tensors = loader.part(draft_part(model)) if config.with_draft else None
        cycles = self.buffers["rope.inv_freq_cycles"]
        cycles.copy_(torch.tensor(rope.inv_freq_cycles(self.spec), dtype=torch.float64))
        if device.is_gpu:
            torch.cuda.empty_cache()

        self._arenas.append(Arena(plan.working, device.name))
        self.buffers |= self._arenas[2].tensors
        self.caches = Caches(self.spec, self.buffers)
        self.blocks = [make_block(self.spec, index, part, self.caches, cycles) for index, part in enumerate(parts)]
        self.draft = make_draft(draft_tensors, self.blocks.pop()) if draft_tensors else None
        self.rows, self.chain = BatchBuffers(self.buffers, "rows"), BatchBuffers(self.buffers, "chain")
        self.graphs = Graphs(device)

    def as_on_a_small_gpu(self) -> AbstractContextManager[None]:
        """Within this, eager decode kernels get so few programs that each takes several blocks of any matrix."""
        return resident_limit(SMALL_GPU_PROGRAMS if self.device.is_gpu else 1)

    def close(self) -> None:
        """Give the memory back now. The engine cannot be used after."""
        if not self.__dict__:
            return
        device = self.device
        if device.is_gpu:
            torch.cuda.synchronize()
        self.__dict__.clear()
        device.release()

    def reset(self, slot: int) -> None:
        """Start a slot afresh. Nothing is cleared: what lies at or past its length is never read."""
        self.caches.lengths[slot : slot + 1].zero_()

    def check_tokens(self, slot: int, tokens: Sequence[int]) -> None:
        """Refuse tokens that cannot follow what a slot holds."""
        check_prompt(tokens, self.spec.vocab)
        if (end := int(self.caches.lengths[slot]) + len(tokens)) > self.config.ctx:
            raise BadInput(f"{end} tokens do not fit in a context of {self.config.ctx}")

    def prefill(self, slot: int, tokens: Sequence[int]) -> Tensor:
        """Run and commit tokens, a chunk at a time, in the trunk and the draft. Returns the last row's logits."""
        self.check_tokens(slot, tokens)
        for start in range(0, len(tokens), self.config.prefill_rows):
            chunk = tokens[start : start + self.config.prefill_rows]
            self.rows.arrange([(slot, len(chunk))])
            self.rows.write(chunk)
            logits = self.forward(prefill=True)
            if self.draft:
                self.draft_forward(prefill=True)
            self.commit(None)
        return logits

    def forward(self, *, prefill: bool = False, probe: Probe = UNTAPPED) -> Tensor:
        """The trunk over `rows`, which follow their slots' committed rows."""
        p = self._pass(self.rows, prefill, probe)
        place(p.batch, self.caches.lengths)
        return forward.run_trunk(p, self.ends, self.blocks, self.rows.tokens)

    def draft_forward(
        self, fill_kv: bool = True, *, prefill: bool = False, probe: Probe = UNTAPPED, fed: Tensor | None = None
    ) -> Tensor | None:
        """The draft over the rows of the last `forward`, before they are committed."""
        p = self._pass(self.rows, prefill, probe)
        fed = forward.trunk_feed(p) if fed is None else fed
        return forward.run_draft(p, self._loaded_draft(), self.rows.tokens, fed, fill_kv)

    def propose(self, draft_step: int, *, probe: Probe = UNTAPPED, fed: Tensor | None = None) -> Tensor:
        """One step of a chain of drafts, for the one row of each slot in `chain`."""
        p = self._pass(self.chain, False, probe)
        place(p.batch, self.caches.lengths, ahead=draft_step)
        if fed is None:
            fed = forward.chained_feed(p) if draft_step else forward.trunk_feed(p)
        logits = forward.run_draft(p, self._loaded_draft(), self.chain.tokens, fed, fill_kv=False)
        assert logits is not None
        return logits

    def commit(self, keep: Tensor | None) -> None:
        """Keep the first `keep[i]` rows of slot i in `rows`, at least one; or all of them."""
        commit(self.rows.batch, keep, self.buffers["hidden"], self.caches.lengths, self.caches.carry)

    def _loaded_draft(self) -> Draft:
        if self.draft is None:
            raise ValueError("this engine was built without the draft")
        return self.draft

    def _pass(self, rows: BatchBuffers, prefill: bool, probe: Probe) -> Pass:
        counts = [count for _, count in rows.layout]
        if prefill and (len(counts) != 1 or counts[0] > self.config.prefill_rows):
            raise ValueError(f"a prefill pass takes one slot and up to {self.config.prefill_rows} rows, not {counts}")
        if not prefill and max(counts) > self.config.depth + 1:
            raise ValueError(f"a decode pass takes up to {self.config.depth + 1} rows of a slot, not {max(counts)}")
        kind = PrefillPass if prefill else DecodePass
        return kind(self.spec, Scratch(self.spec, self.buffers, rows.count), rows.batch, probe)
