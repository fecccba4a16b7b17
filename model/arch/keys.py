"""A model's hyperparameters under GGUF's keys, checked as they are read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tapgate.model.errors import BadInput
from tapgate.model.messages import shown


@dataclass(frozen=True)
class Keys:
    """The keys of a GGUF header, or those that the converter would write for a config.json."""

    architecture: str
    vocab: int
    values: Mapping[str, Any]  # each key starts with the architecture's name
    source: str = "the header"
    labels: Mapping[str, str] = field(default_factory=dict)  # what the source calls a key, if it has another name

    def label(self, key: str) -> str:
        return self.labels.get(key, f"{self.architecture}.{key}")

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(f"{self.architecture}.{key}", default)
        if value is None:
            raise BadInput(f"{self.source} lacks {self.label(key)}")
        return value

    def refuse(self, key: str, why: str) -> BadInput:
        value = self.get(key, "absent")
        quoted = isinstance(value, str) and value[:1].isdigit()  # or a number saved as text would look right
        return BadInput(f"{self.label(key)} is {shown(repr(value) if quoted else value, 60)}: {why}")

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        """A whole number. A list, one for each layer, may have zeros but must otherwise agree."""
        value = self.get(key, default)
        values = value if isinstance(value, list) else [value]
        if any(type(item) is not int for item in values):
            raise self.refuse(key, "it must be a whole number")
        distinct = set(values) - {0}
        if len(distinct) > 1:
            raise self.refuse(key, "layers of different sizes are not supported")
        number: int = max(distinct, default=0)
        if not least <= number < 1 << 31:
            raise self.refuse(key, f"it must be at least {least} and below 2^31")
        return number

    def whole_numbers(self, key: str, least_count: int, below: int) -> tuple[int, ...]:
        values = self.get(key)
        if not isinstance(values, list) or len(values) < least_count:
            raise self.refuse(key, f"it must be a list of {least_count} or more")
        if any(type(value) is not int or not 0 <= value < below for value in values):
            raise self.refuse(key, f"each must be a whole number from 0 to {below - 1:,}")
        return tuple(values)

    def real(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 <= value < 2.0**128:
            raise self.refuse(key, "it must be a finite number, not negative")
        return float(value)
