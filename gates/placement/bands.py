"""Bands: the rooms in which one slot runs and two do not."""

from dataclasses import dataclass, replace
from typing import Literal

from tapgate.model.engine.config import EngineConfig
from tapgate.model.file import ModelFile
from tapgate.model.memory import placement
from tapgate.model.memory.placement import MemoryBudget


@dataclass(frozen=True)
class Band:
    """From the one-slot floor to the two-slot floor, both at `setup`'s context."""

    side: Literal["card", "host"]
    setup: EngineConfig  # with one slot
    low: int
    high: int
    card_room: int | None = None  # fixed, for a host band

    @property
    def midpoint(self) -> int:
        return (self.low + self.high) // 2

    @property
    def title(self) -> str:
        return f"{self.side}, context {self.setup.ctx:,}"

    def limits(self, room: int) -> MemoryBudget:
        """The flags that give this side `room`."""
        return MemoryBudget(room) if self.side == "card" else MemoryBudget(self.card_room, room)


def card_band(model: ModelFile, setup: EngineConfig) -> Band:
    one, two = replace(setup, slots=1), replace(setup, slots=2)
    return Band("card", one, placement.card_floor(model, one), placement.card_floor(model, two))


def host_band(model: ModelFile, setup: EngineConfig) -> Band:
    """Taken at the least GPU room in which two slots run, and one slot keeps a block's experts on the GPU."""
    one, two = replace(setup, slots=1), replace(setup, slots=2)
    all_but_one = placement.expert_blocks(model, setup) - 1
    room = max(placement.card_floor(model, one, all_but_one), placement.card_floor(model, two))
    return Band("host", one, placement.host_floor(model, one, room), placement.host_floor(model, two, room), room)
