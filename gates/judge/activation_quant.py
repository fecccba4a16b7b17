"""Find out from its taps how an engine quantizes activations. With one checkpoint, that varies by GPU and by kernel."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch

from tapgate.gates.judge.judge import Judge
from tapgate.gates.judge.runs import Run
from tapgate.gates.oracle.taps import nodes_by_name
from tapgate.model.file import ModelFile
from tapgate.model.files.hf import activation_quant as quant
from tapgate.refsets.source import Info, TapSource
from tapgate.refsets.steps import Step

_LAYERS = 4  # enough for a layer of each kind, and so for each scheme of a mixed checkpoint


def with_activation_quant(model: ModelFile, run: Run, declared: str | None, device: str) -> tuple[ModelFile, list[str]]:
    """The model as this engine runs it, and a notice if the checkpoint leaves the engine a choice."""
    auto = declared in (None, "auto")
    words = quant.AS_THE_CHECKPOINT_ASKS if auto else quant.parse(str(declared))
    if not _in_effect(model, quant.AS_THE_CHECKPOINT_ASKS):
        return model, []
    words = _best_fit(model, run, device) if auto else _in_effect(model, words)
    notice = f"judged with --activation-quant {quant.describe(words)}" + (", which fits the taps best" if auto else "")
    return replace(model, activation_quant=words), [notice]


def _in_effect(model: ModelFile, words: quant.ActivationQuant) -> quant.ActivationQuant:
    return frozenset().union(*map(replace(model, activation_quant=words).activation_quant_of, model.tensors))


def _best_fit(model: ModelFile, run: Run, device: str) -> quant.ActivationQuant:
    """Change one word at a time, and keep the change if it lowers the errors. Bands play no part in the choice."""
    sample = replace(run, source=_first_taps(run.source, model), required=None)
    best = _in_effect(model, quant.AS_THE_CHECKPOINT_ASKS)
    least = _misfit(model, best, sample, device)
    for word in quant.WORDS:
        other = _in_effect(model, best ^ {word})
        if other != best and (misfit := _misfit(model, other, sample, device)) < least:
            best, least = other, misfit
    return best


def _misfit(model: ModelFile, words: quant.ActivationQuant, sample: Run, device: str) -> float:
    """In logarithms, so that a faulty tap, which is far off under every choice, does not decide."""
    scores = Judge(replace(model, activation_quant=words), device).scores(sample)
    errors = (score.error_squares for score in scores.values())
    return sum(math.log(error) for error in errors if 0 < error < math.inf)


@dataclass(frozen=True)
class _SomeTaps:
    """A source's steps, with only these taps of one step."""

    whole: TapSource
    step: int
    kept: Collection[str]

    @property
    def info(self) -> Info:
        return self.whole.info

    @property
    def steps(self) -> list[Step]:
        return list(self.whole.steps[: self.step + 1])

    def names(self, step: int) -> Collection[str]:
        return self.kept if step == self.step else ()

    def read(self, step: int, name: str) -> torch.Tensor:
        return self.whole.read(step, name)


def _first_taps(source: TapSource, model: ModelFile) -> TapSource:
    """The first step that taps a trunk layer, as far as its first few layers."""
    nodes = nodes_by_name(model.spec)
    for step in range(len(source.steps)):
        stages = {name: nodes[name][1] for name in source.names(step) if name in nodes}
        layers = {name: stage.layer for name, stage in stages.items() if stage.graph == "trunk" and stage.layer >= 0}
        if layers:
            end = min(layers.values()) + _LAYERS
            return _SomeTaps(source, step, [name for name, layer in layers.items() if layer < end])
    return source
