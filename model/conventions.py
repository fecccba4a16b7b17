"""The points on which a model's reference implementations disagree. An engine declares which one it follows."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from tapgate.model.errors import BadInput

CHOICES = {"draft-norm": ("per-stream", "joint"), "chain-blocks": ("fresh", "reused")}

Declared = Mapping[str, str] | Iterable[str]  # a mapping, or `NAME=VALUE` strings


@dataclass(frozen=True)
class Conventions:
    """The defaults are llama.cpp's. So far, all concern qwen4exp's draft."""

    draft_norm: str = "per-stream"  # the hidden input's streams are normed one by one, or all together
    chain_blocks: str = "fresh"  # a chained step chooses blocks, or keeps those of the row that began its chain

    def declared(self, given: Declared) -> "Conventions":
        """These conventions, with the given ones in their place."""
        items = [given] if isinstance(given, str) else given
        pairs = items.items() if isinstance(items, Mapping) else [item.partition("=")[::2] for item in items]
        for name, value in pairs:
            if value not in CHOICES.get(name, ()):
                known = ", ".join(f"{name}={value}" for name, values in CHOICES.items() for value in values)
                raise BadInput(f"there is no convention {f'{name}={value}'!r}, only {known}")
        return replace(self, **{name.replace("-", "_"): value for name, value in pairs})

    def as_dict(self) -> dict[str, str]:
        return {name: getattr(self, name.replace("-", "_")) for name in CHOICES}

    def others(self) -> Iterator[str]:
        """Each `NAME=VALUE` that would change one of these."""
        return (f"{name}={value}" for name, own in self.as_dict().items() for value in CHOICES[name] if value != own)


UNDECLARED = Conventions()
