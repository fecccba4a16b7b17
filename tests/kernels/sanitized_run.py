"""A short prefill and drafted decode, for compute-sanitizer to watch. Arguments: a model, and perhaps `overrun`."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

from tapgate.model.device import select_device

device = select_device()

from tapgate.gates.mutants.kernel_edit import edit_kernel  # noqa: E402
from tapgate.model.engine import engine  # noqa: E402
from tapgate.model.engine.config import EngineConfig  # noqa: E402
from tapgate.model.file import open_model  # noqa: E402
from tapgate.model.generate.sampling_params import MODEL_CARD, Sampling  # noqa: E402
from tapgate.model.generate.speculative import DRAFTED, PLAIN, Decoder  # noqa: E402
from tapgate.model.memory.arena import Arena  # noqa: E402

PROMPT = 7


def apart(buffers, *where):
    """An allocation for each buffer, or an overrun would land unseen in the next. A ring's parts stay joined."""
    rings = {}
    for buffer in buffers:
        rings.setdefault(buffer.name.removesuffix(".saved"), []).append(buffer)
    arenas = [Arena(ring, *where) for ring in rings.values()]
    return SimpleNamespace(tensors={name: tensor for arena in arenas for name, tensor in arena.tensors.items()})


def main(path, fault=None):
    engine.Arena = apart
    overrun = edit_kernel("place_kernel", "tl.store(positions + row", "tl.store(positions + 64 + row")
    with overrun() if fault else nullcontext():
        decoder = Decoder(engine.Engine(open_model(path), EngineConfig(ctx=PROMPT + 4, slots=2, depth=3), device))
        decoder.engine.graphs.run = lambda key, launches: launches()
        decoder.start(1, range(130, 130 + PROMPT), MODEL_CARD)
        decoder.start(0, range(130, 133), Sampling(1.0, top_p=0.9))
        print("kept", [len(done.tokens) for done in decoder.step({1: DRAFTED, 0: PLAIN})])


main(*sys.argv[1:])
