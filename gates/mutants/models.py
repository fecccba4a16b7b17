"""The models that mutants need: the embedded one, and variants of it that are made in memory."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from tapgate.gates import awkward
from tapgate.gates.request import Request
from tapgate.model.device import Device
from tapgate.model.file import ModelFile, Stored, open_model
from tapgate.model.files.gguf.types import TYPES
from tapgate.model.spec import Yarn
from tapgate.refsets.defaults import MODEL, REFSET


@dataclass(frozen=True)
class _InMemory(Stored):
    packed: np.ndarray = field(kw_only=True, repr=False, compare=False)

    def raw(self) -> np.ndarray:
        return self.packed


def with_spec(model: ModelFile, **changes: Any) -> ModelFile:
    return replace(model, spec=replace(model.spec, **changes))


def with_packed(model: ModelFile, packed: Mapping[str, np.ndarray], type: str | None = None) -> ModelFile:
    """The model with other packed rows for some tensors, of `type` or else of the type that each had."""
    tensors = dict(model.tensors)
    for name, rows in packed.items():
        stored = tensors[name]
        assert isinstance(stored, Stored)
        kind = type or stored.type
        _, weights, nbytes = TYPES[kind]
        shape = (*rows.shape[:-1], rows.shape[-1] // nbytes * weights)
        tensors[name] = _InMemory(name, kind, shape, stored.entry, packed=np.ascontiguousarray(rows))
    return replace(model, tensors=tensors)


@functools.cache
def embedded() -> ModelFile:
    return open_model(MODEL)


@functools.cache
def two_layers() -> ModelFile:
    """The first delta layer, the first attention layer and the draft, for faults that need no depth."""
    model = embedded()
    kept = (model.spec.recurrent.index(True), model.spec.recurrent.index(False), model.spec.layers)
    tensors = {name: stored for name, stored in model.tensors.items() if not name.startswith("blk.")}
    for new, old in enumerate(kept):
        for name, stored in model.tensors.items():
            if name.startswith(f"blk.{old}."):
                renamed = name.replace(str(old), str(new), 1)
                tensors[renamed] = replace(stored, name=renamed) if stored.name == name else stored
    return replace(with_spec(model, recurrent=(True, False)), tensors=tensors)


def dense() -> ModelFile:
    """`two_layers` with its shared experts as the whole FFN: the quickest to run, for faults outside the kernels."""
    model, tensors = two_layers(), {}
    for name, stored in model.tensors.items():
        if "_exps" not in name and "_inp" not in name:
            tensors[name.replace("_shexp", "")] = stored
    spec = {"architecture": "qwen35", "experts": 0, "experts_used": 0, "expert_width": 0}
    return replace(with_spec(model, **spec), tensors=tensors)


def with_yarn() -> ModelFile:
    return with_spec(embedded(), yarn=Yarn(factor=4.0, original_context=4096))


def with_three_value_heads() -> ModelFile:
    """Three value heads for each key head. Heads are tiled, so the new ones repeat the first of each key head."""
    model = embedded()
    spec = model.spec
    heads = np.arange(3 * spec.key_heads) % spec.value_heads

    def more_heads(raw: np.ndarray, axis: int) -> np.ndarray:
        split = np.split(raw, spec.value_heads, axis)
        return np.concatenate([split[head] for head in heads], axis)

    keys = 2 * spec.key_heads * spec.delta_dim
    packed = {}
    for name in model.tensors:
        part, raw = name.split(".", 2)[-1], model.raw(name)
        if part in ("attn_qkv.weight", "ssm_conv1d.weight"):
            packed[name] = np.concatenate([raw[:keys], more_heads(raw[keys:], 0)])
        elif part in ("attn_gate.weight", "ssm_alpha.weight", "ssm_beta.weight"):
            packed[name] = more_heads(raw, 0)
        elif part in ("ssm_a", "ssm_dt.bias", "ssm_out.weight"):
            packed[name] = more_heads(raw, -1)
    return with_packed(with_spec(model, value_heads=len(heads)), packed)


MODELS: dict[str, Callable[[], ModelFile]] = {
    "embedded": embedded,
    "two layers": two_layers,
    "dense": dense,
    "YaRN": with_yarn,
    "3 value heads per key head": with_three_value_heads,
    "grouped value heads": lambda: with_spec(embedded(), architecture="qwen3next", grouped_value_heads=True),
}
AWKWARD = "awkward sizes"  # the default run's second model, which comes with the request


def request_for(model: str, device: Device, generated: Path | None) -> Request:
    """The gates' default request for one of these models."""
    if model == AWKWARD and generated:
        return awkward.request(generated, device)
    return Request(MODELS[model](), device, REFSET if model == "embedded" else None)
