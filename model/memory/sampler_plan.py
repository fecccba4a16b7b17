"""The memory that sampling and speculation need. No torch, so that a plan can be made from a header alone."""

from tapgate.model.engine.config import EngineConfig
from tapgate.model.memory.buffers import Buffer
from tapgate.model.spec import Spec

BLOCK = 1024  # tokens that share one best score
MAX_STOPS = 8  # tokens that end a slot's text


def sampler_buffers(vocab: int, ctx: int, slots: int, rows: int) -> list[Buffer]:
    """What a sampler needs to draw for `rows` rows at once."""
    return [
        Buffer("sampling.reals", "scratch", "float32", (slots, 6)),
        Buffer("sampling.integers", "scratch", "int64", (slots, 3)),
        Buffer("sampling.history", "scratch", "int32", (slots, ctx + 1)),
        Buffer("sampling.counts", "scratch", "int32", (slots, vocab)),
        Buffer("sampling.scores", "scratch", "float32", (rows, vocab)),
        Buffer("sampling.peaks", "scratch", "int64", (rows, -(-vocab // BLOCK))),
        Buffer("sampling.picked", "scratch", "int32", (rows,)),
        Buffer("sampling.kept", "scratch", "int32", (rows,)),
    ]


def sampling_buffers(spec: Spec, setup: EngineConfig) -> list[Buffer]:
    """The sampler's buffers and the decoder's."""
    slots = setup.slots
    return [
        *sampler_buffers(spec.vocab, setup.ctx, slots, slots * (setup.depth + 1)),
        Buffer("decoder.opening", "scratch", "int32", (2, 4)),
        Buffer("decoder.ends", "scratch", "int32", (slots,)),
        Buffer("decoder.stops", "scratch", "int32", (slots, MAX_STOPS)),
        Buffer("decoder.script", "scratch", "int32", (slots, setup.ctx + 1)),
        Buffer("decoder.keep", "scratch", "int32", (slots,)),
    ]
