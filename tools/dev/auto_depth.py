"""Time `--mtp auto` beside each fixed depth, with proposals that are scripted to be right at a given rate."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from statistics import harmonic_mean
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

from tapgate.model.device import select_device
from tapgate.model.engine.config import DEFAULT_DEPTH, EngineConfig, choose_depth
from tapgate.model.file import ModelFile
from tapgate.model.generate.auto_depth import AutoDepth
from tapgate.model.memory.placement import MemoryBudget, place
from tapgate.tools.bench.workload import SHALLOW_PROMPT
from tapgate.tools.cli import options
from tapgate.tools.cli.errors import NamedErrors

if TYPE_CHECKING:  # this imports Triton, which has to wait until the device is chosen
    from tapgate.model.generate.speculative import Decoder

RATES = (0.1, 0.3, 0.5, 0.7, 0.9)
FAR_BEHIND = 0.8  # a fixed depth that falls under this share of the best one's speed is sampled no further


def tokens_per_second(decoder: "Decoder", text: Sequence[int], right: float, depth: int | None, seed: int) -> float:
    """Decode the end of a greedy `text` again. A depth of None is auto, which starts knowing nothing."""
    from tapgate.tools.bench.engine import clear_expert_cache, decode_sample

    draws, vocab = random.Random(seed), decoder.engine.spec.vocab
    clear_expert_cache(decoder.engine)
    decoder.start(0, text[:SHALLOW_PROMPT])
    decoder.script(0, 0, [token if draws.random() < right else (token + 1) % vocab for token in text])
    tokens = len(text) - SHALLOW_PROMPT - 2 * (DEFAULT_DEPTH + 1)  # the last passes may overrun
    sample = decode_sample(decoder, AutoDepth(DEFAULT_DEPTH) if depth is None else depth, tokens)
    return sample.tokens / sample.seconds


def mean_rates(sample: Callable[[int | None, int], float], repeats: int) -> list[float]:
    """Of each fixed depth, and then of auto. They take turns, so that any drift in the machine meets them all."""
    depths = range(DEFAULT_DEPTH + 1)
    rates = {depth: [sample(depth, 0)] for depth in (*depths, None)}
    for seed in range(1, repeats):
        means = [harmonic_mean(rates[depth]) for depth in depths]
        for depth in (*(depth for depth in depths if means[depth] >= FAR_BEHIND * max(means)), None):
            rates[depth].append(sample(depth, seed))
    return [harmonic_mean(each) for each in rates.values()]


@click.command(cls=NamedErrors, help=__doc__)
@options.model_options
@options.device_option
@options.placement_options
@click.option("-n", "tokens", default=256, show_default=True, type=click.IntRange(2), help="Tokens in a sample.")
@click.option("-r", "repeats", default=5, show_default=True, type=click.IntRange(1), help="Samples of each case.")
@click.option("--right", "rates", multiple=True, default=RATES, type=click.FloatRange(0, 1), help="A rate to try.")
def main(model: ModelFile, device: str, tokens: int, repeats: int, rates: Sequence[float], **memory: Any) -> None:
    chosen = select_device(device)
    from tapgate.model.engine.engine import Engine
    from tapgate.model.generate.sampling_params import GREEDY
    from tapgate.model.generate.speculative import Decoder

    length = tokens + 2 * (DEFAULT_DEPTH + 1)
    config = EngineConfig(ctx=SHALLOW_PROMPT + length + DEFAULT_DEPTH, depth=choose_depth(model, DEFAULT_DEPTH)[0])
    budget = MemoryBudget.of(SimpleNamespace(**memory))
    decoder = Decoder(Engine(model, place(model, config, budget, chosen).config, chosen))
    if chosen.is_gpu:
        decoder.warm_up(GREEDY, 1, AutoDepth(DEFAULT_DEPTH))
    greedy = decoder.start(0, random.Random(0).choices(range(model.spec.vocab), k=SHALLOW_PROMPT), limit=length)
    list(decoder.run(0))
    text = [*greedy.prompt, *greedy.tokens]
    click.echo(f"Tokens/s on {chosen.description}: the rate, depths 0 to {DEFAULT_DEPTH}, auto, and auto over the best")
    for right in rates:
        *fixed, auto = mean_rates(partial(tokens_per_second, decoder, text, right), repeats)
        click.echo(f"{right:4.0%}{''.join(f'{rate:9.1f}' for rate in (*fixed, auto))}{auto / max(fixed):8.1%}")


if __name__ == "__main__":
    main()
