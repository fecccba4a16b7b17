"""Find each canonical tensor in a file, whatever its layout, and refuse whatever is left over."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from tapgate.model.arch.architecture import Architecture, Rows, Shapes
from tapgate.model.errors import BadInput
from tapgate.model.files.gguf.config import architecture_of, dense_attention, ignored_keys, keys_of
from tapgate.model.files.gguf.header import Entry, Header
from tapgate.model.files.gguf.types import TYPES, row_bytes
from tapgate.model.messages import some_of
from tapgate.model.spec import Spec

DRAFT_ONLY = "the file holds only a draft: give it with -md, and its model with -m"

# Fused tensors, and the parts that they stack along their rows.
FUSED = {
    "attn_qkv.weight": ("attn_q.weight", "attn_k.weight", "attn_v.weight"),
    "ffn_gate_up_exps.weight": ("ffn_gate_exps.weight", "ffn_up_exps.weight"),
    "attn_qkv_gate.weight": ("attn_qkv.weight", "attn_gate.weight"),
    "ssm_beta_alpha.weight": ("ssm_beta.weight", "ssm_alpha.weight"),
    "hc_attn_down_inject.weight": ("hc_attn_down.weight", "hc_attn_inject.weight"),
    "hc_ffn_down_inject.weight": ("hc_ffn_down.weight", "hc_ffn_inject.weight"),
}
_VISION = ("v.", "mm.")
_UNCONVERTED_DRAFT = "mtp."
_DRAFT_TO_TARGET = "d2t"  # the token map of a trimmed draft head


@dataclass(frozen=True)
class Stored:
    """A tensor, rows first. An alias, such as a tied head, carries the `name` of the tensor that it shares."""

    name: str
    type: str
    shape: tuple[int, ...]
    entry: Entry = field(repr=False, compare=False)
    first_row: int = field(default=0, repr=False)  # within each matrix of a fused entry
    picked: Rows | None = field(default=None, repr=False)  # if an entry interleaves it with other tensors

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * row_bytes(self.type, self.shape[-1])

    def raw(self) -> np.ndarray:
        """A read-only view of the packed rows, or a copy of those that are picked."""
        packed = np.frombuffer(self.entry.data, np.uint8, self.entry.nbytes, self.entry.offset)
        if len(self.shape) == 1:
            return packed
        rows = packed.reshape(*self.shape[:-2], -1, row_bytes(self.type, self.shape[-1]))
        if self.picked:
            return rows[self.picked.indices()]
        return rows[..., self.first_row : self.first_row + self.shape[-2], :]


@dataclass(frozen=True)
class Contents:
    """What one file holds. `layers` is empty in a file that has only a draft, and `draft` in one that has none."""

    spec: Spec
    outer: dict[str, Stored]
    layers: dict[str, Stored]
    draft: dict[str, Stored]
    no_draft_reason: str | None
    notices: list[str]


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*(size for size in shape[:-1] if size != 1), shape[-1])


def _claim(left: dict[str, Entry], name: str, shape: tuple[int, ...]) -> Entry:
    entry = left.pop(name)
    if _squeezed(entry.shape) != _squeezed(shape):
        raise BadInput(
            f"the shape of {name} contradicts the metadata: it is {list(entry.shape)} and should be {list(shape)}"
        )
    if entry.type not in TYPES:
        raise BadInput(f"{name} is stored as {entry.type}, which is not supported")
    return entry


def _take_fused(left: dict[str, Entry], shapes: Shapes) -> dict[str, Stored]:
    found = {}
    for name in list(left):
        block, _, suffix = name.removesuffix(".weight").rpartition(".")
        parts = [f"{block}.{part}" for part in FUSED.get(f"{suffix}.weight", ())]
        if not parts or parts[0] not in shapes or not name.endswith(".weight"):
            continue
        if any(part in left for part in parts):
            raise BadInput(f"{name} is there both fused and in parts")
        *experts, _, length = shapes[parts[0]]
        entry, row = _claim(left, name, (*experts, sum(shapes[part][-2] for part in parts), length)), 0
        for part in parts:
            found[part] = Stored(part, entry.type, shapes[part], entry, row)
            row += shapes[part][-2]
    return found


def _take_interleaved(left: dict[str, Entry], shapes: Shapes, layouts: dict[str, dict[str, Rows]]) -> dict[str, Stored]:
    found: dict[str, Stored] = {}
    for name in list(left):
        block, _, role = name.removesuffix(".weight").rpartition(".")
        parts = {f"{block}.{part}.weight": rows for part, rows in layouts.get(role, {}).items()}
        if not parts or not parts.keys() <= shapes.keys() or not name.endswith(".weight"):
            continue
        if any(part in left for part in parts):
            raise BadInput(f"{name} is there both fused and in parts")
        first, rows = next(iter(parts.items()))
        entry = _claim(left, name, (rows.height, shapes[first][-1]))
        found |= {part: Stored(part, entry.type, shapes[part], entry, picked=rows) for part, rows in parts.items()}
    return found


def _take(left: dict[str, Entry], shapes: Shapes, padded: tuple[str, ...] = ()) -> dict[str, Stored]:
    """Move those of `shapes` that the file has out of `left`."""
    found = _take_fused(left, shapes)
    for name, shape in shapes.items():
        written = name if name in left else name.removesuffix(".bias")  # Ollama drops ssm_dt's suffix
        if written in left:
            rows = max(shape[0], left[written].shape[0]) if name in padded else shape[0]
            entry = _claim(left, written, (rows, *shape[1:]))
            found[name] = Stored(name, entry.type, shape, entry)
    return {name: found[name] for name in shapes if name in found}


def _refuse_transformed(header: Header) -> None:
    """Files whose tensors look ordinary, but are right only with a step that we do not compute."""
    if rotated := [name for name in (*header.metadata, *header.entries) if "hadamard" in name.lower()]:
        raise BadInput(f"Hadamard-rotated weights are not supported ({some_of(rotated)})")
    if scales := [name for name in header.entries if name.endswith((".scale", ".input_scale"))]:
        raise BadInput(f"per-tensor .scale tensors, as NVFP4 files have, are not supported ({some_of(scales)})")


def _trimmed_head(left: dict[str, Entry], spec: Spec, head: str) -> str | None:
    """Drop a draft head that covers only part of the vocabulary, and say so."""
    mapped = [name for name in left if _DRAFT_TO_TARGET in name.split(".")]
    rows = left[head].shape[0] if head in left else spec.vocab
    if not mapped and rows >= spec.vocab:
        return None
    for name in (*mapped, head):
        left.pop(name, None)
    evidence = f"{head} has {rows:,} rows for {spec.vocab:,} tokens" if rows < spec.vocab else some_of(mapped)
    return f"a trimmed draft head is not supported ({evidence})"


def _take_draft(
    left: dict[str, Entry], arch: Architecture, spec: Spec, declared: int
) -> tuple[dict[str, Stored], str | None]:
    if declared == 0:
        if any(name.startswith(_UNCONVERTED_DRAFT) for name in left):
            return {}, "the file keeps its draft as unconverted mtp.* tensors, which llama.cpp does not run"
        return {}, "the file has no NextN layer"
    if declared > 1:
        blocks = tuple(f"blk.{spec.layers + index}." for index in range(declared))
        for name in [name for name in left if name.startswith(blocks)]:
            del left[name]
        return {}, f"the file has {declared} NextN layers, and only a single one is supported"
    trimmed = _trimmed_head(left, spec, f"blk.{spec.layers}.nextn.shared_head_head.weight")
    required, outer = arch.draft_shapes(spec), arch.outer_shapes(spec)
    draft = _take(left, required | {name: outer[shared] for name, shared in arch.draft_fallbacks(spec).items()})
    if not draft:
        return {}, f"the header declares a NextN layer, but its tensors (blk.{spec.layers}.*) are absent"
    if missing := [name for name in required if name not in draft]:
        return {}, f"the NextN layer lacks {some_of(missing)}"
    return ({}, trimmed) if trimmed else (draft, None)


def read_contents(header: Header) -> Contents:
    """Account for every tensor of a file."""
    arch = architecture_of(header)
    _refuse_transformed(header)
    keys = keys_of(header)
    spec = arch.read_spec(keys)
    left = {name: entry for name, entry in header.entries.items() if not name.startswith(_VISION)}
    notices = dense_attention(spec) + ignored_keys(keys, spec)
    if vision := len(header.entries) - len(left):
        notices.append(f"{vision} vision tensors are ignored")

    wanted = arch.layer_shapes(spec)
    layers = _take_interleaved(left, wanted, arch.interleaved(spec)) | _take(left, wanted, arch.padded)
    layers = {name: layers[name] for name in wanted if name in layers}
    if not layers and (trimmed := _trimmed_head(left, spec, "output.weight")):
        raise BadInput(trimmed)
    draft, no_draft_reason = _take_draft(left, arch, spec, keys.count("nextn_predict_layers", 0, least=0))
    outer = _take(left, arch.outer_shapes(spec))
    if "token_embd.weight" in outer:
        outer.setdefault("output.weight", outer["token_embd.weight"])

    missing = [name for name in arch.outer_shapes(spec) | wanted if name not in outer and name not in layers]
    if not header.entries:
        raise BadInput("the file has no tensors")
    if missing and (layers or not draft):
        raise BadInput(f"missing tensors: {some_of(missing)}")
    if unknown := [name for name in left if not name.startswith(_UNCONVERTED_DRAFT)]:
        raise BadInput(f"tensors that are no part of {spec.architecture} as we compute it: {some_of(unknown)}")
    return Contents(replace(spec, has_draft=bool(draft)), outer, layers, draft, no_draft_reason, notices)
