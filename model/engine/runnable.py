"""Which models and configurations the engine can run. No torch."""

from tapgate.model.engine.config import MAX_DEPTH, EngineConfig
from tapgate.model.errors import BadInput
from tapgate.model.file import ModelFile
from tapgate.model.spec import Spec


def runs_architecture(spec: Spec) -> bool:
    """The engine has one residual stream, dense attention and no n-gram embedding."""
    return not (spec.streams or spec.indexer or spec.ngram)


def require_runnable(model: ModelFile, engine: str = "tapgate's engine") -> None:
    if not runs_architecture(model.spec):
        raise BadInput(
            f"{engine} does not run {model.spec.architecture} yet; compare, dump, gate weights and gate server take it"
        )
    model.require_gguf(engine)


def check_config(model: ModelFile, config: EngineConfig) -> None:
    require_runnable(model)
    for name, value in (("context", config.ctx), ("number of slots", config.slots), ("prefill chunk", config.chunk)):
        if value < 1:
            raise BadInput(f"the {name} must be at least 1, not {value}")
    if not 0 <= config.depth <= MAX_DEPTH:
        raise BadInput(f"the draft depth must be from 0 to {MAX_DEPTH}, not {config.depth}")
    if config.with_draft and not model.spec.has_draft:
        raise BadInput(f"this file cannot draft: {model.no_draft_reason}")
    for name, dim in (("attention", model.spec.head_dim), ("delta", model.spec.delta_dim)):
        if dim < 16 or dim & (dim - 1):
            raise BadInput(f"{name} heads are {dim} wide; the kernels need a power of two, 16 or more")
