"""What every schedule is held to: the plain run, and the draft walked straight over its tokens."""

import torch

from tapgate.gates.schedule.tracks import Truth
from tapgate.gates.schedule.watched import Watched, host_copy
from tapgate.model.decoder import PLAIN
from tapgate.model.recording import Tapper
from tapgate.model.sampling.settings import Sampling


def plain_run(decoder: Watched, prompt: list[int], sampling: Sampling, count: int) -> Truth:
    """`count` tokens, or as many as the context holds, one plain pass at a time in a slot of zeros."""
    decoder.fill(0, 0.0)
    text = decoder.start(0, prompt, sampling)
    logits = [host_copy(decoder.opened.logits[0])]
    while len(text.tokens) < count and not text.finish:
        decoder.step({0: PLAIN})
        logits.append(host_copy(decoder.verified.logits[0]))
    return Truth(prompt, sampling, text.tokens, torch.stack(logits))


def walk_straight(decoder: Watched, truth: Truth) -> None:
    """Add the draft's cache and logits to `truth`, with no decoder, no proposal, no rejected row and no graph.

    The draft is handed the trunk's hidden rows here, so the engine's own carry from pass to pass is checked too.
    """
    engine = decoder.engine
    width, fed = engine.setup.depth + 1, truth.tokens[:-1]
    decoder.fill(0, 0.0)
    engine.reset(0)
    engine.prefill(0, truth.prompt)
    tapper = Tapper(engine)
    last = engine.caches.carry[:1].clone()
    logits = [torch.empty(0, engine.spec.vocab)]
    for first in range(0, len(fed), width):
        rows = fed[first : first + width]
        hidden = torch.cat([last, tapper.trunk(0, rows, tapped=False)["h_nextn"]])
        logits.append(host_copy(tapper.walk(hidden=hidden[:-1], tapped=False)["draft.result_output"]))
        tapper.commit(len(rows))
        last = hidden[-1:]
    truth.draft_cache = decoder.draft_cache(0, len(truth.prompt) + len(fed))
    truth.draft_logits = torch.cat(logits)
