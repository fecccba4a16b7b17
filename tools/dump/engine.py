"""What the dumper needs of an engine."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from tapgate.model.device import gpu_index
from tapgate.model.file import ModelFile
from tapgate.model.spec import Spec
from tapgate.refsets.source import DeclaredPrecision, Producer
from tapgate.refsets.steps import Step

Offer = Callable[[str, Callable[[], np.ndarray]], None]  # takes a tap's name, and calls the function if it wants it
Progress = Callable[[str], None]

ALL_LOGITS = 16  # a step of more rows keeps only its last row's logits


def logit_rows(step: Step) -> int:
    return step.rows if step.rows <= ALL_LOGITS else 1


def cuda_index(device: str) -> int | None:
    """The GPU that `--device` asks for, or None for `auto` and `cpu`."""
    return None if device == "auto" else gpu_index(device)


class Session(Protocol):
    """An engine with a model loaded."""

    producer: Producer
    precision: DeclaredPrecision

    def take(self, step: Step, fed: np.ndarray | None, offer: Offer) -> np.ndarray | None:
        """Run a step, offer each of its taps, and then drop the rows that it does not keep.

        A draft step is `fed` hidden rows. If the session drafts, returns those that the engine gives for that purpose.
        """


class ForeignEngine(Protocol):
    """An engine and its settings. Nothing is loaded before `start`."""

    @property
    def name(self) -> str: ...

    def drafts(self, spec: Spec) -> bool:
        """Whether it runs this model's MTP layer."""

    @property
    def rolls_back(self) -> bool:
        """Whether it can drop a trunk step's rows."""

    def replays(self, spec: Spec) -> bool:
        """Whether it can drop only all of a step's rows, and so has to run the accepted ones again."""

    def start(self, model: ModelFile, steps: Sequence[Step], progress: Progress) -> AbstractContextManager[Session]:
        """Load the model, with enough memory for these steps."""
