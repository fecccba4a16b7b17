"""Qwen3.8-Flash-Next: qwen35moe's mixers and experts, with residual streams, an indexer and an n-gram embedding."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tapgate.model.arch import qwen35
from tapgate.model.arch.architecture import Labelled, Origin, Shapes, in_block, rows_of, split_name
from tapgate.model.arch.keys import Keys
from tapgate.model.spec import Indexer, Ngram, Spec, Streams

TABLE = "per_layer_token_embd.weight"
MAX_NGRAM, MAX_NGRAM_HEADS = 8, 64


def _key_blocks(keys: Keys, spec: Spec, budget: int) -> tuple[int, ...]:
    """For each trunk layer and then the draft, the keys in a block of the indexer."""
    key = "attention.compress_ratios"
    block, listed = keys.count(key, 0, least=0), keys.get(key, 0)
    if block == 1 or (block and budget % block):
        raise keys.refuse(key, f"a block must hold 2 keys or more, and divide the budget of {budget:,}")
    listed = listed if isinstance(listed, list) else [block] * spec.layers
    if len(listed) < spec.layers or min(listed) < 0:
        raise keys.refuse(key, f"it needs a size, or 0, for each of {spec.layers} layers")
    return tuple(0 if delta else size for delta, size in zip((*spec.recurrent, False), (*listed, block), strict=False))


def _ngram(keys: Keys, spec: Spec) -> Ngram | None:
    if keys.get("ple.layers", []) == []:
        return None
    layer, *others = keys.whole_numbers("ple.layers", 1, below=spec.layers)
    if others or not spec.recurrent[layer]:
        raise keys.refuse("ple.layers", "only one n-gram embedding, before a delta layer, is supported")
    size, heads_per_size = keys.count("ple.ngram_size", least=2), keys.count("ple.heads_per_ngram")
    heads = (size - 1) * heads_per_size
    if size > MAX_NGRAM or heads > MAX_NGRAM_HEADS:
        raise keys.refuse("ple.ngram_size", f"the limits are {MAX_NGRAM} tokens, and {MAX_NGRAM_HEADS} heads in all")
    moduli = keys.whole_numbers("ple.head_vocab_sizes", heads, below=1 << 31)[:heads]
    if 0 in moduli:
        raise keys.refuse("ple.head_vocab_sizes", "each head needs a row")
    return Ngram(
        layer=layer,
        multipliers=keys.whole_numbers("ple.layer_multipliers", size, below=1 << 64)[:size],
        offsets=keys.whole_numbers("ple.head_offsets", heads, below=1 << 31)[:heads],
        moduli=moduli,
        dim=keys.count("embedding_length_per_layer_input"),
        conv_width=keys.count("ple.conv_kernel"),
        eos=keys.count("ple.eos_token_id", least=0),
    )


def read_spec(keys: Keys) -> Spec:
    spec = qwen35.MOE.read_spec(keys)
    indexer = Indexer(*(keys.count(f"attention.indexer.{key}") for key in ("head_count", "key_length", "top_k")))
    if indexer.dim < spec.rope_dims:
        raise keys.refuse("attention.indexer.key_length", f"RoPE rotates {spec.rope_dims} channels of each head")
    *key_blocks, draft_key_block = _key_blocks(keys, spec, indexer.budget)
    return replace(
        spec,
        delta_gate="sigmoid",
        streams=Streams(keys.count("hyper_connection.count", least=2), keys.count("hyper_connection.low_rank")),
        indexer=indexer,
        key_blocks=tuple(key_blocks),
        draft_key_block=draft_key_block,
        ngram=_ngram(keys, spec),
    )


def _stream_mixer(spec: Spec, prefix: str, inject: bool = False) -> Shapes:
    assert spec.streams
    wide, rank = spec.residual_width, spec.streams.rank
    shapes: Shapes = {"norm": (wide,), "down": (rank, wide), "up": (wide, rank)}
    if inject:
        shapes["inject"] = (spec.streams.count, wide)
    return {f"{prefix}_{part}.weight": shape for part, shape in shapes.items()}


def _sparse_attention(spec: Spec) -> Shapes:
    assert spec.indexer
    return qwen35.attention_shapes(spec) | {
        "indexer.q_proj.weight": (spec.indexer.heads * spec.indexer.dim, spec.width),
        "indexer.k_proj.weight": (spec.indexer.dim, spec.width),
        "indexer.q_norm.weight": (spec.indexer.dim,),
        "indexer.k_norm.weight": (spec.indexer.dim,),
    }


def _ngram_embedding(spec: Spec, ngram: Ngram) -> Shapes:
    wide = spec.residual_width
    return {
        "ple_key.weight": (wide, ngram.width),
        "ple_value.weight": (spec.width, ngram.width),
        **{f"ple_norm_{part}.weight": (wide,) for part in ("key", "query", "conv")},
        "ple_conv1d.weight": (wide, ngram.conv_width),
    }


def _block(spec: Spec, mixer: Shapes) -> Shapes:
    before_mixer, before_ffn = (_stream_mixer(spec, prefix, inject=True) for prefix in ("hc_attn", "hc_ffn"))
    return before_mixer | mixer | before_ffn | qwen35.ffn_shapes(spec)


def outer_shapes(spec: Spec) -> Shapes:
    """The embedding and the head."""
    return dict.fromkeys(("token_embd.weight", "output.weight"), (spec.vocab, spec.width))


def layer_shapes(spec: Spec) -> Shapes:
    """Every trunk layer, the n-gram table and the final mixer. A file that holds only a draft has none of them."""
    shapes: Shapes = {}
    if ngram := spec.ngram:
        shapes |= {TABLE: (ngram.rows, ngram.dim)} | in_block(ngram.layer, _ngram_embedding(spec, ngram))
    for layer, recurrent in enumerate(spec.recurrent):
        shapes |= in_block(layer, _block(spec, qwen35.delta_shapes(spec) if recurrent else _sparse_attention(spec)))
    return shapes | _stream_mixer(spec, "output_hc")


def draft_shapes(spec: Spec) -> Shapes:
    inputs: Shapes = {
        "nextn.eh_proj.weight": (spec.width, 2 * spec.width),
        "nextn.enorm.weight": (spec.width,),
        "nextn.hnorm.weight": (spec.residual_width,),
    }
    return in_block(spec.layers, _block(spec, _sparse_attention(spec)) | inputs | _stream_mixer(spec, "nextn.hc_head"))


def draft_fallbacks(spec: Spec) -> dict[str, str]:
    return {name: outer for name, outer in qwen35.draft_fallbacks(spec).items() if outer in outer_shapes(spec)}


# GGUF's key, and config.json's or the name of an integer tensor.
_COPIED = {
    "hyper_connection.count": "hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
    "attention.indexer.head_count": "indexer_n_heads",
    "attention.indexer.key_length": "indexer_head_dim",
    "attention.indexer.top_k": "indexer_budget",
    "attention.compress_ratios": "indexer_compress_ratio",
    "ple.ngram_size": "ngram_size",
    "ple.heads_per_ngram": "heads_per_ngram",
    "ple.conv_kernel": "ple_conv_kernel_size",
    "ple.layer_multipliers": "layer_multipliers",
    "ple.head_offsets": "ngram_heads_offsets",
    "ple.head_vocab_sizes": "ngram_heads_vocab_sizes",
}


def config_keys(config: Mapping[str, Any], integers: Mapping[str, list[int]]) -> Labelled:
    """As transformers reads them. Of several end tokens it takes the first, where the converter takes the last."""
    given = {**config, **integers}
    layers, eos = config.get("ple_layer_ids"), config.get("eos_token_id")
    if isinstance(layers, list):
        layers = [layer - 1 if type(layer) is int else layer for layer in layers]
    width, heads = config.get("ple_embed_dim") or config.get("hidden_size"), integers.get("ngram_heads_offsets")
    dim = width // len(heads) if type(width) is int and heads else None
    return {key: (name, given.get(name)) for key, name in _COPIED.items()} | {
        "rope.fraction": ("partial_rotary_factor", config.get("partial_rotary_factor", 1.0)),
        "ple.layers": ("ple_layer_ids, counted from 0,", layers),
        "ple.eos_token_id": ("eos_token_id", eos[0] if isinstance(eos, list) and eos else eos),
        "embedding_length_per_layer_input": ("ple_embed_dim over the n-gram heads", dim),
    }


def _stream_mixer_origins(prefix: str, saved: str) -> dict[str, Origin]:
    return {
        f"{prefix}_norm": Origin(f"{saved}.hc_norm.weight", plus_one=True),
        f"{prefix}_down": Origin(f"{saved}.input_mix_weight_down.weight"),
        f"{prefix}_up": Origin(f"{saved}.input_mix_weight_up.weight"),
        f"{prefix}_inject": Origin(f"{saved}.block_inject_weight.weight"),
    }


_OUTSIDE_LAYERS = {
    **_stream_mixer_origins("output_hc", "model.hyper_connection_mixer"),
    **_stream_mixer_origins("nextn.hc_head", "mtp.hyper_connection_mixer"),
    "nextn.eh_proj": Origin("mtp.fc_embedding.weight", beside="mtp.fc_hidden.weight"),
}
_IN_LAYER = {
    **_stream_mixer_origins("hc_attn", "attn_hyper_connection"),
    **_stream_mixer_origins("hc_ffn", "mlp_hyper_connection"),
    **{f"indexer.{part}_norm": Origin(f"self_attn.indexer.{part}_layernorm.weight", plus_one=True) for part in "qk"},
    **{f"ple_{part}": Origin(f"ple.{part}_proj.weight") for part in ("key", "value")},
    **{f"ple_norm_{part}": Origin(f"ple.norm_{part}.weight", plus_one=True) for part in ("key", "query", "conv")},
    "ple_conv1d": Origin("ple.conv1d.weight"),
}
_INDEXER_PROJECTIONS = ("indexer.q_proj", "indexer.k_proj")


def origin(name: str, spec: Spec) -> Origin:
    layer, role = split_name(name)
    if name == TABLE and spec.ngram:
        return qwen35.in_layer(Origin("ple.ple_embedding.ngram_embedding.weight", sharded=True), spec.ngram.layer, spec)
    if role in _INDEXER_PROJECTIONS and spec.indexer:
        rows = rows_of((spec.indexer.heads * spec.indexer.dim, spec.indexer.dim), (_INDEXER_PROJECTIONS.index(role),))
        return qwen35.in_layer(Origin("self_attn.indexer.index_qk_proj.weight", rows=rows), layer, spec)
    if role in _IN_LAYER:
        return qwen35.in_layer(_IN_LAYER[role], layer, spec)
    return _OUTSIDE_LAYERS.get(role) or qwen35.origin(name, spec)


ARCHITECTURE = replace(
    qwen35.MOE,
    name="qwen4exp",
    model_types=("qwen4_exp", "qwen4_exp_text"),
    read_spec=read_spec,
    outer_shapes=outer_shapes,
    layer_shapes=layer_shapes,
    draft_shapes=draft_shapes,
    draft_fallbacks=draft_fallbacks,
    origin=origin,
    config_keys=config_keys,
    padded=(TABLE,),
)
