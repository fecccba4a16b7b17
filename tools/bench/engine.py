"""Our own figures, through the decoder that `generate` runs."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from tapgate.model.device import Device
from tapgate.model.engine.config import DEFAULT_DEPTH
from tapgate.model.engine.engine import Engine
from tapgate.model.file import ModelFile
from tapgate.model.generate.auto_depth import AutoDepth
from tapgate.model.generate.sampling_params import GREEDY, MODEL_CARD, Sampling
from tapgate.model.generate.speculative import Decoder
from tapgate.model.memory.placement import Placement, describe
from tapgate.tools.bench.gpu import seconds
from tapgate.tools.bench.profile import profile
from tapgate.tools.bench.results import OURS, Decode, Figure, Load, Prefill, Results
from tapgate.tools.bench.traffic import step_bytes
from tapgate.tools.bench.workload import Workload

RESTART_UP_TO = 8192  # a longer prompt is run once for all depths, which then decode one after another
PROFILED_TOKENS = 16


@dataclass(frozen=True)
class Sample:
    """What some passes gave, over all slots."""

    seconds: float
    passes: int
    tokens: int
    drafted: int
    accepted: int
    hits: int = 0  # in the expert cache
    misses: int = 0


def clear_expert_cache(engine: Engine) -> None:
    """Cases decode the same texts, so each would otherwise find its experts left there by the one before."""
    if engine.caches.experts:
        engine.caches.experts.clear()


def decode_sample(decoder: Decoder, depth: int | AutoDepth, tokens: int) -> Sample:
    """Go on with the texts under way until the first has about `tokens` more."""
    texts, cache = list(decoder.generations.values()), decoder.engine.caches.experts

    def counts() -> list[int]:
        each = [(len(text.tokens), text.drafted, text.accepted) for text in texts]
        return [texts[0].passes, *map(sum, zip(*each, strict=True)), *(cache.counts[:2].tolist() if cache else ())]

    before, goal = counts(), len(texts[0].tokens) + tokens - 1  # one more pass is under way when the loop stops
    start = time.perf_counter()
    with closing(decoder.run(depth)) as passes:  # type: ignore[type-var]
        for _ in passes:
            if len(texts[0].tokens) >= goal:
                break
    elapsed = time.perf_counter() - start
    return Sample(elapsed, *(new - old for old, new in zip(before, counts(), strict=True)))


@dataclass
class EngineBench:
    """One loaded engine, and the cases that it runs."""

    decoder: Decoder
    work: Workload
    results: Results
    progress: Callable[[str], None]

    def warm_up(self, depth: int) -> None:
        self._start(min(self.work.lengths[-1], self.decoder.engine.config.prefill_rows))
        decode_sample(self.decoder, depth, 1)

    def one_slot(self, depths: Sequence[int]) -> None:
        """Prefill and greedy decode at each length, and at context 0 the drafted cases: sampled, and auto."""
        work = self.work
        for length in work.lengths:
            self.progress(f"{length:,} tokens of context, draft {'on' if depths[0] else 'off'}")
            if length:
                self._prefill(length)
            for depth in depths if length in work.contexts else ():
                if depth != depths[0] and 0 < length <= RESTART_UP_TO:
                    self._start(length)
                self._decode(length, depth)
        for depth in depths if depths[0] and 0 in work.contexts else ():
            self._decode(0, depth, sampled=True)
        if depths[0] and 0 in work.contexts and work.auto:
            if self.decoder.engine.device.is_gpu:
                self.decoder.warm_up(GREEDY, 1, AutoDepth(DEFAULT_DEPTH))
            self._decode(0, DEFAULT_DEPTH, auto=True)

    def many_slots(self) -> None:
        self.progress(f"{self.work.slots} slots")
        self._decode(0, 0, slots=self.work.slots)

    def profiles(self, depths: Sequence[int]) -> None:
        """One prefill, and a pass of each depth at the first and the last context."""
        work, engine = self.work, self.decoder.engine
        self.progress("profiling")

        def prefill(length: int) -> int:
            self._start(length)
            return 1

        def passes(depth: int) -> int:
            return decode_sample(self.decoder, depth, min(work.tokens, PROFILED_TOKENS)).passes

        def add(title: str, run: Callable[[], int]) -> None:
            if found := profile(title, engine, run):
                self.results.profiles.append(found)
            else:
                self.results.notices.append(f"no profile of {title!r}: torch.profiler saw no kernels")

        if work.prefill:
            add(f"Prefill of {work.prefill:,}, draft {'on' if depths[0] else 'off'}", partial(prefill, work.prefill))
        for context in sorted({*work.contexts[:1], *work.contexts[-1:]}):
            self._start(context)
            for depth in depths:
                add(f"Pass of depth {depth} at context {context:,}", partial(passes, depth))

    def _start(self, length: int, variant: int = 0, slots: int = 1, sampling: Sampling = GREEDY) -> None:
        self.decoder.generations.clear()
        for slot in range(slots):
            self.decoder.start(slot, self.work.prompt(length, variant * slots + slot), sampling)

    def _prefill(self, length: int) -> None:
        """From the prompt's ids to its first new token. The slot is left holding the prompt."""
        engine, prompt = self.decoder.engine, self.work.prompt(length)
        self.decoder.generations.clear()
        clear_expert_cache(engine)
        start = partial(self.decoder.start, 0, prompt)
        rate = Figure.of(length / seconds(start, engine.device) for _ in self.work.prefill_repeats(length))
        self.results.prefill.append(Prefill(OURS, length, engine.config.depth, rate))

    def _decode(self, context: int, depth: int, slots: int = 1, sampled: bool = False, auto: bool = False) -> None:
        """At context 0 each sample starts afresh on its own prompt. Elsewhere they follow the prompt in the slot."""
        work, engine = self.work, self.decoder.engine
        samples = []
        clear_expert_cache(engine)
        for repeat in range(work.repeats):
            if not context:
                self._start(0, repeat, slots, replace(MODEL_CARD, seed=repeat) if sampled else GREEDY)
            if not repeat and engine.device.is_gpu:
                decode_sample(self.decoder, depth, 1)  # captures the graph, and replays it once
            samples.append(decode_sample(self.decoder, AutoDepth(depth) if auto else depth, work.tokens))
        hits, misses = sum(each.hits for each in samples), sum(each.misses for each in samples)
        self.results.decode.append(
            Decode(
                OURS,
                context,
                depth,
                tokens_per_s=Figure.of(each.tokens / each.seconds for each in samples),
                pass_ms=Figure.of(1000 * each.seconds / each.passes for each in samples),
                drafted=sum(each.drafted for each in samples),
                accepted=sum(each.accepted for each in samples),
                slots=slots,
                sampled=sampled,
                step_bytes=step_bytes(engine.model, context) if (depth, slots) == (0, 1) else None,
                auto=auto,
                cache_hit_rate=hits / (hits + misses) if hits + misses else None,
            )
        )


@contextmanager
def loaded(
    model: ModelFile,
    placed: Placement,
    device: Device,
    work: Workload,
    results: Results,
    progress: Callable[[str], None],
) -> Iterator[tuple[EngineBench, Load]]:
    """An engine that is warm, with the time that this took. The interpreter has nothing to warm."""
    config, plan = placed.config, placed.plan
    progress(f"loading {describe(config)}" + (f"; {placed.notice}" if placed.notice else ""))
    device.release()
    engines: list[Engine] = []
    load = seconds(lambda: engines.append(Engine(model, config, device)), device)
    with closing(engines[0]) as engine:
        bench = EngineBench(Decoder(engine), work, results, progress)
        warm_up = seconds(partial(bench.warm_up, config.depth), device) if device.is_gpu else 0.0
        sizes = (plan.gpu_bytes, plan.host_bytes)
        try:
            yield bench, Load(describe(config), config.n_cpu_moe, config.prefill_rows, *sizes, load, warm_up)
        finally:
            del bench.decoder  # its views would keep the engine's memory
