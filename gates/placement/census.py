"""What a loaded engine really holds, found by following its layers' own tensors and not the plan's labels."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor

from tapgate.model.engine.engine import Engine
from tapgate.model.memory.plan import aligned


def _tensors(part: Any) -> Iterator[Tensor]:
    if isinstance(part, Tensor):
        yield part
    elif is_dataclass(part):
        for field in fields(part):
            yield from _tensors(getattr(part, field.name))
    elif isinstance(part, list | tuple):
        for member in part:
            yield from _tensors(member)


def census(engine: Engine) -> Counter[tuple[str, bool]]:
    """Bytes by item, and by whether they lie off the engine's device. Scratch is left to the caller, as the rest."""
    found: Counter[tuple[str, bool]] = Counter()
    seen: set[int] = set()

    def count(item: str, part: Any) -> None:
        for tensor in _tensors(part):
            if tensor.data_ptr() not in seen:
                seen.add(tensor.data_ptr())
                found[item, str(tensor.device) != engine.device.name] += aligned(tensor.nbytes)

    caches, window = engine.caches, engine.spec.conv_width
    for layer, recurrent in enumerate(engine.spec.recurrent):
        if recurrent:
            state, conv = caches.state[layer], caches.conv[layer]
            count("recurrent_state", (state[:, :1], conv[:, :window]))
            count("rollback", (state[:, 1:], conv[:, window:]))
        else:
            count("kv_cache", (caches.keys[layer], caches.values[layer]))
    count("weights", (engine.ends, engine.blocks))
    count("draft", (engine.draft, [tensor for name, tensor in engine.buffers.items() if name.startswith("draft.")]))
    return found
