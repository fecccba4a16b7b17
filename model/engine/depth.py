"""How deep to draft. No torch."""

from tapgate.model.errors import BadInput
from tapgate.model.file import ModelFile

DEFAULT_DEPTH = 3


def choose_depth(model: ModelFile, wanted: int | None, default: int = DEFAULT_DEPTH) -> tuple[int, str | None]:
    """The depth for a `--mtp` value, and why drafting is off if it is."""
    if wanted == 0:
        return 0, "--mtp 0 was given"
    if model.spec.has_draft:
        return wanted or default, None
    if wanted:
        raise BadInput(f"--mtp {wanted} needs a draft: {model.no_draft_reason}")
    return 0, model.no_draft_reason
