"""From a GGUF header's keys to a `Spec`."""

import math

from tapgate.model.arch.architecture import Architecture
from tapgate.model.arch.keys import Keys
from tapgate.model.arch.registry import ARCHITECTURES
from tapgate.model.errors import BadInput
from tapgate.model.files.gguf.header import Header
from tapgate.model.messages import shown
from tapgate.model.spec import Spec, Yarn


def architecture_of(header: Header) -> Architecture:
    name = header.metadata.get("general.architecture")
    if name is None:
        raise BadInput("the header lacks general.architecture")
    if name == "clip":
        raise BadInput("architecture 'clip' is a vision projector (mmproj), not a language model")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise BadInput(f"architecture '{shown(name)}' is not supported; only {', '.join(ARCHITECTURES)} are")
    if header.metadata.get("general.type") == "adapter":
        raise BadInput("a LoRA adapter, not a model: merge it into its base model first")
    return ARCHITECTURES[name]


def _vocab(header: Header) -> int:
    if tokens := header.metadata.length("tokenizer.ggml.tokens"):
        return tokens
    embedding = header.entries.get("token_embd.weight")
    if embedding is None or embedding.shape[0] == 0:
        raise BadInput("the file has neither a vocabulary nor token_embd.weight")
    return embedding.shape[0]


def keys_of(header: Header) -> Keys:
    return Keys(architecture_of(header).name, _vocab(header), header.metadata)


def dense_attention(spec: Spec) -> list[str]:
    """A notice if layers that have an indexer do not use it."""
    dense = [layer for layer, delta in enumerate(spec.recurrent) if not delta and not spec.key_block(layer)]
    if not spec.indexer or not dense:
        return []
    return [
        f"{spec.architecture}.attention.compress_ratios is 0 for {len(dense)} of {spec.recurrent.count(False)} "
        f"attention layers, so they attend densely, and past about {spec.indexer.budget:,} tokens this is another "
        "model than its checkpoint. llama.cpp's converter does this when transformers renames full_attention to "
        "indexed_attention; set the key from config.json's indexer_compress_ratio"
    ]


def ignored_keys(keys: Keys, spec: Spec) -> list[str]:
    """A notice for each key that would change the result if llama.cpp read it for these architectures."""
    used = {
        "attention.scale": spec.attention_scale,
        "expert_weights_scale": spec.expert_scale,
        "expert_weights_norm": True,
        "norm_top_k_prob": True,
        "rope.scaling.yarn_beta_fast": Yarn.beta_fast,
        "rope.scaling.yarn_beta_slow": Yarn.beta_slow,
        "rope.scaling.yarn_attn_factor": 1.0,
    }
    return [
        f"{spec.architecture}.{key} is {shown(given)} and is ignored, as llama.cpp ignores it; {value} is used"
        for key, value in used.items()
        if not isinstance(given := keys.get(key, value), int | float) or not math.isclose(given, value, rel_tol=1e-6)
    ]
