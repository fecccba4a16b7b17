"""The least that a plain decode step must move, from the file's own sizes."""

from tapgate.model.engine.config import EngineConfig
from tapgate.model.file import ModelFile
from tapgate.model.memory.plan import cache_buffers


def step_bytes(model: ModelFile, context: int) -> int:
    """The trunk's weights with only the chosen experts, the KV cache read, and the state read and written."""
    spec = model.spec
    total = 0
    for name, stored in model.tensors.items():
        if name != "token_embd.weight" and not name.startswith(f"blk.{spec.layers}."):
            total += stored.nbytes * spec.experts_used // spec.experts if "_exps." in name else stored.nbytes
    passes = {"kv_cache": 1, "recurrent_state": 2}
    return total + sum(
        cache.nbytes * passes.get(cache.item, 0) for cache in cache_buffers(spec, EngineConfig(ctx=context))
    )
