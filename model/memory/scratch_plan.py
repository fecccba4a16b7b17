"""The buffers of activations and of sampling. Prefill, decode, all layers and the draft share them. No torch."""

import math

from tapgate.kernels.runtime.buffer_sizes import DELTA_TILE, GPU_SPLITS, STREAM_SHARE
from tapgate.model.engine.config import EngineConfig
from tapgate.model.memory.buffers import Buffer
from tapgate.model.spec import Spec

STREAMS = ("stream", "mixer_normed", "mixer_out", "middle", "ffn_normed", "ffn_out", "hidden")
BLOCK = 1024  # tokens that share one best score
MAX_STOPS = 8  # tokens that end a slot's text


def _padded(columns: int) -> int:
    return -(-columns // 16) * 16


def solved_shapes(spec: Spec, rows: int) -> dict[str, tuple[int, int]]:
    """What the chunked delta rule borrows of attention's buffers, which are idle then. In `SolvedTiles`' order."""
    rows, heads = -(-rows // DELTA_TILE) * DELTA_TILE, spec.value_heads
    columns = {"q_normed": 2 * spec.key_heads * spec.delta_dim, "q": 2 * heads * DELTA_TILE, "k": 3 * heads}
    return {name: (rows, n) for name, n in columns.items()}


def _row_columns(spec: Spec) -> dict[str, int]:
    """The float32 buffers that have a row for each row of a pass."""
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    values, used = spec.value_heads * spec.delta_dim, spec.experts_used
    columns = dict.fromkeys(STREAMS, spec.width)
    columns["projected"] = _padded(max(spec.conv_channels + values + 2 * spec.value_heads, 2 * queries + 2 * keys))
    columns |= {"convolved": spec.conv_channels, "unit": spec.conv_channels - values, "gates": 2 * spec.value_heads}
    columns |= {"q_normed": queries, "q": queries, "k_normed": keys, "k": keys}
    columns |= dict.fromkeys(("mixed", "gated"), max(values, queries))
    columns |= {"ffn_in": _padded(2 * spec.ffn_width + spec.experts + 1), "swiglu": spec.ffn_width}
    if spec.experts:
        columns |= {"probs": spec.experts, "weights": used, "shared_weight": 1}
        columns |= dict.fromkeys(("expert_gate", "expert_up", "expert_swiglu"), used * spec.expert_width)
        columns |= {"expert_down": used * spec.width, "routed_sum": spec.width, "shared_down": spec.width}
    return columns | {"input_scales": 1, "operand_scales": max(used, 1)}


def scratch_buffers(spec: Spec, config: EngineConfig) -> list[Buffer]:
    decode, rows = config.decode_rows, max(config.decode_rows, config.prefill_rows)
    columns = _row_columns(spec)
    operand = max(columns["mixed"], spec.ffn_width, 2 * spec.width, spec.experts_used * spec.expert_width)
    operand_rows = max(decode, -(-config.prefill_rows // 2))  # two float16 rows take the space of one float32 row
    floats = {name: (rows, n) for name, n in columns.items()} | {
        "input": (operand_rows, spec.width),
        "operand": (operand_rows, operand),
        "shared_operand": (decode, spec.ffn_width),
        "squares": (decode, -(-spec.width // STREAM_SHARE)),
        "split_sums": (decode, spec.heads, GPU_SPLITS, spec.head_dim),
        "split_stats": (decode, spec.heads, GPU_SPLITS, 2),
        "logits": (decode, spec.vocab),
    }
    floats |= {name: max(floats[name], shape, key=math.prod) for name, shape in solved_shapes(spec, rows).items()}
    integers: dict[str, tuple[int, ...]] = dict.fromkeys(("chosen", "pairs"), (rows, spec.experts_used))
    integers["group_sizes"] = (spec.experts,)
    for table, capacity in (("rows", rows), ("chain", config.slots)):
        integers |= {f"{table}.{name}": (capacity,) for name in ("tokens", "slots", "offsets", "positions")}
        integers[f"{table}.starts"] = (config.slots + 1,)
    buffers = [Buffer(name, "scratch", "float32", shape) for name, shape in floats.items()]
    buffers += [Buffer(name, "scratch", "int32", shape) for name, shape in integers.items()]
    if config.with_draft:
        shapes = {"concat": (rows, 2 * spec.width), "hidden": (rows, spec.width), "logits": (decode, spec.vocab)}
        buffers += [Buffer(f"draft.{name}", "draft", "float32", shape) for name, shape in shapes.items()]
    return buffers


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


def sampling_buffers(spec: Spec, config: EngineConfig) -> list[Buffer]:
    """The sampler's buffers and the decoder's."""
    slots = config.slots
    return [
        *sampler_buffers(spec.vocab, config.ctx, slots, slots * (config.depth + 1)),
        Buffer("decoder.opening", "scratch", "int32", (2, 4)),
        Buffer("decoder.ends", "scratch", "int32", (slots,)),
        Buffer("decoder.stops", "scratch", "int32", (slots, MAX_STOPS)),
        Buffer("decoder.script", "scratch", "int32", (slots, config.ctx + 1)),
        Buffer("decoder.keep", "scratch", "int32", (slots,)),
    ]
