"""What a schedule is made of. A sequence is one text and the actions that its slot makes, pass by pass."""

import random
from dataclasses import dataclass, field

from torch import Tensor

from tapgate.model.generate.sampling_params import Sampling
from tapgate.model.generate.speculative import DRAFTED, PLAIN, Kind


@dataclass(frozen=True)
class Action:
    """A slot's part in one pass. With `keep`, its proposals are scripted so that the trunk agrees with `keep - 1`."""

    kind: Kind
    keep: int | None = None
    depth: int | None = None  # of a drafted pass that is shallower than the engine allows


NATURAL, PLAIN_PASS = Action(DRAFTED), Action(PLAIN)


def keeping(rows: int, depth: int | None = None) -> Action:
    return Action(DRAFTED, rows, depth)


@dataclass(eq=False)
class Baseline:
    """A prompt's plain run, alone and with no limit or stop token, and the reference draft run over it."""

    prompt: list[int]
    sampling: Sampling
    tokens: list[int]
    logits: Tensor  # [token, vocab]: those from which each token was drawn
    draft_cache: Tensor | None = None  # [position, channel]
    draft_logits: Tensor | None = None  # [token, vocab]: the draft's output when it is fed each token


@dataclass(frozen=True, eq=False)
class ScriptedSequence:
    name: str
    baseline: Baseline
    actions: list[Action]
    limit: int | None = None
    stop: tuple[int, ...] = ()


ScheduleStep = dict[int, ScriptedSequence | Action]  # by slot: sequences that start, or the actions of one pass


@dataclass(frozen=True)
class Schedule:
    title: str
    steps: list[ScheduleStep]
    dirty: bool = False  # each slot is filled with NaN before a sequence starts in it; otherwise with zeros
    alone: bool = False


def alone(sequence: ScriptedSequence) -> Schedule:
    parts: list[ScriptedSequence | Action] = [sequence, *sequence.actions]
    return Schedule(f"{sequence.name}, alone", [{0: part} for part in parts], alone=True)


def interleave(
    title: str, sequences: list[ScriptedSequence], slots: int, rng: random.Random, absence: float
) -> Schedule:
    """Each sequence takes the next free slot, and sits out a pass with probability `absence`.

    A pass has one depth, so a sequence that is to draft at another sits it out too.
    """
    waiting = list(sequences)
    left: dict[int, list[Action]] = {slot: [] for slot in range(slots)}
    steps: list[ScheduleStep] = []
    while waiting or any(left.values()):
        for slot in rng.sample(range(slots), slots):
            if waiting and not left[slot]:
                steps.append({slot: waiting[0]})
                left[slot] = list(waiting.pop(0).actions)
        present = [slot for slot in rng.sample(range(slots), slots) if left[slot] and rng.random() >= absence]
        depths = {slot: left[slot][0].depth for slot in present if left[slot][0].kind is DRAFTED}
        present = [slot for slot in present if slot not in depths or depths[slot] == next(iter(depths.values()))]
        if present:
            steps.append({slot: left[slot].pop(0) for slot in present})
    return Schedule(title, steps, dirty=True)


SHARED = "drafted and plain slots in one pass"
TOGETHER = "several drafted slots in one pass"
ABSENT = "a slot sits out a pass, then goes on"
WITHOUT_FIRST = "a pass without slot 0, which then goes on"
MOVED = "a pass shape straight away reused by other slots"


@dataclass
class Mixing:
    """Names the cases that depend on who takes part in a pass."""

    previous: dict[int, Kind] = field(default_factory=dict)
    sat_out: set[int] = field(default_factory=set)
    started: set[int] = field(default_factory=set)

    def start(self, slot: int) -> None:
        self.started.add(slot)
        self.sat_out.discard(slot)
        self.previous = {}

    def cases(self, kinds: dict[int, Kind]) -> dict[int, set[str]]:
        mixed = len(set(kinds.values())) > 1
        same_shape = sorted(kind.value for kind in kinds.values()) == sorted(k.value for k in self.previous.values())
        found = {}
        for slot in kinds:
            returns = slot in self.sat_out
            reached = {
                SHARED: mixed,
                TOGETHER: list(kinds.values()).count(DRAFTED) > 1,
                ABSENT: returns,
                WITHOUT_FIRST: returns and slot == 0,
                MOVED: same_shape and kinds != self.previous,
            }
            found[slot] = {case for case, happened in reached.items() if happened}
        self.previous, self.sat_out = kinds, self.started - kinds.keys()
        return found


def mixing_cases(schedule: Schedule) -> set[str]:
    mixing = Mixing()
    found: set[str] = set()
    for step in schedule.steps:
        if kinds := {slot: action.kind for slot, action in step.items() if isinstance(action, Action)}:
            found.update(*mixing.cases(kinds).values())
        for slot in step.keys() - kinds.keys():
            mixing.start(slot)
    return found


def thorough_interleaving(title: str, sequences: list[ScriptedSequence], slots: int) -> Schedule:
    """Of many interleavings, the shortest that reaches the most ways of mixing slots. Nothing is run to find it."""
    candidates = (interleave(title, sequences, slots, random.Random(seed), 0.3) for seed in range(200))
    return min(candidates, key=lambda schedule: (-len(mixing_cases(schedule)), len(schedule.steps)))
