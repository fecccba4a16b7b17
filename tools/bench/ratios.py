"""What follows from the measurements. A ratio is None when one of its sides was not measured."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tapgate.tools.bench.results import LLAMA_BENCH, LLAMA_SERVER, OURS, Decode, Prefill, Results

DEEP = 32768
PROMPT = 4096


@dataclass(frozen=True)
class Target:
    """A ratio, and the goal for it on an H100 with the full-size fixture."""

    name: str
    value: float | None
    goal: float
    at_most: bool = False

    @property
    def met(self) -> bool | None:
        if self.value is None:
            return None
        return self.value <= self.goal if self.at_most else self.value >= self.goal


def speed_ratio(case: Decode | Prefill | None, base: Decode | Prefill | None) -> float | None:
    return case.tokens_per_s.median / base.tokens_per_s.median if case and base else None


def cost_ratio(case: Decode | None, base: Decode | None) -> float | None:
    """Time of a pass over another's. It does not depend on acceptance."""
    return case.pass_ms.median / base.pass_ms.median if case and base and case.pass_ms and base.pass_ms else None


def decode_ratios(results: Results, case: Decode) -> dict[str, float | None]:
    """A case against its engine's plain decode, its own shallowest run, the copy rate and llama.cpp."""
    plain = results.one(case.engine, context=case.context, depth=0)
    alike = results.decodes(case.engine, depth=case.depth, slots=case.slots, sampled=case.sampled, auto=case.auto)
    shallow = min(alike, key=lambda other: other.context)
    rate = case.step_bytes * case.tokens_per_s.median if case.step_bytes else None
    llama = None
    if (case.engine, case.slots, case.sampled, case.auto) == (OURS, 1, False, False):
        llama = results.one(LLAMA_SERVER if case.depth else LLAMA_BENCH, context=case.context, depth=case.depth)
    return {
        "acceptance": case.acceptance,
        "cache_hit_rate": case.cache_hit_rate,
        "gain": None if case is plain else speed_ratio(case, plain),
        "pass_in_plain_steps": None if case is plain else cost_ratio(case, plain),
        "of_shallow": None if case is shallow else speed_ratio(case, shallow),
        "gb_per_s": rate / 1e9 if rate else None,
        "of_copy_rate": rate / results.copy_bytes_per_s if rate and results.copy_bytes_per_s else None,
        "over_llama": speed_ratio(case, llama),
    }


def prefill_ratios(results: Results, case: Prefill) -> dict[str, float | None]:
    llama = results.best_prefill(LLAMA_SERVER, case.tokens, case.depth > 0)
    if not case.depth:
        llama = results.best_prefill(LLAMA_BENCH, case.tokens, False) or llama
    kept = speed_ratio(case, results.best_prefill(case.engine, case.tokens, False)) if case.depth else None
    return {
        "lost_to_draft": None if kept is None else 1 - kept,
        "over_llama": speed_ratio(case, llama) if case.engine == OURS else None,
    }


def targets(results: Results) -> list[Target]:
    plain, best = results.one(context=0, depth=0), results.best_drafted(OURS, 0)
    sampled = results.one(context=0, depth=best.depth, sampled=True) if best else None
    prefill = results.best_prefill(OURS, PROMPT, False)
    kept = speed_ratio(results.best_prefill(OURS, PROMPT, True), prefill)
    best_fixed = max(results.decodes(context=0), key=lambda case: case.tokens_per_s.median, default=None)
    best_name = f"drafted decode at depth {best.depth}" if best else "drafted decode"
    return [
        Target("plain decode over llama-bench", speed_ratio(plain, results.one(LLAMA_BENCH, context=0)), 3.0),
        Target(f"{best_name} over llama-server's best", speed_ratio(best, results.best_drafted(LLAMA_SERVER, 0)), 2.5),
        Target(f"{best_name} over plain", speed_ratio(best, plain), 1.85),
        Target("sampled over greedy, at equal acceptance", cost_ratio(best, sampled), 0.85),
        Target("plain decode at 32k over shallow", speed_ratio(results.one(context=DEEP, depth=0), plain), 0.85),
        Target(
            "prefill of 4,096 over llama-bench",
            speed_ratio(prefill, results.best_prefill(LLAMA_BENCH, PROMPT, False)),
            3.5,
        ),
        Target("share of prefill lost to the draft", None if kept is None else 1 - kept, 0.05, at_most=True),
        Target("four slots over one", speed_ratio(results.one(context=0, depth=0, slots=4), plain), 2.0),
        Target("--mtp auto over the best fixed depth", speed_ratio(results.one(auto=True), best_fixed), 0.97),
        *(_offload_targets(results) if any(load.n_cpu_moe for load in results.loads) else ()),
    ]


def _offload_targets(results: Results) -> list[Target]:
    """Our quickest case against llama.cpp's. Drafts count only if it ran one too. The goals are for 12 GiB."""

    def best_over_best(cases: Sequence[Decode | Prefill]) -> float | None:
        ours = [case.tokens_per_s.median for case in cases if case.engine == OURS]
        theirs = [case.tokens_per_s.median for case in cases if case.engine != OURS]
        return max(ours) / max(theirs) if ours and theirs else None

    decode = [case for case in results.decode if (case.context, case.slots, case.sampled) == (0, 1, False)]
    if not any(case.depth for case in decode if case.engine != OURS):
        decode = [case for case in decode if not case.depth]
    prefill = [case for case in results.prefill if case.tokens == PROMPT]
    return [
        Target("offloaded decode over llama.cpp's best", best_over_best(decode), 2.5),
        Target("offloaded prefill of 4,096 over llama.cpp's best", best_over_best(prefill), 5.0),
    ]


def document(results: Results) -> dict[str, Any]:
    """The measurements with their ratios, for JSON."""
    return asdict(results) | {
        "decode": [asdict(case) | decode_ratios(results, case) for case in results.decode],
        "prefill": [asdict(case) | prefill_ratios(results, case) for case in results.prefill],
        "targets": [asdict(target) | {"met": target.met} for target in targets(results)],
    }
