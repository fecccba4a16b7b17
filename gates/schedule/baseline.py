"""What every schedule is held to: the plain run, and the reference draft run over its tokens."""

import math

import torch
from torch import Tensor

from tapgate.gates.instrumented import InstrumentedDecoder, host_copy
from tapgate.gates.schedule.schedules import Baseline
from tapgate.model.generate.sampling_params import Sampling
from tapgate.model.generate.speculative import PLAIN
from tapgate.model.taps.stepper import Tapper


def plain_run(
    decoder: InstrumentedDecoder, prompt: list[int], sampling: Sampling, count: int, reference_draft: bool = False
) -> Baseline:
    """`count` tokens, or as many as the context holds, one plain pass at a time in a slot of zeros."""
    decoder.fill(0, 0.0)
    text = decoder.start(0, prompt, sampling)
    logits, hidden = [host_copy(decoder.opened.logits[0])], [host_copy(decoder.engine.caches.carry[:1])]
    while len(text.tokens) < count and not text.finish:
        decoder.step({0: PLAIN})
        logits.append(host_copy(decoder.verified.logits[0]))
        hidden.append(host_copy(decoder.engine.buffers["hidden"][:1]))
    baseline = Baseline(prompt, sampling, text.tokens, torch.stack(logits))
    if reference_draft:
        _reference_draft_run(decoder, baseline, hidden)
    return baseline


def _reference_draft_run(decoder: InstrumentedDecoder, baseline: Baseline, hidden: list[Tensor]) -> None:
    """Wipe the draft's rows after the prompt, and write them again one full draft step at a time.

    Each step is handed its token, its position and the trunk's hidden row here. So it shares no carry, commit,
    KV fill or CUDA graph with the decoder, and a fault of those cannot hide in both.
    """
    engine, first = decoder.engine, len(baseline.prompt)
    for cache in (engine.caches.keys, engine.caches.values):
        cache[engine.spec.layers][0, :, first:] = math.nan
    tapper, fed = Tapper(engine), baseline.tokens[:-1]
    logits = [torch.empty(0, engine.spec.vocab)]
    for index, token in enumerate(fed):
        engine.caches.lengths[0] = first + index
        logits.append(tapper.propose(0, token, 0, hidden=hidden[index], tapped=False)["draft.result_output"].cpu())
    baseline.draft_cache = decoder.draft_cache(0, first + len(fed))
    baseline.draft_logits = torch.cat(logits)
