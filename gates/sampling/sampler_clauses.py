"""The sampler without a model, on logits made to be hard for it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import optimize, stats

from tapgate.gates import pins
from tapgate.gates.sampling import reference
from tapgate.gates.sampling.reference import Draw
from tapgate.gates.verdict import Clause, Failure
from tapgate.model.device import Device
from tapgate.model.generate.sampler import Sampler
from tapgate.model.generate.sampling_params import GREEDY, MODEL_CARD, Sampling
from tapgate.model.memory.scratch_plan import BLOCK, sampler_buffers

FILTERS = (
    replace(GREEDY, repeat_penalty=1.3, frequency_penalty=0.2, repeat_last_n=-1),
    MODEL_CARD,
    Sampling(0.8, top_k=40, top_p=0.95, min_p=0.05, repeat_penalty=1.1, repeat_last_n=5),
    Sampling(1.7, top_k=64, frequency_penalty=-0.3),
    Sampling(1.0, top_k=2, top_p=0.0),
    Sampling(1.3, top_k=65),
    Sampling(0.6, top_k=300, top_p=0.8, presence_penalty=0.7, repeat_last_n=3),
    Sampling(1.0, top_p=0.9),
    Sampling(2.0, min_p=0.02),
    Sampling(1.0),
)
TESTED_LAWS = (MODEL_CARD, Sampling(1.5, top_p=0.98, min_p=0.01, repeat_penalty=1.4))
LAW_VOCAB, LAW_SEEDS, POWER = 96, 8, 0.99


def make_sampler(device: Device, vocab: int, ctx: int, slots: int, rows: int) -> Sampler:
    buffers = {
        buffer.name: torch.zeros(buffer.shape, dtype=getattr(torch, buffer.dtype), device=device.name)
        for buffer in sampler_buffers(vocab, ctx, slots, rows)
    }
    return Sampler(buffers, torch.zeros(slots, dtype=torch.int32, device=device.name))


def draw_rows(
    device: Device, logits: NDArray[np.float32], history: Sequence[int], committed: int, settings: Sequence[Sampling]
) -> list[Draw]:
    """One call with a row for each of `settings`, after a history of which only the start is committed."""
    count = len(settings)
    sampler = make_sampler(device, logits.shape[1], len(history), count, count)
    tables = sampler.tables
    for slot, sampling in enumerate(settings):
        sampler.configure(slot, sampling, history[:committed])
    tables.history[:, : len(history)] = torch.tensor(history, dtype=torch.int32, device=device.name)
    tables.lengths.fill_(committed)
    slots = torch.arange(count, dtype=torch.int32, device=device.name)
    positions = torch.full_like(slots, len(history) - 1)
    sampler.draw(torch.tensor(logits, device=device.name), slots, positions, bool(sampler.wide_slots))
    results = zip(
        settings, logits, tables.scores.cpu().numpy(), tables.kept.tolist(), tables.picked.tolist(), strict=True
    )
    return [Draw(sampling, history, *rest) for sampling, *rest in results]


def _hard_logits(vocab: int, rng: np.random.Generator) -> Iterator[tuple[str, NDArray[np.float64]]]:
    yield "spread", rng.normal(0, 3, vocab)
    yield "tied", np.round(rng.normal(-1, 1, vocab) * 2) / 2
    crowded = rng.normal(-30, 1, vocab)
    crowded[-100:] += 20  # the best tokens share the last block, which may be ragged, and all are negative
    yield "crowded", crowded


def filters_match_the_reference(device: Device, vocab: int, seed: int) -> Clause:
    """At the model's vocabulary, or one of several blocks if that is larger. The interpreter takes only the latter."""
    vocab = max(vocab if device.is_gpu else 0, 2 * BLOCK + 77)
    rng = np.random.default_rng(seed)
    failure, compared = None, 0
    for name, row in _hard_logits(vocab, rng):
        history = rng.choice(np.argsort(-row)[:12], 16).tolist()
        settings = [replace(sampling, seed=int(rng.integers(2**63))) for sampling in FILTERS]
        logits = np.tile(row.astype(np.float32), (len(settings), 1))
        for draw in draw_rows(device, logits, history, len(history) - 4, settings):
            failure = failure or reference.check(draw, f"{name} logits under {draw.sampling}")
            compared += 1
    detail = f"{compared} rows of {vocab:,} spread, tied and crowded logits under {len(FILTERS)} settings"
    return Clause.judged("filters_match_the_reference", compared, detail, failure)


def draws_follow_the_distribution(device: Device, seed: int) -> Clause:
    """Pearson's test on many seeds and positions. Unlike the other clauses, it assumes nothing about the noise."""
    draws = pins.SAMPLING_DRAWS * (8 if device.is_gpu else 1)
    level = pins.SAMPLING_FALSE_ALARM / len(TESTED_LAWS)
    logits = np.random.default_rng(0).permutation(np.linspace(4, -8, LAW_VOCAB, dtype=np.float32))
    history = np.argsort(-logits)[[0, 2, 2]].tolist()
    failure, detectable = None, 0.0
    for sampling in TESTED_LAWS:
        law = reference.distribution(reference.penalise(logits.astype(np.float64), history, sampling)[0], sampling)
        seen = np.bincount(_draw_many(device, logits, history, sampling, seed, draws), minlength=LAW_VOCAB)
        support = law > 0
        freedom = int(support.sum()) - 1
        statistic = float(((seen[support] - draws * law[support]) ** 2 / (draws * law[support])).sum())
        critical = float(stats.chi2.isf(level, freedom))
        detectable = max(detectable, _detectable(critical, freedom, draws))
        if strays := int(seen[~support].sum()):
            failure = failure or Failure(f"{strays} draws under {sampling} are of tokens that the filters remove")
        elif statistic > critical:
            message = f"draws under {sampling}: chi-square {statistic:.0f} on {freedom} degrees, limit {critical:.0f}"
            failure = failure or Failure(message, error=statistic, band=critical)
    detail = (
        f"{draws:,} draws under each of {len(TESTED_LAWS)} settings; false alarms {pins.SAMPLING_FALSE_ALARM:g}, "
        f"power {POWER:.0%} at a total variation of {detectable:.3f}"
    )
    return Clause.judged("draws_follow_the_distribution", draws, detail, failure)


def _draw_many(
    device: Device, logits: NDArray[np.float32], history: list[int], sampling: Sampling, seed: int, draws: int
) -> NDArray[np.int32]:
    """Neighbouring seeds by neighbouring positions. All lie in the committed past, so they share one penalty window."""
    positions = draws // LAW_SEEDS
    sampler = make_sampler(device, len(logits), len(history), LAW_SEEDS, draws)
    for slot in range(LAW_SEEDS):
        sampler.configure(slot, replace(sampling, seed=(seed * LAW_SEEDS + slot) % 2**63), history)
    sampler.tables.lengths.fill_(positions)
    row = torch.arange(draws, dtype=torch.int32, device=device.name)
    rows = torch.tensor(logits, device=device.name).expand(draws, -1)
    sampler.draw(rows, row // positions, row % positions, bool(sampler.wide_slots))
    return sampler.tables.picked.cpu().numpy()


def _detectable(critical: float, freedom: int, draws: int) -> float:
    """The total variation found with probability POWER: a distance d has a noncentrality of 4 d^2 draws or more."""
    noncentrality = optimize.brentq(lambda shift: stats.ncx2.sf(critical, freedom, shift) - POWER, 1, 10 * critical)
    return float(np.sqrt(noncentrality / draws) / 2)
