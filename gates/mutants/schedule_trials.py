"""The shortest schedules that show each kind of fault. They are played and judged by the schedule gate's own code."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps

from tapgate.gates.instrumented import corpus, load
from tapgate.gates.mutants.mutant import Trial
from tapgate.gates.request import Request
from tapgate.gates.schedule.clauses import ALONE, CACHE, PROPOSALS
from tapgate.gates.schedule.gate import hold
from tapgate.gates.schedule.generate import NO_REPEATS, Composer
from tapgate.gates.schedule.schedules import STEP, Schedule, keeping, solo
from tapgate.gates.verdict import Clause
from tapgate.model.engine.config import EngineConfig
from tapgate.model.generate.sampling_params import GREEDY

CTX = 16
Compose = Callable[[Composer], list[Schedule]]


def _trial(*names: str, depth: int = 1, walk: bool = False) -> Callable[[Compose], Trial]:
    """A trial gives only the named clauses. Its schedules must reach every case that those require."""

    def decorate(compose: Compose) -> Trial:
        @wraps(compose)
        def trial(request: Request) -> Sequence[Clause]:
            with load(request, EngineConfig(ctx=CTX, slots=2, depth=depth)) as decoder:
                judge, _ = hold(decoder, compose(Composer(decoder, corpus(request.model, CTX), walk=walk)))
            return [clause for clause in judge.clauses() if clause.name in names]

        return trial

    return decorate


@_trial(CACHE, PROPOSALS, walk=True)
def draft_rows(c: Composer) -> list[Schedule]:
    return [solo(c.track("draft rows", c.corpus[:4], GREEDY, [keeping(1), keeping(2), STEP]))]


@_trial("every_keep_count_rolls_back")
def rejection(c: Composer) -> list[Schedule]:
    return [solo(c.track("rejection", c.corpus[:4], GREEDY, [STEP, keeping(1), keeping(2)]))]


@_trial("plain_pass_follows_multirow_keep")
def plain_after_keep(c: Composer) -> list[Schedule]:
    return [solo(c.track("plain pass", c.corpus[:4], GREEDY, [keeping(2), STEP]))]


@_trial("reused_slot_forgets_its_past", "very_short_prompt_runs")
def reuse(c: Composer) -> list[Schedule]:
    return [replace(solo(c.track("reuse", c.corpus[:2], GREEDY, [STEP])), dirty=True)]


@_trial("end_of_text_ends_the_text")
def stop(c: Composer) -> list[Schedule]:
    return [solo(c.track("end of text", c.corpus[:4], NO_REPEATS, [], "stop"))]


@_trial("token_limit_ends_the_text")
def limit(c: Composer) -> list[Schedule]:
    return [solo(c.track("token limit", c.corpus[:4], GREEDY, [], "limit"))]


@_trial("context_fills_to_its_edge")
def edge(c: Composer) -> list[Schedule]:
    return [solo(c.track("context's edge", c.corpus[: CTX - 2], GREEDY, [keeping(1), STEP]))]


@_trial("slots_share_passes")
def absence(c: Composer) -> list[Schedule]:
    reject = keeping(1)
    first, second = (c.track("absence", c.corpus[i : i + 4], GREEDY, [STEP] * 3) for i in (0, 4))
    return [
        Schedule(
            "absence", [{0: first}, {1: second}, {0: STEP}, {1: STEP}, {0: reject, 1: STEP}, {0: reject, 1: reject}]
        )
    ]


@_trial(ALONE, depth=2)
def together(c: Composer) -> list[Schedule]:
    first, second = (c.track("together", c.corpus[i : i + 4], GREEDY, [keeping(1)]) for i in (0, 4))
    mixed = Schedule("together", [{0: first}, {1: second}, {0: keeping(1), 1: keeping(1)}])
    return [solo(first), mixed]
