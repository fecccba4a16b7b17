"""Loading an engine and decoding with it, under measurement."""

import random
from collections import Counter
from contextlib import closing
from dataclasses import dataclass

from tapgate.gates.placement.census import census
from tapgate.gates.placement.peak import Peak, peak_within
from tapgate.gates.request import Request
from tapgate.model.engine.engine import Engine
from tapgate.model.generate.speculative import DRAFTED, PLAIN, Decoder
from tapgate.model.memory.placement import Placement, card_need, describe

GPU_PASSES = (DRAFTED, DRAFTED, PLAIN, PLAIN)  # each kind is captured, and then replayed


@dataclass(frozen=True)
class Run:
    """One engine's life, from before its load to after its last pass."""

    placed: Placement
    blocks: int
    peak: Peak
    held: Counter[tuple[str, bool]]  # see `census`
    outputs: list[bytes]  # slot 0's logits after each pass, of the trunk and of the draft

    @property
    def title(self) -> str:
        return f"{describe(self.placed.setup)} --n-cpu-moe {self.placed.setup.n_cpu_moe}"


def measured_run(request: Request, placed: Placement) -> Run:
    """On a GPU the process is held to what the plan says that it needs, which is at most the room."""
    request.progress(f"placement: running {describe(placed.setup)} --n-cpu-moe {placed.setup.n_cpu_moe}")
    with (
        peak_within(card_need(placed.plan), request.device) as peak,
        closing(Engine(request.model, placed.setup, request.device)) as engine,
    ):
        outputs = _exercise(engine, request.seed)
        held = census(engine)
    return Run(placed, request.model.spec.layers + placed.setup.with_draft, peak, held, outputs)


def _exercise(engine: Engine, seed: int) -> list[bytes]:
    """A prompt and then passes, as far as the context allows. The interpreter gets one chunk and one pass."""
    setup, decoder, on_gpu = engine.setup, Decoder(engine), engine.device.is_gpu
    passes = GPU_PASSES if on_gpu else (DRAFTED,)
    length = max(1, min(setup.chunk + on_gpu, setup.ctx - len(passes) * (setup.depth + 1)))
    prompt = random.Random(seed).choices(range(engine.spec.vocab), k=length)
    for slot in reversed(range(setup.slots)):
        text = decoder.start(slot, prompt)
    outputs = [_first_row(engine, "logits")]
    for wanted in passes:
        if text.finish:
            break
        kind = wanted if decoder.can_draft(0, setup.depth) else PLAIN
        decoder.step(dict.fromkeys(range(setup.slots), kind))  # the slots hold one text, so they keep in step
        outputs += [_first_row(engine, name) for name in ["logits", *["draft.logits"] * (kind is DRAFTED)]]
    return outputs


def _first_row(engine: Engine, name: str) -> bytes:
    return engine.buffers[name][0].cpu().numpy().tobytes()
