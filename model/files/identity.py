"""A model's identity, which ties tap sets and evidence to it. Any change to the hashed bytes orphans stored sets."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import astuple, fields, is_dataclass
from typing import Any

import numpy as np

from tapgate.model.files.gguf.tensors import Stored
from tapgate.model.files.hf.contents import Saved
from tapgate.model.spec import Spec

# The fields that are always hashed, under these names and in this order. Never edit the lists: a field that is
# added to `Spec` or `Yarn` needs a default, and is hashed only where it differs from it.
_SPEC_FIELDS = (
    *("architecture", "attention_scale", "context", "conv_width", "delta_dim", "eps", "expert_scale", "expert_width"),
    *("experts", "experts_used", "ffn_width", "has_draft", "head_dim", "heads", "key_heads", "kv_heads", "recurrent"),
    *("rope_attn_factor", "rope_base", "rope_dims", "rope_linear_factor", "value_heads", "vocab", "width", "yarn"),
)
_YARN_FIELDS = ("factor", "original_context", "beta_fast", "beta_slow")

# A model up to this size is hashed whole. In a larger one, so are the tensors up to the size of a sample.
_WHOLE_BYTES = 256 << 20
_SAMPLE_RUNS, _RUN_BYTES = 32, 16 << 10


def identity_of(spec: Spec, tensors: Mapping[str, Stored | Saved]) -> str:
    """A SHA-256 of the dimensions and weights."""
    whole = sum(tensor.nbytes for tensor in tensors.values()) <= _WHOLE_BYTES
    digest = hashlib.sha256(_dimensions(spec).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.type} {tensor.shape}".encode())
        for rows in _packed_rows(tensor, whole) if isinstance(tensor, Stored) else _saved_rows(tensor, whole):
            digest.update(np.ascontiguousarray(rows).data)
    return digest.hexdigest()


def _dimensions(spec: Spec) -> str:
    values = _values(spec, _SPEC_FIELDS)
    if spec.yarn:
        values["yarn"] = _values(spec.yarn, _YARN_FIELDS)
    return repr([(name, _plain(value)) for name, value in values.items()])


def _plain(value: Any) -> Any:
    return astuple(value) if is_dataclass(value) and not isinstance(value, type) else value


def _values(record: Any, always: tuple[str, ...]) -> dict[str, Any]:
    added = (field for field in fields(record) if field.name not in always)
    changed = sorted(field.name for field in added if getattr(record, field.name) != field.default)
    return {name: getattr(record, name) for name in (*always, *changed)}


def _packed_rows(tensor: Stored, whole: bool) -> Iterator[np.ndarray]:
    yield tensor.raw() if whole else _sample(tensor.raw(), _SAMPLE_RUNS)


def _saved_rows(tensor: Saved, whole: bool) -> Iterator[np.ndarray]:
    """Codes, scales and so on, an expert at a time, so that fused and separate experts hash alike."""
    experts = range(tensor.experts)
    if not whole and len(experts) > _SAMPLE_RUNS:
        experts = _spread(len(experts), _SAMPLE_RUNS).tolist()
    for expert in experts:
        for raw in tensor.raw_parts(expert):
            yield raw if whole else _sample(raw, max(_SAMPLE_RUNS // len(experts), 2))


def _sample(raw: np.ndarray, runs: int) -> np.ndarray:
    """Runs of rows spread evenly from the first to the last."""
    if raw.size <= runs * _RUN_BYTES or raw.ndim == 1:
        return raw
    rows = raw.size // raw.shape[-1]
    run = max(_RUN_BYTES // raw.shape[-1], 1)
    starts = _spread(rows - run + 1, runs)
    return raw[np.unravel_index((starts[:, None] + np.arange(run)).ravel(), raw.shape[:-1])]


def _spread(length: int, count: int) -> np.ndarray:
    return np.arange(count) * (length - 1) // (count - 1)
