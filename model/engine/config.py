"""What an engine is built for. Planning and the command line read this, so it imports neither torch nor numpy."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tapgate.model.errors import BadInput

if TYPE_CHECKING:
    from tapgate.model.file import ModelFile

DEFAULT_DEPTH, MAX_DEPTH = 3, 8


@dataclass(frozen=True)
class EngineConfig:
    ctx: int = 4096  # positions in each slot
    slots: int = 1
    depth: int = 0  # a decode pass takes up to depth + 1 rows of a slot
    chunk: int = 4096  # most rows of a prefill pass
    n_cpu_moe: int = 0  # the routed experts of this many blocks, from the first, stay on the host
    draft: bool | None = None  # load the draft; by default, when depth > 0
    cached_experts: int = 0  # entries of a cache on the GPU for the experts on the host

    @property
    def with_draft(self) -> bool:
        return self.depth > 0 if self.draft is None else self.draft

    @property
    def prefill_rows(self) -> int:
        return min(self.chunk, self.ctx)

    @property
    def decode_rows(self) -> int:
        return self.slots * (self.depth + 1)


def choose_depth(model: "ModelFile", wanted: int | None, default: int = DEFAULT_DEPTH) -> tuple[int, str | None]:
    """The depth for a `--mtp` value, and why drafting is off if it is."""
    if wanted == 0:
        return 0, "--mtp 0 was given"
    if model.spec.has_draft:
        return wanted or default, None
    if wanted:
        raise BadInput(f"--mtp {wanted} needs a draft: {model.no_draft_reason}")
    return 0, model.no_draft_reason
