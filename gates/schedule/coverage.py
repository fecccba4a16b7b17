"""The cases that a schedule must reach, grouped under the clause that answers for them."""

from dataclasses import dataclass

from tapgate.gates.schedule import schedules
from tapgate.gates.schedule.run import SequenceRun, SlotResult
from tapgate.model.engine.config import EngineConfig
from tapgate.model.generate.speculative import DRAFTED, PLAIN

DEPTH_CHANGES = "depth_changes_between_passes"

NATURAL_KEEP = "plain pass after the draft's own multi-row keep"
AFTER_REJECTION = "drafted pass after a rejection"
PLAIN_AFTER_REJECTION = "plain pass after a rejection"
AFTER_PLAIN = "drafted pass after a plain pass"
SHALLOWER = "shallower pass after a deeper one"
DEEPER = "deeper pass after a shallower one"
STOP = "end of text"
STOP_INSIDE = "end of text inside accepted drafts"
LIMIT = "token limit"
LIMIT_INSIDE = "token limit inside accepted drafts"
EDGE = "pass that fills the context"
DRAFTED_EDGE = "drafted pass up to the context's last row"
SHORT = "first pass after a prompt of one or two tokens"
REUSED = "reused slot that was filled with NaN"
OPTIONAL = {NATURAL_KEEP}  # a file's draft may never be accepted


def _plain_after(rows: int) -> str:
    return f"plain pass after a keep of {rows}"


def _forced(rows: int) -> str:
    return f"scripted keep of {rows}"


def by_clause(config: EngineConfig) -> dict[str, list[str]]:
    """A clause whose list is empty cannot apply to this config."""
    drafts, keeps = config.depth > 0, range(1, config.depth + 2)
    rollbacks = [*map(_forced, keeps), AFTER_REJECTION, PLAIN_AFTER_REJECTION, AFTER_PLAIN]
    mixes = [schedules.ABSENT, schedules.WITHOUT_FIRST, schedules.MOVED] + [
        schedules.SHARED,
        schedules.TOGETHER,
    ] * drafts
    return {
        "plain_pass_follows_multirow_keep": [NATURAL_KEEP, *map(_plain_after, keeps[1:])] * drafts,
        "every_keep_count_rolls_back": rollbacks * drafts,
        DEPTH_CHANGES: [SHALLOWER, DEEPER] * (config.depth > 1),
        "end_of_text_ends_the_text": [STOP_INSIDE if drafts else STOP],
        "token_limit_ends_the_text": [LIMIT_INSIDE if drafts else LIMIT],
        "context_fills_to_its_edge": [EDGE] + [DRAFTED_EDGE] * drafts,
        "very_short_prompt_runs": [SHORT],
        "reused_slot_forgets_its_past": [REUSED],
        "slots_share_passes": mixes * (config.slots > 1),
    }


@dataclass(frozen=True)
class Expected:
    """What a slot must get from a pass, worked out from the plain run and that pass's proposals."""

    tokens: list[int]
    finish: str | None
    agreed: int  # rows that it would keep if nothing ended the text


def expected_of(run: SequenceRun, result: SlotResult, ctx: int) -> Expected:
    sequence = run.sequence
    ahead = sequence.baseline.tokens[result.done :]
    agreed = 1
    while agreed <= min(len(result.proposals), len(ahead)) and result.proposals[agreed - 1] == ahead[agreed - 1]:
        agreed += 1
    for taken, token in enumerate(ahead[:agreed], 1):
        total = result.done + taken
        ends = {
            "stop": token in sequence.stop,
            "limit": total == sequence.limit,
            "context": len(sequence.baseline.prompt) + total > ctx,
        }
        if finish := next((name for name, reached in ends.items() if reached), None):
            return Expected(ahead[:taken], finish, agreed)
    return Expected(ahead[:agreed], None, agreed)


def reached(run: SequenceRun, index: int, expected: Expected, ctx: int) -> set[str]:
    """The cases that result `index` of a run is an instance of."""
    result, before = run.results[index], run.results[max(index - 1, 0)]
    kind, kind_before = (each.action and each.action.kind for each in (result, before))
    prompt, cut = len(run.sequence.baseline.prompt), len(expected.tokens) < expected.agreed
    after_keep = kind is PLAIN and len(before.tokens) > 1
    after_rejection = len(before.tokens) <= len(before.proposals)
    found = {
        _plain_after(len(before.tokens)): after_keep,
        NATURAL_KEEP: after_keep and before.script is None,
        _forced(expected.agreed): result.script is not None and not cut,
        AFTER_REJECTION: kind is DRAFTED and after_rejection,
        PLAIN_AFTER_REJECTION: kind is PLAIN and after_rejection,
        AFTER_PLAIN: kind is DRAFTED and kind_before is PLAIN,
        SHALLOWER: 0 < len(result.proposals) < len(before.proposals),
        DEEPER: 0 < len(before.proposals) < len(result.proposals),
        STOP: expected.finish == "stop",
        STOP_INSIDE: expected.finish == "stop" and cut,
        LIMIT: expected.finish == "limit",
        LIMIT_INSIDE: expected.finish == "limit" and cut,
        EDGE: expected.finish == "context" and index > 0,
        DRAFTED_EDGE: result.refused or (kind is DRAFTED and prompt + result.done + len(result.proposals) == ctx),
        SHORT: prompt <= 2 and index == 1,
        REUSED: run.schedule.dirty and (index == 0 or not result.tokens),
    }
    return result.cases | {case for case, happened in found.items() if happened}
