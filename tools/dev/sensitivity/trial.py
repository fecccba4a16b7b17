"""An emulated engine with one fault, and what the judge makes of its taps."""

import bisect
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import click

from tapgate.gates.judge import Judge, Judgement, Run
from tapgate.gates.judge.diagnose.signatures import FAULTS
from tapgate.gates.judge.diagnose.signatures.fault import then, with_nodes
from tapgate.gates.oracle.arithmetic.rounded import Casts, Rounding
from tapgate.gates.oracle.error.precision import Precision
from tapgate.gates.oracle.forward import Oracle, Variant
from tapgate.gates.oracle.graph.nodes import Stage
from tapgate.gates.oracle.taps import nodes_by_name, stages
from tapgate.model.file import ModelFile, open_model
from tapgate.refsets.source import Info, MemoryTaps
from tapgate.refsets.steps import Graph, Step
from tapgate.tools.dev.false_alarms.cases import LEVELS, source_tokens

LADDER = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
TAPS = ("all taps", "module taps", "layer outputs")
PRECISIONS = {"bf16": Precision("bf16", kv="bf16"), "ggml": Precision("ggml")}


@dataclass(frozen=True)
class Trial:
    """A model, and the precision and prompt of the engine that runs it. It can be sent to another process."""

    path: Path
    precision: Precision
    rows: int

    @property
    def model(self) -> ModelFile:
        return _opened(self.path)[0]

    def record(self, steps: Sequence[Step], graph: Sequence[Stage] | None, keep: set[str] | None = None) -> MemoryTaps:
        return _opened(self.path)[1].run(steps, keep, variant=Variant(Rounding(self.precision, casts=Casts()), graph))

    def judge(self, taps: MemoryTaps, level: str, layers: tuple[int, ...] | None = None) -> Judgement:
        names, seen = LEVELS[level](self.model.spec, random.Random()), MemoryTaps(Info(layers=layers))
        for step, own in zip(taps.steps, taps.taps, strict=True):
            seen.add(step, {name: tap for name, tap in own.items() if name in names})
        return _opened(self.path)[2].judge(Run(seen, self.precision))[0]

    def step(self, graph: Graph, start: int, rows: int, keep: int | None = None, chained: bool = False) -> Step:
        tokens = tuple(source_tokens(self.model)[3000 + start : 3000 + start + rows])
        return Step(graph, 0, tokens, tuple(range(start, start + rows)), rows if keep is None else keep, chained)


@cache
def _opened(path: Path) -> tuple[ModelFile, Oracle, Judge]:
    model = open_model(path)
    return model, Oracle(model), Judge(model)


def smallest_gains(trial: Trial, name: str) -> list[tuple[float, float]]:
    """For each level of taps: the gain error in this node that a clean run claims to rule out, and the one caught."""
    node, stage = nodes_by_name(trial.model.spec)[name]
    steps, keep = [trial.step("trunk", 0, trial.rows)], {*stage.inputs, *(own.name for own in stage.nodes)}

    @cache
    def recorded(error: float) -> MemoryTaps:
        scaled = then(lambda x: x * (1 + error))(node, stage, trial.model) or node
        return trial.record(steps, with_nodes(stages(trial.model.spec), {name: scaled}), keep)

    def measured(level: str) -> tuple[float, float]:
        def is_caught(error: float) -> bool:
            return all(trial.judge(recorded(sign * error), level, (stage.layer,)).failure for sign in (1, -1))

        clean = trial.judge(recorded(0), level, (stage.layer,))
        if clean.failure:
            raise click.ClickException(f"the right engine fails: {clean.failure.message}")
        claimed = clean.gains_shown.get(name, math.inf)
        return claimed, _lowest_rung(is_caught, claimed)

    return [measured(level) for level in TAPS]


def _lowest_rung(is_caught: Callable[[float], bool], guess: float) -> float:
    rung = min(bisect.bisect_left(LADDER, guess), len(LADDER) - 1)
    if not is_caught(LADDER[rung]):
        return next(filter(is_caught, LADDER[rung + 1 :]), math.inf)
    while rung and is_caught(LADDER[rung - 1]):
        rung -= 1
    return LADDER[rung]


def speculation(trial: Trial) -> list[Step]:
    """A prompt in two chunks, a chain of drafts, a rejection, a plain pass, and a second use of the slot."""
    half, rows, step = trial.rows // 2, trial.rows, trial.step
    prompt = [step(graph, start, half) for start in (0, rows - half) for graph in ("trunk", "draft")]
    drafts = [step("draft", rows, 1, keep=0), step("draft", rows + 1, 1, keep=0, chained=True)]
    return [*prompt, *drafts, step("trunk", rows, 3, keep=2), step("trunk", rows + 2, 1), step("trunk", 0, 4)]


def known_fault_verdicts(trial: Trial, index: int) -> list[str]:
    """For each level of taps: whether a run with this form of a known fault fails, and names it."""
    fault = FAULTS[index]
    taps = trial.record(speculation(trial), fault.inject(trial.model)[0])
    findings = (trial.judge(taps, level).findings for level in TAPS)
    return ["named" if any(fault.title in f.matches for f in own) else "caught" if own else "-" for own in findings]
